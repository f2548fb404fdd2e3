"""Notice when most clients move at once, which no comparison between them can show."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from statistics import median

from flwr_nmi import thresholds as th
from flwr_nmi.findings.alerts.baselines import MAD_TO_SD
from flwr_nmi.findings.alerts.score import Thresholds
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.records.reports import AlertKind, Check, ClientScore, Evidence
from flwr_nmi.tracker import Observation, Track

_ROUNDS_BEFORE = 3

Medians = Mapping[str, float]  # the clients' median of each signal that a sentence quotes


def typical(scores: Collection[ClientScore]) -> Medians:
    quoted = (signal.name for signal in SIGNALS if signal.quote)
    found = {name: [v for s in scores if (v := getattr(s, name)) is not None] for name in quoted}
    return {name: median(values) for name, values in found.items() if values}


def observe_shift(
    track: Track | None, number: int, rise: float, strictness: float, now: Medians, before: Medians
) -> Observation:
    """A jump is told once, and is not looked for again until the new level has settled."""
    alarm = Thresholds(*th.SHIFTED).alarm(rise / strictness)
    if alarm.level <= 1 or (track and track.is_open):
        return Observation(None, Check.SHIFT)
    figures = ", ".join(
        f"{s.title} {s.quote(now[s.name])} (before {s.quote(before[s.name])})"
        for s in SIGNALS
        if s.quote and s.name in now and s.name in before
    )
    since = track.since if track else number
    return Observation(
        None,
        Check.SHIFT,
        alarm.level,
        AlertKind.FEDERATION_SHIFTED,
        f"Most clients moved at once in round {since}: median {figures}.",
        (Evidence("z-score of the common drift", rise, 0),),
        turns_to_open=alarm.turns_to_open,
        turns_to_close=th.SHIFT_ROUNDS,
    )


def surprise(common: Mapping[str, Sequence[float]]) -> float:
    """`common` holds the last rounds' levels of each signal that this round has measured."""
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
