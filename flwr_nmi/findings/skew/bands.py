"""Name a skew after the Dirichlet split that would give it."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from flwr_nmi.records import SKEWS, Band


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
        by_chance = math.sqrt((self.classes - 1) / (2 * math.pi * self.samples))
        total = math.hypot(_dirichlet_distance(SKEWS[band], self.classes), by_chance)
        return total * math.sqrt(1 - 1 / self.clients)  # each client is part of the mean

    def at(self, level: float) -> float:
        """The skew at a level from 0 to 4, which may lie between two bands."""
        return float(np.interp(level, range(len(Band)), [self.typical(band) for band in Band]))

    def band(self, skew: float) -> Band:
        cuts = [(low + high) / 2 for low, high in pairwise(map(self.typical, Band))]
        return list(Band)[int(np.searchsorted(cuts, skew))]


def _dirichlet_distance(alpha: float | None, classes: int) -> float:
    """The expected total variation from the uniform mix, by the mean deviation of a beta."""
    if alpha is None:
        return 0.0
    rest = alpha * (classes - 1)
    log_beta = math.lgamma(alpha) + math.lgamma(rest) - math.lgamma(alpha + rest)
    return math.exp(-alpha * math.log(classes) + rest * math.log1p(-1 / classes) - log_beta) / alpha
