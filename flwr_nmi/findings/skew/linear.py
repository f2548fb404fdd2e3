"""A small linear model, kept as a table that a person can read.

`python -m benchmarks.validation.fit` writes it, from the validation study's tuning runs.
It is TOML because every supported Flower keeps that in an app bundle, and none keeps CSV.
"""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np

from flwr_nmi.metrics.arrays import Floats

CONSTANT = "constant"


@dataclass(frozen=True)
class LinearModel:
    """`weights` has a row for each feature, and a column for each output."""

    features: tuple[str, ...]
    outputs: tuple[str, ...]
    weights: Floats

    def __call__(self, features: Mapping[str, Floats] | Mapping[str, float]) -> Floats:
        """Features of shape (n,) give shape (n, n_outputs); numbers give (n_outputs,)."""
        columns = [1.0 if name == CONSTANT else features[name] for name in self.features]
        outputs: Floats = np.stack(np.broadcast_arrays(*columns), axis=-1) @ self.weights
        return outputs


@cache
def fitted() -> LinearModel:
    table = tomllib.loads((files(__package__) / "weights.toml").read_text())
    weights = np.array(list(table["weights"].values()))
    return LinearModel(tuple(table["weights"]), tuple(table["outputs"]), weights)
