"""A few thousand of a model's weights, which show where training began and what averaging did."""

from dataclasses import dataclass

import numpy as np

from flwr_nmi.metrics.arrays import Floats


@dataclass(frozen=True, eq=False)
class WeightSample:
    """One model's weights, at places that are the same for every model."""

    values: Floats  # an equal number from each weight matrix
    first_matrix: Floats  # those of the `values` that are from the first matrix that is run
    variances: Floats  # the running ones of the first BatchNorm layer; empty without one


def norm(values: Floats) -> float:
    return float(np.linalg.norm(values.astype(np.float64, copy=False)))


def cosine(a: Floats, b: Floats) -> float:
    """Return the cosine of two vectors, or 0 if either has no length."""
    lengths = norm(a) * norm(b)
    return float(a @ b) / lengths if lengths else 0.0
