"""How well a classifier tells two classes apart, whatever its lean toward either."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from flwr_nmi.metrics.arrays import Floats, Labels
from flwr_nmi.metrics.outputs import Predictions

_FEWEST_SAMPLES = 5  # of a class in the public data
_MOST_CLASSES = 12  # of a client: those that it predicts most
_ROWS, _ROWS_A_CLASS = 600, 20
_MAIN_CLASS = 0.6  # of how often it predicts its commonest class
_CLEAR = 2.0  # standard deviations by which an output stands out on one class
_TINY = 1e-12


@dataclass(frozen=True)
class OwnPairs:
    """A client's model and the starting model, on the pairs of classes that the client holds.

    Parameters
    ----------
    classes : array of shape (n_pairs, 2)
    weights : array of shape (n_pairs,)
        How often its model predicts the rarer of the two, over how often its commonest class.
    client, start : arrays of shape (n_pairs,)
        Each pair's separation, in standard deviations. Below 0, the two are mixed up.
    relabelled : (from, to) pairs of classes
        Where its outputs each answer clearly to one true class: those that answer to another's.
    """

    classes: Labels
    weights: Floats
    client: Floats
    start: Floats
    relabelled: tuple[tuple[int, int], ...] = ()

    def mean_auc(self, separations: Floats) -> float:
        return float(np.average(ndtr(separations), weights=self.weights**2))


class PairGrader:
    """Grades each client against the public labels, beside one starting model."""

    def __init__(self, start: Predictions, rows: Labels, truth: Labels) -> None:
        """`rows` are the samples that have a label, and `truth` their labels."""
        classes = len(start.values)
        step = len(rows) // max(_ROWS, _ROWS_A_CLASS * classes) + 1
        # Every few of each class, but all of a rare one.
        counts = np.bincount(truth, minlength=classes)
        is_kept = (np.arange(len(rows)) % step == 0) | (counts[truth] < step * _ROWS_A_CLASS)
        self._rows, self._truth = rows[is_kept], truth[is_kept]
        members = self._truth == np.arange(classes)[:, None]
        self._known = np.flatnonzero(members.sum(axis=1) >= _FEWEST_SAMPLES)
        self._means = members / np.maximum(members.sum(axis=1, keepdims=True), 1)
        self._start = start.values.take(self._rows, axis=1)

    def __call__(self, client: Predictions) -> OwnPairs | None:
        """A client's model predicts the classes that it holds, so that shows which they are."""
        held = client.shares.mean(axis=1)
        own = np.sort(self._known[np.argsort(-held[self._known])[:_MOST_CLASSES]])
        if len(own) < 2:
            return None
        first, second = np.triu_indices(len(own), 1)
        weights = np.minimum(held[own][first], held[own][second]).astype(np.float64) + _TINY
        logits = client.values.take(self._rows, axis=1), self._start
        ours, theirs = (self._separations(each, own)[first, second] for each in logits)
        pairs = np.column_stack([own[first], own[second]])
        main = own[held[own] >= _MAIN_CLASS * held.max()]
        relabelled = self._relabelled(logits[0], main) if ours.min() < 0 else ()
        return OwnPairs(pairs, weights / held.max(), ours, theirs, relabelled)

    def _relabelled(self, logits: Floats, main: Labels) -> tuple[tuple[int, int], ...]:
        if len(logits) == 2:  # the only pair is mixed up
            return (0, 1), (1, 0)
        centred = logits[main] - logits[main].mean(axis=1, keepdims=True)
        by_class = centred @ self._means.T
        spread = (centred - by_class[:, self._truth]).std(axis=1, keepdims=True) + _TINY
        clarity = by_class[:, self._known] / spread
        if not len(main) or clarity.max(axis=1).mean() < _CLEAR:
            return ()
        sources, order = self._known[clarity.argmax(axis=1)], np.argsort(-clarity.max(axis=1))
        return tuple((int(sources[i]), int(main[i])) for i in order if sources[i] != main[i])

    def _separations(self, logits: Floats, own: Labels) -> Floats:
        """At [a, b]: how far `logit a - logit b` lies higher on class a than on class b.

        If both are normal, the AUC is the normal distribution function of that.
        """
        margins = (logits[self._truth, np.arange(len(self._truth))] - logits[own]).astype(
            np.float64
        )
        mean = self._means[own] @ margins.T
        variance = np.maximum(self._means[own] @ (margins**2).T - mean**2, 0)
        separations: Floats = (mean + mean.T) / np.sqrt(variance + variance.T + _TINY)
        return separations
