"""Did a client's training make the model worse on data like its own?

Sound training improves it there, however the client's data differs from the others'.
"""

import numpy as np

from flwr_nmi.metrics.arrays import Floats, Labels
from flwr_nmi.metrics.outputs import Outputs, Predictions, rebalance

_ROWS = 600
_ROWS_A_CLASS = 20
_LEAST_SHARE = 1e-4
_FEWEST_IN_A_PART = 10
_TINY = 1e-30


class ClassHarm:
    """The rise in a classifier's Brier score, on public samples weighted to the client's mix.

    `rows` are the samples that have a label, and `truth` their labels.
    """

    def __init__(self, start: Predictions, rows: Labels, truth: Labels) -> None:
        classes = len(start.shares)
        kept = stratified(truth, classes)
        self._rows = rows[kept]
        self._truth = truth[kept]
        self._prior = np.bincount(self._truth, minlength=classes) / len(self._truth)
        self._start_mean, self._start = self._without_its_prior(start)

    def __call__(self, client: Predictions) -> float:
        """Return the client's harm. Its model leans toward its classes, which shows its mix."""
        mean, shares = self._without_its_prior(client)
        odds = mean / self._start_mean * (self._prior > 0)
        return self._brier(shares, odds) - self._brier(self._start, odds)

    def _without_its_prior(self, outputs: Predictions) -> tuple[Floats, Floats]:
        shares = outputs.shares.take(self._rows, axis=1)
        return shares.mean(axis=1) + _LEAST_SHARE, rebalance(shares + _TINY, self._prior)[0]

    def _brier(self, shares: Floats, odds: Floats) -> float:
        shifted = shares * odds[:, None]
        shifted /= shifted.sum(axis=0)
        right = shifted[self._truth, np.arange(len(self._truth))]
        weights = odds[self._truth]
        return float(((shifted**2).sum(axis=0) - 2 * right + 1) @ weights / weights.sum())


class PartHarm:
    """The rise in the loss, as a share of the starting model's, where it rises least.

    A sound client with inputs of its own gets worse on other inputs, but not on every part of the
    public data. `parts` has the part of each row of `labels`.
    """

    def __init__(self, start: Outputs, labels: Floats, parts: Labels) -> None:
        self._labels = labels
        self._parts = parts
        sizes = np.bincount(parts)
        self._counted = sizes >= min(_FEWEST_IN_A_PART, sizes.max())
        self._start = self._losses(start)

    def __call__(self, client: Outputs) -> float:
        return float((self._losses(client) / self._start).min()) - 1

    def _losses(self, outputs: Outputs) -> Floats:
        return np.bincount(self._parts, outputs.losses(self._labels))[self._counted] + _TINY


def stratified(truth: Labels, classes: int) -> Labels:
    """Pick enough rows for a mean to settle: every few of each class, but all of a rare one."""
    step = len(truth) // max(_ROWS, _ROWS_A_CLASS * classes) + 1
    is_rare = np.bincount(truth, minlength=classes)[truth] < step * _ROWS_A_CLASS
    return np.flatnonzero((np.arange(len(truth)) % step == 0) | is_rare)
