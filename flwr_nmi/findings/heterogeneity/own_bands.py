"""Each client's own band and skew, on the federation's scale."""

from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from flwr_nmi.findings.heterogeneity.features import main_measure
from flwr_nmi.findings.heterogeneity.mixes import distances, estimate_mixes
from flwr_nmi.findings.heterogeneity.pooling import Pool
from flwr_nmi.findings.heterogeneity.reading import Reading, counted_other_share
from flwr_nmi.findings.heterogeneity.reporting import DECIMALS
from flwr_nmi.findings.heterogeneity.scale import combined_distance, from_log_odds
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.records.bands import Band

_STANDS_OUT = 2  # times the median client's squared deviation
_TINY = 1e-12


@dataclass(frozen=True)
class OwnBand:
    """How far one client's data lies from the federation's. The fields are a `ClientScore`'s."""

    band: Band
    skew: float | None
    label_mix: tuple[float, ...] | None


def own_bands(
    reading: Reading, pool: Pool, prior: Floats | None, unlike: Container[str], label_mix: bool
) -> dict[str, OwnBand]:
    """Share the federation's distance out, by how far each client deviates from the others.

    `prior` is the starting model's mean prediction, where classes are read. The clients that an
    alert has shown to be `unlike` the others are never IID.
    """
    sizes = main_measure(pool).sizes
    skew = from_log_odds(reading.estimate.middle)
    other_shares = _own_shares(counted_other_share(reading.estimate), sizes, pool).tolist()
    mixes = None if prior is None else estimate_mixes(pool, prior, skew)
    if mixes is None:
        skews = (skew * _relative(np.sqrt(sizes), pool)).tolist()
    else:
        skews = distances(mixes, pool.weights).tolist()
    found = {}
    for row, name in enumerate(pool.names):
        band = reading.scale.band(combined_distance(min(skews[row], 1), other_shares[row]))
        if band is Band.IID and name in unlike:
            band = Band.LOW
        found[name] = OwnBand(
            band,
            skew=None if mixes is None else round(skews[row], DECIMALS),
            label_mix=tuple(mixes[row].tolist()) if mixes is not None and label_mix else None,
        )
    return found


def _own_shares(mean_share: float, sizes: Floats, pool: Pool) -> Floats:
    """Return, for each client, the share of the federation that has other inputs or labels.

    A minority of m is 1 - m from the federation, and the rest are m from it. Where nobody stands
    out, or the mean is too large for there to be a majority, all are equally far.
    """
    usual = float(np.median(sizes))
    stands_out = sizes > max(_STANDS_OUT * usual, (usual + float(sizes.max())) / 2)
    if mean_share >= 0.5 or not stands_out.any():
        return np.full(len(sizes), mean_share)
    minority = float(pool.weights @ stands_out)
    shares = np.where(stands_out, 1 - minority, minority)
    return shares * min(1.0, mean_share / (float(pool.weights @ shares) + _TINY))


def _relative(values: Floats, pool: Pool) -> Floats:
    return np.asarray(values / (pool.weights @ values + _TINY))
