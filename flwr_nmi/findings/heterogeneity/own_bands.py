"""Each client's own band and skew, on the federation's scale."""

from dataclasses import replace

import numpy as np

from flwr_nmi.findings.heterogeneity.features import main_measure
from flwr_nmi.findings.heterogeneity.mixes import distances, estimate_mixes
from flwr_nmi.findings.heterogeneity.pooling import Pool
from flwr_nmi.findings.heterogeneity.reading import Reading, counted_other_share
from flwr_nmi.findings.heterogeneity.reporting import DECIMALS
from flwr_nmi.findings.heterogeneity.scale import combined_distance, from_log_odds
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.records.reports import Band, ClientScore, RoundReport

_TINY = 1e-12


def with_own_bands(
    report: RoundReport,
    reading: Reading,
    pool: Pool,
    prior: Floats | None,
    label_mix: bool,
) -> dict[str, ClientScore]:
    """The federation's distance is shared out by how far each client deviates from the others.

    `prior` is the starting model's mean prediction, where classes are read.
    """
    sizes = main_measure(pool).sizes
    skew = from_log_odds(reading.estimate.middle)
    other_share = counted_other_share(reading.estimate)
    # Every client deviates a little, by its own samples. Squares let the truly unlike stand out.
    other_shares = np.minimum(other_share * _relative(sizes, pool), 1).tolist()
    mixes = None if prior is None else estimate_mixes(pool, prior, skew)
    if mixes is None:
        skews = (skew * _relative(np.sqrt(sizes), pool)).tolist()
    else:
        skews = distances(mixes, pool.weights).tolist()
    scores = report.clients
    found = dict(scores)
    for row, name in enumerate(pool.names):
        if name in scores and scores[name].is_measured:
            band = reading.scale.band(combined_distance(min(skews[row], 1), other_shares[row]))
            if band is Band.IID and name in report.ongoing:
                band = Band.LOW  # an alert has shown that it is unlike the others
            found[name] = replace(
                scores[name],
                band=band,
                skew=None if mixes is None else round(skews[row], DECIMALS),
                label_mix=tuple(mixes[row].tolist()) if mixes is not None and label_mix else None,
            )
    return found


def _relative(values: Floats, pool: Pool) -> Floats:
    return np.asarray(values / (pool.weights @ values + _TINY))
