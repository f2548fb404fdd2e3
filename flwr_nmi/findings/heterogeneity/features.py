"""The numbers from which a network reads the heterogeneity.

How far the clients' models part depends on how hard they train, as much as on their data. The
shape does not: under strong skew, a few classes are pulled far up and the rest share a floor.
So the features have both, and whether the same clients deviate in the same way in every turn.
"""

import math

import numpy as np
from scipy.special import softmax

from flwr_nmi.findings.heterogeneity.evidence import RoundEvidence, Source
from flwr_nmi.findings.heterogeneity.mixes import distances
from flwr_nmi.findings.heterogeneity.pooling import (
    Pool,
    PooledEvidence,
    PooledMeasure,
    total_weight,
)
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.partitions import unit_rows

_BY_CLASS = ("offsets", "shares", "logits", "stretch", "margin", "settled mix")
_MOST_COMPARED = 64  # clients, pair by pair
_TINY = 1e-9


def features_of(evidence: PooledEvidence, pool: Pool, latest: RoundEvidence) -> dict[str, float]:
    """Return every feature that the network for this source of evidence reads."""
    weights = pool.weights
    main = main_measure(pool)
    features = {
        **evidence.figures,
        "newest round's weight": 1 / total_weight(evidence.rounds),
        "newest shift": latest.figures["shift"] - evidence.figures["shift"],
        "clients seen": -math.log(weights @ weights),
        "repeats": math.log1p(main.repeats),
        "noise left": main.noise_left,
    }
    for name, measure in pool.measures.items():
        log_sizes = np.log(measure.sizes + _TINY) / 2
        features[f"lasting {name}"] = measure.lasting_share
        features[f"spread of pooled {name}"] = _deviation(log_sizes, weights)
    if evidence.source is Source.OUTPUTS:
        features |= _of_directions(main, pool.measures["lean"])
        features |= _of_shape("lean", pool.measures["lean"], weights)
    if evidence.source is Source.CLASSES:
        offsets = pool.measures["offsets"]
        features |= _of_directions(main, offsets)
        for name in _BY_CLASS:
            features |= _of_shape(name, pool.measures[name], weights)
        mixes = softmax(math.exp(evidence.figures["size of offsets"]) * offsets.means, axis=1)
        features["distance of offsets"] = math.log(weights @ distances(mixes, weights) + 0.01)
    return features


def main_measure(pool: Pool) -> PooledMeasure:
    """Return the measure that best shows a client's other inputs or labelling rule."""
    return pool.measures.get("sketch") or pool.measures["shift"]


def _of_shape(name: str, measure: PooledMeasure, weights: Floats) -> dict[str, float]:
    """Return how lopsided and how peaked the clients' deviations are."""
    means = measure.means
    squares = np.square(means)
    variance = float(weights @ measure.sizes) + _TINY
    cubes = (squares * means).mean(axis=1)
    fourth_powers = np.square(squares).mean(axis=1)
    floor = float(weights @ np.maximum(-means.min(axis=1), 0))
    return {
        f"skewness of {name}": math.asinh(weights @ cubes / variance**1.5),
        f"own skewness of {name}": math.asinh(weights @ (cubes / (measure.sizes + _TINY) ** 1.5)),
        f"kurtosis of {name}": math.log(weights @ fourth_powers / variance**2 + 0.1),
        f"floor of {name}": math.log(weights @ np.abs(means).mean(axis=1) / (floor + _TINY) + 0.01),
    }


def _of_directions(sketches: PooledMeasure, leans: PooledMeasure) -> dict[str, float]:
    """Return how alike the clients' directions are, pair by pair.

    Clients with one scanner pull the same way, whichever classes they lean toward.
    """
    of_sketches = _cosines(sketches.means)
    of_leans = _cosines(leans.means)
    spreads = float(of_sketches.std()), float(of_leans.std())
    covariance = float(np.mean(of_sketches * of_leans) - of_sketches.mean() * of_leans.mean())
    return {
        "spread of cosines": spreads[0],
        "spread of the leans' cosines": spreads[1],
        "correlation of cosines": covariance / (math.prod(spreads) + 1e-6),
        "high cosine": float(np.sort(of_sketches)[len(of_sketches) * 9 // 10]),
    }


def _cosines(rows: Floats) -> Floats:
    directions = unit_rows(rows[-_MOST_COMPARED:])
    is_pair = np.tri(len(directions), k=-1, dtype=bool)
    return np.asarray((directions @ directions.T)[is_pair])


def _deviation(values: Floats, weights: Floats) -> float:
    return math.sqrt(weights @ np.square(values - weights @ values))
