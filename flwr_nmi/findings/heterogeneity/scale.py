"""Which distance between the clients' data belongs to which band."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from flwr_nmi.records.bands import SKEWS, Band

_MARGIN = 0.05  # keeps distances of 0 and 1 finite on the scale of log odds


@dataclass(frozen=True)
class SkewScale:
    """The skew that each band's split gives a federation of this shape.

    The bands have no fixed thresholds: with two classes no client can lie as far from the rest as
    with ten, and small clients differ by chance alone.
    """

    classes: int
    clients: float
    samples: float

    def typical(self, band: Band) -> float:
        """Return the skew that a band's split gives on average."""
        by_chance = math.sqrt((self.classes - 1) / (2 * math.pi * self.samples))
        total = math.hypot(_dirichlet_distance(SKEWS[band], self.classes), by_chance)
        return total * math.sqrt(1 - 1 / self.clients)  # each client is part of the mean

    def at(self, level: float) -> float:
        """Return the skew at a level from 0 to 4, which may lie between two bands."""
        return float(np.interp(level, range(len(Band)), [self.typical(band) for band in Band]))

    @cached_property
    def bounds(self) -> list[float]:
        """The skew at which each band after `iid` begins."""
        return [(low + high) / 2 for low, high in pairwise(map(self.typical, Band))]

    def band(self, skew: float) -> Band:
        return list(Band)[sum(skew > bound for bound in self.bounds)]


# Where no classes are read, a distance is the skew that would give the same band here.
USUAL_SCALE = SkewScale(classes=10, clients=10, samples=400)


def combined_distance(skew: float, other_share: float) -> float:
    """Return a client's distance, if `other_share` of what its labels leave differs too."""
    return 1 - (1 - skew) * (1 - other_share)


def to_log_odds(distance: float) -> float:
    """Return a distance on the scale on which an estimate's errors are alike everywhere."""
    return math.log((distance + _MARGIN) / (1 + _MARGIN - distance))


def from_log_odds(value: float) -> float:
    share = (1 + math.tanh(value / 2)) / 2
    return min(max((1 + 2 * _MARGIN) * share - _MARGIN, 0.0), 1.0)


def _dirichlet_distance(alpha: float | None, classes: int) -> float:
    """Return the expected total variation from the uniform mix, by the mean deviation of a beta."""
    if alpha is None:
        return 0.0
    rest = alpha * (classes - 1)
    log_beta = math.lgamma(alpha) + math.lgamma(rest) - math.lgamma(alpha + rest)
    return math.exp(-alpha * math.log(classes) + rest * math.log1p(-1 / classes) - log_beta) / alpha
