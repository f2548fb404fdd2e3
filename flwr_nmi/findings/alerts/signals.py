"""The measures that alerts watch, each on a log scale that rises with drift.

The constants in this package were chosen on the validation study's tuning seeds and faults.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import median

from flwr_nmi.records import ClientScore

_MAD_TO_SD = 1.4826


@dataclass(frozen=True)
class Signal:
    """`noise` is how much it moves between two rounds of a healthy client, as a rule."""

    field: str
    to_drift: Callable[[float], float]
    noise: float
    weight: float
    from_start: bool = False

    def read(self, clients: Mapping[str, ClientScore]) -> dict[str, float]:
        values = ((name, getattr(score, self.field)) for name, score in clients.items())
        return {name: self.to_drift(value) for name, value in values if value is not None}


SIGNALS = (
    Signal("nmi", lambda nmi: math.log(1.01 - nmi), noise=0.2, weight=0.5),
    Signal("cka", lambda cka: math.log(1.001 - cka), noise=0.3, weight=0.5),
    Signal(
        "update_norm", lambda norm: math.log(norm + 1e-12), noise=0.11, weight=1.0, from_start=True
    ),
    # Fisher's transform stretches both ends: early on, healthy clients crowd together near -1.
    Signal(
        "reversal", lambda value: math.atanh(value / 1.01), noise=0.15, weight=1.0, from_start=True
    ),
)


def spread(deviations: Iterable[float]) -> float:
    """A standard deviation that a few bad clients cannot inflate."""
    return _MAD_TO_SD * median([abs(deviation) for deviation in deviations] or [0.0])


def combine(rises: Iterable[tuple[Signal, float]]) -> float:
    """One surprise from several signals' z-scores. Less drift than usual is no surprise."""
    return math.hypot(*(signal.weight * max(z, 0.0) for signal, z in rises))
