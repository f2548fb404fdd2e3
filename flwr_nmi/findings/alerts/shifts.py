"""Notice when most clients move at once, which no comparison between them can show."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from flwr_nmi import thresholds as th
from flwr_nmi.findings.alerts.baselines import MAD_TO_SD
from flwr_nmi.findings.alerts.score import Thresholds
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.records.reports import Evidence

SHIFTED = Thresholds(*th.SHIFTED)

_ROUNDS_BEFORE = 3
_QUIET_ROUNDS = 5  # after an alert, while the new level settles


@dataclass(frozen=True)
class ShiftMemory:
    is_doubted: bool = False
    quiet_rounds: int = 0


def find_shift(
    memory: ShiftMemory, common: Mapping[str, Sequence[float]], strictness: float
) -> tuple[ShiftMemory, Evidence | None]:
    """`common` holds the last rounds' levels of each signal that this round has measured."""
    if memory.quiet_rounds:
        return ShiftMemory(quiet_rounds=memory.quiet_rounds - 1), None
    needed = SHIFTED.if_repeated if memory.is_doubted else SHIFTED.at_once
    rise = surprise(common) / strictness
    if rise > needed:
        evidence = Evidence("z-score of the common drift", rise * strictness, 0)
        return ShiftMemory(quiet_rounds=_QUIET_ROUNDS), evidence
    return ShiftMemory(is_doubted=rise > SHIFTED.if_repeated), None


def surprise(common: Mapping[str, Sequence[float]]) -> float:
    rises: dict[bool, list[float]] = {True: [], False: []}
    for signal in SIGNALS:
        levels = common.get(signal.name, ())
        if signal.scale and signal.scale.weight and len(levels) > _ROUNDS_BEFORE:
            *before, now = levels
            usual_step = MAD_TO_SD * median(abs(b - a) for a, b in pairwise(before))
            rise = (now - median(before[-_ROUNDS_BEFORE:])) / math.hypot(
                usual_step, signal.scale.noise
            )
            rises[signal.from_start].append(signal.scale.weight * max(rise, 0.0))
    # One bad client drags the aggregate away from all the others, so prefer the signals that are
    # measured from the round's starting model.
    return math.hypot(*(rises[True] or rises[False]))
