"""What local training did to a classifier, class by class.

Most of a healthy client's change is a shift of the prior toward its own label mix. That shift
shows the skew, and what is left without it shows the faults.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from flwr_nmi.metrics.arrays import Floats, Labels
from flwr_nmi.metrics.outputs import Predictions, rebalance
from flwr_nmi.metrics.partitions import unit_rows

_ROWS, _ROWS_A_CLASS = 512, 20  # enough for a mean over a class to settle
_SKETCH_SIZE = 256
_TINY = 1e-12


@dataclass(frozen=True)
class Profile:
    """One client against the starting model. It shows the label mix, so it is never logged.

    All arrays but the sketch have one value a class.
    """

    offsets: Floats  # the change of logits that explains its mean predictions; they sum to 0
    share_change: Floats  # in a class's mean probability
    logit_change: Floats  # in its mean logit
    own_change: Floats  # in its probability, where the starting model saw that class
    sketch: Floats  # a random projection of the change in logits, less what a label mix explains
    unexplained: float  # the share of probability that moved, once the offsets are taken out
    entropy_change: float  # how much less sure it has become without them, from -1 to 1


class Profiler:
    """Makes each client's `Profile` against one starting model."""

    def __init__(self, start: Predictions) -> None:
        self._rows, self._signs, self._buckets = _draw(*start.values.shape)
        self._shares, logits = self._sampled(start)
        self._logits, self.prior = logits, self._shares.mean(axis=1)
        self._entropy = _mean_entropy(self._shares)
        self._seen_as = self._shares / (self._shares.sum(axis=1, keepdims=True) + _TINY)
        self._directions = unit_rows(logits - logits.mean(axis=1, keepdims=True))

    def __call__(self, client: Predictions) -> Profile:
        shares, logits = self._sampled(client)
        rebalanced, weights = rebalance(shares, self.prior)
        offsets, change = -np.log(weights), shares - self._shares
        moved = logits - self._logits
        logit_change = moved.mean(axis=1)
        return Profile(
            offsets=offsets - offsets.mean(),
            share_change=change.mean(axis=1),
            logit_change=logit_change,
            own_change=np.einsum("kn,kn->k", self._seen_as, change),
            sketch=self._sketch(moved - logit_change[:, None]),
            unexplained=min(float(np.abs(rebalanced - self._shares).sum(axis=0).mean()) / 2, 1.0),
            entropy_change=min(max(_mean_entropy(rebalanced) - self._entropy, -1.0), 1.0),
        )

    def _sampled(self, outputs: Predictions) -> tuple[Floats, Floats]:
        """`take` keeps each class contiguous in memory, which indexing would not."""
        return outputs.shares.take(self._rows, axis=1), outputs.values.take(self._rows, axis=1)

    def _sketch(self, moved: Floats) -> Floats:
        """A label mix also stretches the logits of its own classes, so that is taken out too."""
        stretch = np.einsum("kn,kn->k", moved, self._directions)
        rest = (moved - stretch[:, None] * self._directions) * self._signs
        return np.bincount(self._buckets, rest.ravel(), _SKETCH_SIZE).astype(np.float32)


def _mean_entropy(shares: Floats) -> float:
    total = -float(np.vdot(shares, np.log(shares + _TINY)))
    return total / len(shares.T) / math.log(len(shares))


@lru_cache(maxsize=8)
def _draw(classes: int, samples: int) -> tuple[Labels, Floats, Labels]:
    """The rows that are used, and each value's sign and place in the sketch: fixed for a run."""
    rng = np.random.default_rng(0)
    rows = np.sort(rng.permutation(samples)[: max(_ROWS, _ROWS_A_CLASS * classes)])
    signs = rng.choice(np.array([-1, 1], np.float32), (classes, len(rows)))
    return rows, signs, rng.integers(_SKETCH_SIZE, size=signs.size)
