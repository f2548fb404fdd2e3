"""Which known skew do the clients resemble? Simulated ones are scored as the real ones are."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, variance

import numpy as np

from flwr_nmi.backend.simulator import ClientSimulator
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.records.bands import SKEWS, Band
from flwr_nmi.records.reports import ClientScore
from flwr_nmi.records.statuses import Status

_NOT_YET = "no round has been scored yet"
_NO_GAP = "the IID and the extreme simulated clients cannot be told apart"
_UNLIKE = "the clients are unlike every simulated one; does train_fn match theirs?"


@dataclass(frozen=True)
class CalibrationRound:
    """The scores of one round's real clients, and of those simulated for each band."""

    clients: tuple[ClientScore, ...]
    simulated: Mapping[Band, tuple[ClientScore, ...]]


@dataclass(frozen=True)
class CalibratedLevel:
    """A level from 0 for iid to 4 for extreme, or the reason why there is none."""

    level: float | None = None
    reason: str | None = None


@dataclass(frozen=True)
class CalibrationMemory:
    """The last calibration rounds, and the level that they give.

    `generator` is the state, as JSON, of the private generator that draws the splits.
    """

    rounds: int = 0
    evidence: tuple[CalibrationRound, ...] = ()
    latest: CalibratedLevel = field(default_factory=lambda: CalibratedLevel(reason=_NOT_YET))
    generator: str | None = None


@dataclass(frozen=True)
class Calibrated:
    """The new memory, and how long the simulated clients took if any were trained."""

    memory: CalibrationMemory
    seconds: float | None = None


def calibrate(memory: CalibrationMemory, now: Measurements) -> Calibrated:
    """Update the level that sharpens the band, if this is a calibration round."""
    simulator = now.scorer.simulator
    is_sound = now.scores.status is Status.OK and now.reference and now.aggregate.weights
    if simulator is None or not is_sound:
        return Calibrated(memory)
    memory = replace(memory, rounds=memory.rounds + 1)
    options = simulator.options
    seconds = None
    if memory.rounds <= options.first_rounds or memory.rounds % options.every == 0:
        started = time.perf_counter()
        try:
            memory = _simulate_clients(memory, now, simulator)
        except Exception as error:
            reason = now.scorer.guard.handle("train simulated clients", error)
            memory = replace(memory, latest=CalibratedLevel(reason=reason))
        seconds = time.perf_counter() - started
    return Calibrated(memory, seconds)


_CALIBRATION_ROUNDS = 10  # that are averaged


def _simulate_clients(
    memory: CalibrationMemory, now: Measurements, simulator: ClientSimulator
) -> CalibrationMemory:
    scored = (client for client in now.scores.clients.values() if client.status is Status.OK)
    clients = tuple(replace(client, metrics=None) for client in scored)  # they would be saved
    known_sizes = [client.num_examples for client in clients if client.num_examples]
    start = now.start.weights
    end = now.aggregate.weights
    reference = now.reference
    if not (start and end and reference and known_sizes):
        reason = "it needs previous_weights and num_examples"
        return replace(memory, latest=CalibratedLevel(reason=reason))
    rng = np.random.default_rng()
    count = simulator.options.references
    rng.bit_generator.state = json.loads(memory.generator or "null") or simulator.first_state

    def simulate(level: Band, size: float) -> ClientScore:
        trained = simulator.train(start, level, int(min(size, simulator.max_size)), rng)
        # Of a real client, the server sees only the tensors that this federation sends.
        sent = start.overlaid({name: trained.tensors[name] for name in end.sent})
        return now.scorer.score_weights(sent, reference).score

    sizes = np.quantile(known_sizes, (np.arange(count) + 0.5) / count)
    simulated = {level: tuple(simulate(level, size) for size in sizes) for level in SKEWS}
    evidence = (*memory.evidence, CalibrationRound(clients, simulated))[-_CALIBRATION_ROUNDS:]
    generator = json.dumps(rng.bit_generator.state)
    return CalibrationMemory(memory.rounds, evidence, judge(evidence), generator)


_STANDARD_ERRORS = 3.0  # by which the IID and the extreme simulated clients must differ
_LEAST_GAP = 1.25  # the factor by which their drift must also differ
_LEEWAY = 0.4  # of a level: how far the unrounded level may lie from the nearest simulated one


def judge(evidence: Sequence[CalibrationRound]) -> CalibratedLevel:
    """Return the level whose simulated clients drift most as the real ones do, over rounds."""
    offsets: dict[Band, list[float]] = {level: [] for level in Band}
    gap_variances = []
    for one in evidence:
        everyone = [*one.clients, *(s for scores in one.simulated.values() for s in scores)]
        use_outputs = all(s.output_shift is not None for s in everyone if s.nmi is not None)
        real = _drifts(one.clients, use_outputs)
        levels = {level: _drifts(one.simulated[level], use_outputs) for level in Band}
        if real and all(len(drifts) >= 2 for drifts in levels.values()):
            for level, drifts in levels.items():
                offsets[level].append(math.log(fmean(drifts) / fmean(real)))
            noise = fmean(variance(map(math.log, drifts)) for drifts in levels.values())
            gap_variances.append(noise / len(levels[Band.IID]) + noise / len(levels[Band.EXTREME]))
    if not gap_variances:
        return CalibratedLevel(reason="too few simulated clients could be scored")

    offset = {level: fmean(values) for level, values in offsets.items()}
    gap = offset[Band.EXTREME] - offset[Band.IID]
    error = math.sqrt(sum(gap_variances)) / len(gap_variances)
    if gap < max(_STANDARD_ERRORS * error, math.log(_LEAST_GAP)):
        return CalibratedLevel(reason=_NO_GAP)
    nearest = min(Band, key=lambda level: abs(offset[level]))
    if abs(offset[nearest]) > gap:
        return CalibratedLevel(reason=_UNLIKE)
    rising = sorted(offset.values())  # noise may have put two neighbours out of order
    between = float(np.interp(0.0, rising, range(len(Band)))) - nearest.level
    return CalibratedLevel(nearest.level + min(max(between, -_LEEWAY), _LEEWAY))


_OUTPUT_SHARE = 0.75  # the outputs' weight in a model's drift: skew shows best in them


def _drifts(scores: Sequence[ClientScore], use_outputs: bool) -> list[float]:
    share = _OUTPUT_SHARE if use_outputs else 0.0
    return [
        (1.01 - score.nmi) ** (1 - share) * ((score.output_shift or 0.0) + 1e-3) ** share
        for score in scores
        if score.nmi is not None
    ]
