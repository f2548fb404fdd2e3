"""How well a classifier tells two classes apart, whatever its lean toward either."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from flwr_nmi.metrics.arrays import Floats, Labels
from flwr_nmi.metrics.harm import stratified
from flwr_nmi.metrics.outputs import Predictions

_FEWEST_SAMPLES = 5  # of a class in the public data
_MOST_CLASSES = 12  # of a client: those that it predicts most
_MOST_BY_CHANCE = 1.5  # the most that a trained model separates a pair the wrong way by chance
_UNDONE = 0.3  # the gain in separation from which a client is undoing a mix-up
_TINY = 1e-12


@dataclass(frozen=True)
class OwnPairs:
    """A client's model and the starting model, on the pairs of classes that the client holds.

    A pair's weight is how often the model predicts the rarer of the two, over how often its
    commonest class. With two classes, that is as a share of the same ratio in the public labels.
    """

    classes: Labels  # of shape (n_pairs, 2)
    weights: Floats
    client: Floats  # each pair's separation in standard deviations: below 0, the two are mixed up
    start: Floats  # the same for the starting model
    answers: Labels  # for each class, the output that stands out most on its samples

    def turned(self, is_trained: bool) -> Floats:
        """Return how far the client has brought each pair's separation below 0, times its weight.

        Forgetting a class only brings it down toward 0. An untrained start mixes some pairs up by
        chance. A trained one may have learned that from another client, and this one undoes it.
        """
        by_chance = np.clip(-self.start, 0, _MOST_BY_CHANCE if is_trained else np.inf)
        is_undone = self.client > self.start + _UNDONE
        turned: Floats = self.weights * np.maximum(-self.client - by_chance, 0) * ~is_undone
        return turned

    @property
    def mixed_up(self) -> float:
        """How far the worst pair is the wrong way round, whoever made it so."""
        return float((self.weights * -self.client).max())

    def mean_auc(self, separations: Floats) -> float:
        """Return the AUC that these separations give, as a weighted mean over the pairs."""
        return float(ndtr(separations) @ self.weights**2 / (self.weights @ self.weights))


class PairGrader:
    """Grades each client against the public labels, beside one starting model.

    `rows` are the samples that have a label, and `truth` their labels.
    """

    def __init__(self, start: Predictions, rows: Labels, truth: Labels) -> None:
        classes = len(start.values)
        counts = np.bincount(truth, minlength=classes)
        kept = stratified(truth, classes)
        self._rows = rows[kept]
        self._truth = truth[kept]
        members = self._truth == np.arange(classes)[:, None]
        self._known = np.flatnonzero(members.sum(axis=1) >= _FEWEST_SAMPLES)
        self._means = members / np.maximum(members.sum(axis=1, keepdims=True), 1)
        self._balance = counts.min() / counts.max() if classes == 2 else 1.0
        self._start = start.values.take(self._rows, axis=1)
        self._of_start: dict[bytes, tuple[tuple[Labels, Labels], Floats]] = {}

    def __call__(self, client: Predictions) -> OwnPairs | None:
        """Grade a client on the classes that its model predicts most, which are those it holds."""
        held = client.shares.mean(axis=1)
        own = np.sort(self._known[np.argsort(-held[self._known])[:_MOST_CLASSES]])
        if len(own) < 2:
            return None
        if (key := own.tobytes()) not in self._of_start:  # with few classes, it is everyone's
            places = np.triu_indices(len(own), 1)
            self._of_start[key] = places, self._separations(self._start, own)[places]
        (first, second), theirs = self._of_start[key]
        weights = np.minimum(held[own][first], held[own][second]).astype(np.float64) + _TINY
        logits = client.values.take(self._rows, axis=1)
        ours = self._separations(logits, own)[first, second]
        pairs = np.column_stack([own[first], own[second]])
        by_class = logits[own] @ self._means.T
        answers = own[(by_class - by_class[:, own].mean(axis=1, keepdims=True)).argmax(axis=0)]
        weights = np.minimum(weights / held.max() / self._balance, 1)
        return OwnPairs(pairs, weights, ours, theirs, answers)

    def _separations(self, logits: Floats, own: Labels) -> Floats:
        """Return, at [a, b], how far `logit a - logit b` lies higher on class a than on class b.

        If both are normal, the AUC is the normal distribution function of that.
        """
        true_logits = logits[self._truth, np.arange(len(self._truth))]
        margins = (true_logits - logits[own]).astype(np.float64)
        mean = self._means[own] @ margins.T
        variance = np.maximum(self._means[own] @ (margins**2).T - mean**2, 0)
        separations: Floats = (mean + mean.T) / np.sqrt(variance + variance.T + _TINY)
        return separations
