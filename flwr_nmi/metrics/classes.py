"""A model's figures class by class, as scikit-learn defines them."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from flwr_nmi.metrics.arrays import Floats, Labels, Mask

_UNBALANCED = 0.15  # total variation from equal shares, beyond what sampling explains


@dataclass(frozen=True)
class ClassFigures:
    """How a model does on each class. Each array has one value a class."""

    samples: Labels  # in the public data
    recall: Floats  # the share of them that the model finds; NaN without any
    precision: Floats  # the share of its answers for the class that are right; NaN without any
    taken_for: Labels  # the commonest wrong answer for them; -1 without one
    balanced_accuracy: float | None
    auc: float | None  # the mean over classes of one against the rest
    is_unbalanced: bool  # plain accuracy would hide how the rarer classes fare


def of_one_class_each(logits: Floats, truth: Labels) -> ClassFigures:
    """Grade `logits` of shape (n_classes, n_samples), where each sample is of one class."""
    classes = len(logits)
    cells = np.bincount(truth * classes + logits.argmax(axis=0), minlength=classes**2)
    confusion = cells.reshape(classes, classes)
    samples = confusion.sum(axis=1)
    recall = _shares(confusion.diagonal(), samples)
    precision = _shares(confusion.diagonal(), confusion.sum(axis=0))
    np.fill_diagonal(confusion, 0)
    taken_for = np.where(confusion.any(axis=1), confusion.argmax(axis=1), -1)
    scores = log_softmax(logits.astype(np.float64), axis=0)  # float32 would tie sure answers
    aucs = [auc(scores[label], truth == label) for label in range(classes)]
    present = samples[samples > 0] / len(truth)
    by_chance = math.sqrt((len(present) - 1) / (2 * math.pi * len(truth)))
    is_unbalanced = np.abs(present - 1 / len(present)).sum() / 2 > _UNBALANCED + by_chance
    return ClassFigures(
        samples, recall, precision, taken_for, _mean(recall), _mean(aucs), bool(is_unbalanced)
    )


def of_many_labels(logits: Floats, truth: Mask) -> ClassFigures:
    """Grade each label as a task of two classes.

    Both arrays have shape (n_labels, n_samples).
    """
    samples = truth.sum(axis=1)
    predicted = logits > 0
    hits = (predicted & truth).sum(axis=1)
    recall = _shares(hits, samples)
    specificity = _shares((~predicted & ~truth).sum(axis=1), (~truth).sum(axis=1))
    return ClassFigures(
        samples,
        recall,
        precision=_shares(hits, predicted.sum(axis=1)),
        taken_for=np.full(len(truth), -1),
        balanced_accuracy=_mean((recall + specificity) / 2),
        auc=_mean([auc(*pair) for pair in zip(logits, truth, strict=True)]),
        is_unbalanced=bool(np.abs(truth.mean(axis=1) - 0.5).mean() > _UNBALANCED),
    )


def auc(scores: Floats, is_positive: Mask) -> float:
    """Return the chance that a positive outscores a negative, or NaN without both.

    A tie counts half.
    """
    positives = scores[is_positive]
    negatives = np.sort(scores[~is_positive])
    if not (len(positives) and len(negatives)):
        return math.nan
    below = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(below.mean()) / 2 / len(negatives)


def _shares(counts: Labels, totals: Labels) -> Floats:
    return np.where(totals > 0, counts / np.maximum(totals, 1), np.nan)


def _mean(values: Floats | list[float]) -> float | None:
    known = np.asarray(values)[np.isfinite(values)]
    return float(known.mean()) if len(known) else None
