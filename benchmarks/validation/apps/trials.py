"""Draw consortia, and run apps on them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.validation.apps.app import AppResult, Variation, run_app
from benchmarks.validation.apps.run_faults import FAULTS, SOUND
from benchmarks.validation.apps.site_faults import APPS, OTHER_APPS, SITE_FAULTS
from benchmarks.validation.apps.sites import Consortium
from benchmarks.validation.apps.splits import SPLITS, TINY
from benchmarks.validation.runner import Study, kept_in, run_all
from benchmarks.validation.trials import FIRST_TUNING_SEED
from flwr_nmi import Quarantine

# For tuning, and for the reported runs.
Datasets = tuple[Sequence[str], Sequence[str]]
_DATASETS = (
    ("digits", "fashion", "letters", "two-class"),
    ("digits", "satellite", "fashion", "dna", "letters", "two-class"),
)


@dataclass(frozen=True)
class AppTrial:
    consortium: Consortium
    name: str
    rounds: int
    site_fault: str | None = None
    quarantine: bool = False

    @property
    def variation(self) -> Variation:
        app = (FAULTS | SOUND | APPS | OTHER_APPS | SPLITS | TINY)[self.name]
        return SITE_FAULTS[self.site_fault].within(app) if self.site_fault else app


def draw(
    study: Study,
    purpose: str,
    count: int,
    alphas: Sequence[float | None] = (None, 1.0, 0.3),
    fewest_sites: int = 3,
    datasets: Datasets = _DATASETS,
) -> list[Consortium]:
    """The data sets are dealt out in turn, and the rest is drawn at random."""
    rng = np.random.default_rng(list(f"{purpose} {study.tuning}".encode()))
    names = datasets[0 if study.tuning else 1]
    return [
        Consortium(
            names[number % len(names)],
            sites=int(rng.integers(fewest_sites, 9)),
            alpha=alphas[int(rng.integers(len(alphas)))],
            adam=bool(rng.integers(2)),
            evaluates=bool(rng.integers(2)),
            seed=number + FIRST_TUNING_SEED * study.tuning,
        )
        for number in range(count)
    ]


def run_trials(study: Study, trials: Sequence[AppTrial]) -> dict[AppTrial, AppResult]:
    results = run_all("apps", kept_in(study.cache / "apps", _run), trials)
    return dict(zip(trials, results, strict=True))


def _run(trial: AppTrial) -> AppResult:
    logging.disable(logging.ERROR)
    quarantine = Quarantine() if trial.quarantine else None
    return run_app(trial.consortium, trial.variation, trial.rounds, quarantine)
