"""Run federations under a real monitor and keep its scores, to be judged afterwards."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from benchmarks.models import State
from benchmarks.validation.faults import REPORTED, TUNING, Fault
from benchmarks.validation.federation import Federation, Setup, Step, flat_update
from flwr_nmi import Calibration, DriftMonitor, RoundReport

TUNING_SEEDS, REPORTED_SEEDS = (100, 101, 102, 103, 104), (4, 5, 6)
ROUNDS = 20
OUTLIER_ROUNDS = 10


@dataclass(frozen=True)
class Observed:
    """A round's report, and each update's cosine to the mean of the others (a baseline)."""

    report: RoundReport
    cosines: dict[str, float]


@dataclass(frozen=True)
class Episode:
    """A run in which `culprits` are faulty from round `onset` to the end."""

    rounds: list[Observed]
    culprits: list[str]
    onset: int


@dataclass
class Trial:
    """One federation's healthy run, and the faulty runs that branch off it."""

    setup: Setup
    healthy: list[Observed]
    changed: dict[str, Episode] = field(default_factory=dict)
    outlier: Episode | None = None
    shifted: Episode | None = None


def band_trial(setup: Setup) -> Trial:
    """A healthy run with the default calibration."""
    federation = Federation(setup)
    calibration = Calibration(federation.train_fn, federation.calibration_data)
    monitor = DriftMonitor(
        federation.model, federation.public, calibration=calibration, strict=True
    )
    healthy, _ = _run(federation, monitor, federation.initial, range(1, ROUNDS + 1), {})
    return Trial(setup, healthy)


def alert_trial(setup: Setup) -> Trial:
    """A healthy run, and one branch for each fault and each kind of alert."""
    federation = Federation(setup)
    monitor = DriftMonitor(federation.model, federation.public, strict=True)
    healthy, starts = _run(federation, monitor, federation.initial, range(1, ROUNDS + 1), {})
    rng = setup.rng("faults")

    def turns(name: str, first: int, last: int) -> list[int]:
        return [n for n in range(first, last + 1) if name in federation.participants(n)]

    def branch(onset: int, last: int, culprits: list[str], fault: Fault) -> Episode:
        numbers, spoiled = range(onset, last + 1), dict.fromkeys(culprits, fault)
        rounds, _ = _run(federation, monitor, starts[onset - 1], numbers, spoiled)
        return Episode(healthy[: onset - 1] + rounds, culprits, onset)

    trial, faults = Trial(setup, healthy), TUNING if setup.seed in TUNING_SEEDS else REPORTED
    for kind, fault in faults.items():
        onset = int(rng.integers(8, 17))
        # A change needs a past: any client that has taken part before may be the culprit.
        known = [name for name in federation.participants(onset) if turns(name, 1, onset - 1)]
        culprit = str(rng.choice(known))
        trial.changed[kind] = branch(onset, turns(culprit, onset, 100)[1], [culprit], fault)
    plain = [fault for fault in faults.values() if not fault.disguised]
    culprit = str(rng.choice(federation.participants(1)))
    last = max(OUTLIER_ROUNDS, turns(culprit, 1, 100)[2])
    trial.outlier = branch(1, last, [culprit], plain[rng.integers(len(plain))])
    onset = int(rng.integers(8, 17))
    most = rng.permutation(list(federation.data))[: round(0.8 * setup.clients)].tolist()
    trial.shifted = branch(onset, onset + 1, most, plain[rng.integers(len(plain))])
    return trial


def _run(
    federation: Federation,
    monitor: DriftMonitor,
    state: State,
    numbers: range,
    faults: Mapping[str, Fault],
) -> tuple[list[Observed], list[State]]:
    rounds, starts = [], []
    for number in numbers:
        step = federation.play(number, state, faults)
        report = monitor.observe(
            number, step.end, step.updates, previous_weights=state, num_examples=federation.sizes
        )
        rounds.append(Observed(report, _cosines(step)))
        starts.append(state)
        state = step.end
    return rounds, starts


def _cosines(step: Step) -> dict[str, float]:
    updates = torch.stack([flat_update(state, step.start) for state in step.updates.values()])
    cosines = torch.cosine_similarity(updates, updates.sum(dim=0) - updates)
    return dict(zip(step.updates, cosines.tolist(), strict=True))
