"""Pool each client's bias toward its own classes over its turns, and read the skew from that."""

import math
import tomllib
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import combinations_with_replacement, pairwise

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

from flwr_nmi import thresholds as th
from flwr_nmi.findings.client_table import ClientTable, RowLimits
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.profile import Profile
from flwr_nmi.records.reports import SKEWS, Band

_LIMITS = RowLimits(returning=400, newcomers=100)
_FLOOR = 0.05  # keeps IID, where the skew is all but 0, from dominating a logarithmic scale
_MOST_GAIN = 100.0
_TINY = 1e-12


@dataclass(frozen=True)
class ClassBias:
    """One measure of each client's bias toward each class."""

    means: Floats  # of shape (n_clients, n_classes)
    variance: float  # between clients, less what round-to-round noise explains
    trust: Floats  # for each client, the factor that takes the noise out of its mean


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


@dataclass(frozen=True)
class TrainingEffort:
    """How hard the clients train, as their usual output shift and unexplained shift."""

    shift: float
    unexplained: float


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

    @property
    def is_mostly_chance(self) -> bool:
        """Whether even a random split is more skewed than any that the table was fitted on."""
        return math.log(self.typical(Band.IID)) > th.MOST_CHANCE

    def at(self, level: float) -> float:
        """The skew at a level from 0 to 4, which may lie between two bands."""
        return float(np.interp(level, range(len(Band)), [self.typical(band) for band in Band]))

    @property
    def bounds(self) -> list[float]:
        """The skew at which each band after `iid` begins."""
        return [(low + high) / 2 for low, high in pairwise(map(self.typical, Band))]

    def band(self, skew: float) -> Band:
        return list(Band)[int(np.searchsorted(self.bounds, skew))]


def estimate_skew(pool: PooledBiases, effort: TrainingEffort, scale: SkewScale) -> float:
    features = {"constant": 1.0} | features_of(pool, effort, scale)
    column = 0 if knows_noise(pool) else 1
    return from_scale(sum(row[column] * features[name] for name, row in _fitted().items()))


@cache
def _fitted() -> dict[str, list[float]]:
    """Each feature's weights. They are in TOML, which Flower keeps in an app bundle, unlike CSV."""
    return dict(tomllib.loads((files(__package__) / "weights.toml").read_text())["weights"])


def knows_noise(pool: PooledBiases) -> bool:
    """Noise is measured on clients that return. Without any, other fitted weights allow for it."""
    return pool.repeats >= th.ENOUGH_REPEATS


def features_of(pool: PooledBiases, effort: TrainingEffort, scale: SkewScale) -> dict[str, float]:
    """Nine numbers and their products. Each is held to the range that the model was fitted on."""
    weights, spread = pool.weights, scale.classes * math.sqrt(pool.shares.variance)
    mixes = softmax(pool.offsets.means * pool.offsets.trust, axis=1)
    plain = {
        "spread": _within(math.log(spread), -4.3, 0.8),
        "distance": _within(float(weights @ distances(mixes, weights)), 0.0, 0.8),
        "logit skewness": _within(math.asinh(_moment(pool.logits, weights, 3)), -1.0, 1.7),
        "share skewness": _within(math.asinh(_moment(pool.shares, weights, 3)), -0.7, 2.0),
        "kurtosis": _within(math.log(_moment(pool.offsets, weights, 4) + _TINY), 0.2, 2.6),
        "shift": _within(math.log(effort.shift + 0.005), -4.3, -0.3),
        "unexplained": _within(math.log(effort.unexplained + 0.005), -5.1, -1.0),
        "classes": _within(math.log(scale.classes), 0.7, 4.6),
        "chance": _within(math.log(scale.typical(Band.IID)), -4.0, th.MOST_CHANCE),
    }
    pairs = combinations_with_replacement(plain, 2)
    return plain | {f"{a} x {b}": plain[a] * plain[b] for a, b in pairs}


def estimate_mixes(pool: PooledBiases, prior: Floats, skew: float) -> Floats:
    """Each client's class shares: its offsets give the direction, and `skew` the distance."""

    def mixes(gain: float) -> Floats:
        logits = np.log(prior + _TINY) + gain * pool.offsets.means * pool.offsets.trust
        shares: Floats = softmax(logits, axis=1)
        return shares

    def excess(gain: float) -> float:
        return float(pool.weights @ distances(mixes(gain), pool.weights)) - skew

    if excess(0.0) >= 0:
        return mixes(0.0)
    if excess(_MOST_GAIN) <= 0:
        return mixes(_MOST_GAIN)
    return mixes(brentq(excess, 0.0, _MOST_GAIN, rtol=1e-4))


def distances(mixes: Floats, weights: Floats) -> Floats:
    """Each mix's total variation from the federation's."""
    apart: Floats = np.abs(mixes - weights @ mixes).sum(axis=1) / 2
    return apart


def to_scale(skew: float) -> float:
    """The scale on which the model is linear, and its errors are alike at every skew."""
    return math.log((skew + _FLOOR) / max(1 - skew, _TINY))


def from_scale(value: float) -> float:
    odds = math.exp(min(value, 30.0))
    return max((odds - _FLOOR) / (odds + 1), 0.0)


def _within(value: float, low: float, high: float) -> float:
    """-1 at `low` or below, up to 1 at `high` or above."""
    return min(max(2 * (value - low) / (high - low) - 1, -1.0), 1.0)


def _moment(bias: ClassBias, weights: Floats, order: int) -> float:
    variance = float(weights @ (bias.means**2).mean(axis=1))
    return float(weights @ (bias.means**order).mean(axis=1)) / math.pow(variance + _TINY, order / 2)


def _dirichlet_distance(alpha: float | None, classes: int) -> float:
    """The expected total variation from the uniform mix, by the mean deviation of a beta."""
    if alpha is None:
        return 0.0
    rest = alpha * (classes - 1)
    log_beta = math.lgamma(alpha) + math.lgamma(rest) - math.lgamma(alpha + rest)
    return math.exp(-alpha * math.log(classes) + rest * math.log1p(-1 / classes) - log_beta) / alpha
