"""Robust statistics that the alerts share."""

from collections.abc import Iterable, Mapping
from itertools import combinations
from statistics import median

_MAD_TO_SD = 1.4826
_SLOPE_POINTS = 100


def spread(deviations: Iterable[float]) -> float:
    """A standard deviation that a few bad clients cannot inflate."""
    return _MAD_TO_SD * median([abs(deviation) for deviation in deviations] or [0.0])


def median_slope(x: Mapping[str, float], y: Mapping[str, float]) -> float:
    """Theil and Sen's slope of `y` on `x`, over points spread evenly along `x`."""
    names = sorted(x, key=x.__getitem__)[:: len(x) // _SLOPE_POINTS + 1]
    pairs = ((a, b) for a, b in combinations(names, 2) if x[a] != x[b])
    return median([(y[b] - y[a]) / (x[b] - x[a]) for a, b in pairs] or [0.0])
