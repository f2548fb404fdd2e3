"""Each client's mix of classes."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

from flwr_nmi.findings.heterogeneity.pooling import Pool
from flwr_nmi.metrics.arrays import Floats

_MOST_GAIN = 100.0
_TINY = 1e-12


def estimate_mixes(pool: Pool, prior: Floats, skew: float) -> Floats:
    """Return each client's mix. Its offsets give the direction, and `skew` the distance."""
    log_prior = np.log(prior + _TINY)
    offsets = pool.measures["offsets"].means

    def mixes(gain: float) -> Floats:
        shares: Floats = softmax(log_prior + gain * offsets, axis=1)
        return shares

    def excess(gain: float) -> float:
        return float(pool.weights @ distances(mixes(gain), pool.weights)) - skew

    if excess(0.0) >= 0:
        return mixes(0.0)
    if excess(_MOST_GAIN) <= 0:
        return mixes(_MOST_GAIN)
    return mixes(brentq(excess, 0.0, _MOST_GAIN, rtol=1e-4))


def distances(mixes: Floats, weights: Floats) -> Floats:
    """Return each mix's total variation from the federation's."""
    apart: Floats = np.abs(mixes - weights @ mixes).sum(axis=1) / 2
    return apart
