"""Draw consortia, and run apps on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.validation.apps.app import (
    AppResult,
    RecordedApp,
    Variation,
    record_app,
    run_app,
    with_sites,
)
from benchmarks.validation.apps.run_faults import FAULTS, SOUND
from benchmarks.validation.apps.site_faults import (
    APPS,
    CHANGES,
    OTHER_APPS,
    OTHER_INPUTS,
    TASK_APPS,
    TEXTBOOK_APPS,
)
from benchmarks.validation.apps.sites import Consortium
from benchmarks.validation.apps.splits import SPLITS, TINY
from benchmarks.validation.corpora import CORPORA
from benchmarks.validation.federation import FIRST_TUNING_SEED
from benchmarks.validation.runner import Study, kept_in, run_all
from flwr_nmi import DriftMonitor, Quarantine

_APPS = FAULTS | SOUND | APPS | OTHER_APPS | TEXTBOOK_APPS | TASK_APPS | SPLITS | TINY
# Once a rule has been chosen by the reported runs, they say no more of it: take new seeds then.
_FIRST_REPORTED_SEED = 9_000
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
    onset: int = 1

    @property
    def sound_twin(self) -> tuple[Consortium, str]:
        """What it shares with the run of the same clients and app, without the fault."""
        return self.consortium, self.name

    @property
    def variation(self) -> Variation:
        app = _APPS[self.name]
        return CHANGES[self.site_fault].within(app, self.onset) if self.site_fault else app


def draw(
    study: Study,
    purpose: str,
    count: int,
    alphas: Sequence[float | None] = (None, 1.0, 0.3),
    fewest_sites: int = 3,
    datasets: Datasets = _DATASETS,
) -> list[Consortium]:
    """The data sets are dealt out in turn, and the rest is drawn at random."""
    first_seed = FIRST_TUNING_SEED if study.tuning else _FIRST_REPORTED_SEED
    rng = np.random.default_rng([*purpose.encode(), first_seed])
    names = datasets[0 if study.tuning else 1]
    return [
        Consortium(
            names[number % len(names)],
            sites=int(rng.integers(fewest_sites, 9)),
            alpha=alphas[int(rng.integers(len(alphas)))],
            adam=bool(rng.integers(2)),
            evaluates=bool(rng.integers(2)),
            seed=first_seed + number,
        )
        for number in range(count)
    ]


def _noise(x: Tensor) -> Tensor:
    shares = torch.rand(x.shape, generator=torch.Generator().manual_seed(0))
    return torch.lerp(x.min(), x.max(), shares)


def _enlarged_digits(x: Tensor) -> Tensor:
    digits = CORPORA["digits"].load()[0][: len(x)].reshape(-1, 1, 8, 8)
    enlarged: Tensor = nn.functional.interpolate(digits, x.shape[-2:], mode="bilinear")
    return enlarged


STAND_INS = {"noise": _noise, "digits": _enlarged_digits}
MODES = ("labels", "no labels", "nmi_mod")
Results = Mapping[AppTrial, AppResult]


def run_trials(study: Study, trials: Sequence[AppTrial], mode: str = "labels") -> Results:
    """Each is trained once, and replayed. The modes are those of `replay`."""
    results = run_all(f"apps, {mode}", partial(_replayed, study.cache, mode), trials)
    return dict(zip(trials, results, strict=True))


def run_quarantined(study: Study, trials: Sequence[AppTrial]) -> Results:
    """Quarantine changes the training, so these runs cannot be replayed."""
    run = kept_in(study.cache / "reports" / "quarantined", _quarantined)
    return dict(zip(trials, run_all("quarantine", run, trials), strict=True))


def _quarantined(trial: AppTrial) -> AppResult:
    return run_app(trial.consortium, trial.variation, trial.rounds, Quarantine())


def recorded(cache: Path, trial: AppTrial) -> RecordedApp:
    return kept_in(cache / "apps", _record)(trial)


def replay(app: RecordedApp, mode: str) -> AppResult:
    """With public "labels" or "no labels", through "nmi_mod", or with one of the `STAND_INS`."""
    public: Any = app.public[0] if mode == "no labels" else app.public
    if mode in STAND_INS:
        public = STAND_INS[mode](app.public[0])
    monitor = DriftMonitor(app.model, public, stand_in=mode in STAND_INS, strict=True)
    for arguments in map(dict[str, Any], app.rounds):
        evaluations = arguments.pop("evaluations")
        start = arguments["previous_weights"]
        if mode == "nmi_mod":
            sent = arguments["client_weights"]
            arguments["client_weights"] = {}
            arguments["reported"] = {name: monitor.score(sent[name], start) for name in sent}
        monitor.observe(**arguments)
        monitor.record_evaluations(arguments["server_round"], evaluations)
    return AppResult(list(monitor.history), app.culprit, app.relabelled)


def _replayed(cache: Path, mode: str, trial: AppTrial) -> AppResult:
    def result(trial: AppTrial) -> AppResult:
        app = recorded(cache, trial)
        replayed = replay(app, mode)
        if trial.site_fault not in OTHER_INPUTS or trial.name in TASK_APPS:
            return replayed
        last = app.rounds[-1]["global_weights"]
        return with_sites(trial.consortium, trial.variation, replayed.history, last)

    return kept_in(cache / "reports" / mode, result)(trial)


def _record(trial: AppTrial) -> RecordedApp:
    return record_app(trial.consortium, trial.variation, trial.rounds)
