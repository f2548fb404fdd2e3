"""Draw consortia, and run apps on them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.validation.apps.app import AppResult, Variation, run_app
from benchmarks.validation.apps.run_faults import FAULTS, SOUND
from benchmarks.validation.apps.sites import Consortium
from benchmarks.validation.runner import Study, kept_in, run_all
from benchmarks.validation.trials import FIRST_TUNING_SEED

_TUNING_DATA = ("digits", "fashion", "letters", "two-class")
_REPORTED_DATA = ("digits", "satellite", "fashion", "dna", "letters", "two-class")


@dataclass(frozen=True)
class AppTrial:
    consortium: Consortium
    name: str
    rounds: int

    @property
    def variation(self) -> Variation:
        return (FAULTS | SOUND)[self.name]


def draw(
    study: Study,
    purpose: str,
    count: int,
    alphas: Sequence[float | None] = (None, 1.0, 0.3),
    fewest_sites: int = 3,
) -> list[Consortium]:
    """The data sets are dealt out in turn, and the rest is drawn at random."""
    rng = np.random.default_rng(list(f"{purpose} {study.tuning}".encode()))
    datasets = _TUNING_DATA if study.tuning else _REPORTED_DATA
    return [
        Consortium(
            datasets[number % len(datasets)],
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
    return run_app(trial.consortium, trial.variation, trial.rounds)
