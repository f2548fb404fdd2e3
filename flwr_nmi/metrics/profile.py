"""What local training did to a classifier, class by class.

Most of a healthy client's change is a shift of the prior toward its own label mix. That shift
shows the skew, and what is left without it shows the faults.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from flwr_nmi.metrics.arrays import Floats, Labels
from flwr_nmi.metrics.outputs import Predictions, rebalance
from flwr_nmi.metrics.partitions import unit_rows
from flwr_nmi.metrics.sketch import sketcher_for

_EVEN_SHARE = 0.02  # of an even mix is blended in, as a perfect model has no one settled mix
_TINY = 1e-12


@dataclass(frozen=True)
class Profile:
    """One client against the starting model. It shows the label mix, so it is never logged.

    The answers have one value for each of a fixed few public samples. The other arrays, but for
    the sketch, have one a class.
    """

    offsets: Floats  # the change of logits that explains its mean predictions; they sum to 0
    share_change: Floats  # in a class's mean probability
    logit_change: Floats  # in its mean logit
    own_change: Floats  # in its probability, where the starting model saw that class
    stretch: Floats  # how much more its logit varies, in the way that it did before
    margin_change: Floats  # in its logit on its own samples, less that on all
    recall: Floats  # its mean probability on its own samples
    settled_mix: Floats  # the mix of classes on which the model would predict that very mix
    sketch: Floats  # a random projection of the change in logits, less what a label mix explains
    unexplained: float  # the share of probability that moved, once the offsets are taken out
    entropy_change: float  # how much less sure it has become without them, from -1 to 1
    entropy: float  # how unsure it is without them, from 0 to 1
    answers: NDArray[np.uint8]
    balanced_answers: NDArray[np.uint8]  # the same without the offsets


class Profiler:
    """Makes each client's `Profile` against one starting model.

    `labels` has each sample's class, or -1. Without it, a class's own samples are those that the
    starting model sees it in.
    """

    def __init__(self, start: Predictions, labels: Labels | None = None) -> None:
        self._sketcher = sketcher_for(*start.values.shape)
        self._rows = self._sketcher.rows
        self._shares, self._logits = self._sampled(start)
        self.prior = self._shares.mean(axis=1)
        self._entropy = _mean_entropy(self._shares)
        self._seen_as = self._shares / (self._shares.sum(axis=1, keepdims=True) + _TINY)
        self._directions = unit_rows(self._logits - self._logits.mean(axis=1, keepdims=True))
        self.has_labels = labels is not None
        self._members = self._seen_as
        if labels is not None:
            is_member = labels[self._rows] == np.arange(len(self._logits))[:, None]
            counts = is_member.sum(axis=1, keepdims=True)
            members = np.where(counts > 0, is_member / np.maximum(counts, 1), self._seen_as)
            self._members = members.astype(np.float32)
        self.recall = np.einsum("kn,kn->k", self._members, self._shares)

    def __call__(self, client: Predictions) -> Profile:
        shares, logits = self._sampled(client)
        rebalanced, weights = rebalance(shares, self.prior)
        offsets = -np.log(weights)
        change = shares - self._shares
        moved = logits - self._logits
        logit_change = moved.mean(axis=1)
        moved -= logit_change[:, None]
        # A label mix also stretches the logits of its own classes, so the sketch leaves that out.
        stretch = np.einsum("kn,kn->k", moved, self._directions)
        entropy = _mean_entropy(rebalanced)
        confusion = self._members @ shares.T
        return Profile(
            offsets=offsets - offsets.mean(),
            share_change=change.mean(axis=1),
            logit_change=logit_change,
            own_change=np.einsum("kn,kn->k", self._seen_as, change),
            stretch=stretch / math.sqrt(len(self._rows)),
            margin_change=np.einsum("kn,kn->k", self._members, moved),
            recall=confusion.diagonal().copy(),
            settled_mix=_settled_mix(confusion),
            sketch=self._sketcher(moved - stretch[:, None] * self._directions),
            unexplained=min(float(np.abs(rebalanced - self._shares).sum(axis=0).mean()) / 2, 1.0),
            entropy_change=min(max(entropy - self._entropy, -1.0), 1.0),
            entropy=entropy,
            answers=logits.argmax(axis=0).astype(np.uint8),
            balanced_answers=rebalanced.argmax(axis=0).astype(np.uint8),
        )

    def _sampled(self, outputs: Predictions) -> tuple[Floats, Floats]:
        """Return the shares and the logits of the fixed few samples.

        `take` keeps each class contiguous in memory, which indexing would not.
        """
        return outputs.shares.take(self._rows, axis=1), outputs.values.take(self._rows, axis=1)


def _settled_mix(confusion: Floats) -> Floats:
    """Return the mix that `confusion`, whose rows are the true classes, turns into itself.

    Training ends where the model predicts each class as often as the client holds it.
    """
    classes = len(confusion)
    system = np.eye(classes) - (1 - _EVEN_SHARE) * confusion.T
    return np.linalg.solve(system, np.full(classes, _EVEN_SHARE / classes))


def _mean_entropy(shares: Floats) -> float:
    total = -float(np.vdot(shares, np.log(shares + _TINY)))
    return total / len(shares.T) / math.log(len(shares))
