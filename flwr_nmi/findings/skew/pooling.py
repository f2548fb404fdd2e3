"""Average each client's bias toward its own classes over its turns, and tell it from noise."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.findings.client_table import ClientTable, RowLimits
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.profile import Profile

_LIMITS = RowLimits(returning=400, newcomers=100)
_TINY = 1e-12


@dataclass(frozen=True)
class ClassBias:
    """One measure of each client's bias toward each class.

    Parameters
    ----------
    means : array of shape (n_clients, n_classes)
    variance : float
        Between clients, less what round-to-round noise explains.
    trust : array of shape (n_clients, 1)
        Scales each client's mean down to the size that it would have without noise.
    """

    means: Floats
    variance: float
    trust: Floats


@dataclass(frozen=True)
class PooledBiases:
    """`weights` sum to 1. `repeats` is how many turns' worth of evidence there is about noise."""

    names: tuple[str, ...]
    weights: Floats
    repeats: float
    offsets: ClassBias
    shares: ClassBias
    logits: ClassBias


def add_round(table: ClientTable, number: int, profiles: Mapping[str, Profile]) -> ClientTable:
    """The round's mean is subtracted: what all clients share is learning, and not skew."""
    names = list(profiles)
    biases = np.array([(p.offsets, p.share_change, p.logit_change) for p in profiles.values()])
    biases = (biases - biases.mean(axis=0)) * math.sqrt(len(names) / (len(names) - 1))
    sums = th.TURN_DECAY * table.recall("sums", names, biases.shape[1:]) + biases
    squares = th.TURN_DECAY * table.recall("squares", names, [3]) + (biases**2).mean(axis=2)
    return table.written(
        number, names, _LIMITS, sums=sums.astype(np.float32), squares=squares.astype(np.float32)
    )


def pool_of(table: ClientTable, left_out: Container[str | None] = ()) -> PooledBiases | None:
    rows = [row for row, name in enumerate(table.names) if name not in left_out]
    if len(rows) < 2:
        return None
    turns, seen = table.turns[rows], table.last_seen[rows]
    weights = th.ROUND_DECAY ** np.abs(seen[-1] - seen)
    weights /= weights.sum()
    total = (1 - th.TURN_DECAY**turns) / (1 - th.TURN_DECAY)
    total_of_squares = (1 - th.TURN_DECAY ** (2 * turns)) / (1 - th.TURN_DECAY**2)
    noise_left = total_of_squares / total**2  # the share of the noise that stays in a mean
    freedom = total * (1 - noise_left)

    def bias(index: int) -> ClassBias:
        means = table.columns["sums"][rows, index] / total[:, None]
        sizes = (means**2).mean(axis=1)
        scatter = np.maximum(table.columns["squares"][rows, index] - sizes * total, 0)
        noise = noise_left * float(weights @ scatter) / max(float(weights @ freedom), _TINY)
        variance = max(weights @ (sizes - noise), th.LEAST_LASTING * (weights @ sizes), _TINY)
        return ClassBias(means, float(variance), np.sqrt(variance / (variance + noise))[:, None])

    names = tuple(table.names[row] for row in rows)
    repeats = float(freedom @ weights / weights.max())
    return PooledBiases(names, weights, repeats, bias(0), bias(1), bias(2))
