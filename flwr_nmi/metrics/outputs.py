"""A model's outputs for each kind of task: how two models' compare, and how good they are."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import expit

from flwr_nmi.metrics.arrays import Floats, Labels
from flwr_nmi.metrics.classes import ClassFigures, of_many_labels, of_one_class_each

MOST_CLASSES = 256  # that are read one by one, and kept for each client
LEAST_PROBABILITY = 1e-30

_BINS = 5
_FITTING_STEPS = 12
_LEAST_SHARE = 1e-4  # below this, a class that is never predicted gets no further offset
_MOST_CLASS_FIGURES = 2_000
_MOST_DEVIATIONS = 100.0
_TINY = 1e-30


def rebalance(shares: Floats, prior: Floats) -> tuple[Floats, Floats]:
    """Reweight each class so that the mean of `shares`, of shape (n_classes, n), nears `prior`.

    Returns the new shares and the weights. It is iterative proportional fitting, stopped early.
    """
    floor = _LEAST_SHARE * shares.shape[1]
    wanted = prior * shares.shape[1] + floor
    shares = shares.astype(np.float64)  # they span a wide range
    weights = np.ones(len(prior))
    for _ in range(_FITTING_STEPS):
        weights *= wanted / (weights * (shares @ (1 / (weights @ shares))) + floor)
    shares *= weights[:, None] / (weights @ shares)
    return shares, weights


@dataclass(frozen=True)
class Grade:
    """Outputs against their labels.

    `skill` is 1 for a perfect model and 0 for a guess. `fair_skill` is the same once any bias
    toward some classes or values is taken out: skewed clients cause one that the next round undoes.
    `guess` is the accuracy that chance gives or, without an accuracy, the loss of the labels' mean.
    """

    accuracy: float | None
    loss: float
    skill: float
    fair_skill: float
    guess: float = 0.0


class Outputs(ABC):
    """A model's outputs on the public data. `values` has shape (n_outputs, n_samples)."""

    values: Floats

    @abstractmethod
    def shift(self, start: Self) -> float:
        """Return how far the outputs moved from those of `start`: 0 to 1."""

    @abstractmethod
    def answers(self, reference: Self) -> Labels:
        """Return the predictions as whole numbers, so that NMI can compare two models'.

        Values that are no classes are put into bins, which `reference` gives.
        """

    @abstractmethod
    def without_units(self, start: Self) -> Floats:
        """Return the values as probabilities, or else in standard deviations of `start`."""

    @abstractmethod
    def grade(self, labels: Floats) -> Grade:
        """`labels` has shape (n_samples, 1) for class numbers, or else that of the outputs."""

    @abstractmethod
    def losses(self, labels: Floats) -> Floats:
        """Return the loss of each sample. `labels` is as for `grade`."""

    def by_class(self, labels: Floats) -> ClassFigures | None:
        """Return the figures by class, where the task has classes. `labels` is as for `grade`."""
        return None

    def reversal(self, start: Self) -> float | None:
        """Return how far the change points against what `start` had learned: -1 to 1.

        Minus the cosine between the start's values and their change, each centred over the
        samples. It sees direction alone, so scaling an update does not hide it.
        """
        before, energy = start._as_start
        change = self._contrast.ravel() - before
        size = float(np.sqrt(energy * (change @ change)))
        return min(max(-float(before @ change) / size, -1.0), 1.0) if 0 < size < np.inf else None

    @cached_property
    def _as_start(self) -> tuple[Floats, float]:
        """The centred values and their squared norm, which every client is compared with."""
        flat = self._contrast.ravel().astype(np.float64)
        return flat, float(flat @ flat)

    @cached_property
    def _contrast(self) -> Floats:
        contrast: Floats = self.values - self.values.mean(axis=1, keepdims=True)
        return contrast


class Predictions(Outputs):
    """Logits of shape (n_samples, n_classes), where each sample is of one class."""

    def __init__(self, logits: Floats) -> None:
        values = np.array(logits.T, order="C")
        if len(values) == 1:  # one logit stands for two classes
            values = np.concatenate([np.zeros_like(values), values])
        values -= values.max(axis=0)
        self.shares: Floats = np.exp(values)
        self.shares /= self.shares.sum(axis=0)
        values -= values.mean(axis=0)
        self.values = values

    def shift(self, start: Self) -> float:
        """Return the share of predicted probability that moved to other classes."""
        return min(float(np.abs(self.shares - start.shares).sum()) / self.shares.shape[1] / 2, 1.0)

    def answers(self, reference: Self) -> Labels:
        """Return the likeliest class of each sample."""
        return np.asarray(self.values.argmax(axis=0))

    def without_units(self, start: Self) -> Floats:
        return self.shares

    def grade(self, labels: Floats) -> Grade:
        truth = class_numbers(labels)
        prior = np.bincount(truth, minlength=len(self.shares)) / len(truth)
        answers = self.shares.argmax(axis=0)
        fair_answers = self.rebalanced(prior).argmax(axis=0)
        accuracy = float((answers == truth).mean())
        loss = abs(float(self.losses(labels).mean()))
        skills = kappa(answers, truth), kappa(fair_answers, truth)
        return Grade(accuracy, loss, *skills, guess=_chance_agreement(answers, truth))

    def losses(self, labels: Floats) -> Floats:
        chances = self.shares[class_numbers(labels), np.arange(len(labels))]
        return np.negative(np.log(np.maximum(chances, LEAST_PROBABILITY)))

    def by_class(self, labels: Floats) -> ClassFigures | None:
        is_vocabulary = len(self.values) > _MOST_CLASS_FIGURES
        return None if is_vocabulary else of_one_class_each(self.values, class_numbers(labels))

    def rebalanced(self, prior: Floats) -> Floats:
        """Return the shares, reweighted to have the mean `prior`, where there are few enough
        classes.
        """
        return self.shares if len(prior) > MOST_CLASSES else rebalance(self.shares, prior)[0]


class LabelChances(Outputs):
    """Logits of shape (n_samples, n_labels), one for each label being present."""

    def __init__(self, logits: Floats) -> None:
        self.values = np.array(logits.T, order="C")
        self.chances: Floats = expit(self.values)

    def shift(self, start: Self) -> float:
        """Return the mean change in a label's probability."""
        return float(np.abs(self.chances - start.chances).mean())

    def answers(self, reference: Self) -> Labels:
        """Return 1 for each label of each sample that is more likely present than not."""
        return (self.values > 0).ravel().astype(np.intp)

    def without_units(self, start: Self) -> Floats:
        return self.chances

    def grade(self, labels: Floats) -> Grade:
        """The accuracy counts each label of each sample. The skill is their correlation."""
        truth = self.by_label(labels)
        accuracy = float(((self.values > 0) == (truth > 0.5)).mean())
        said, true = (each - each.mean(axis=1, keepdims=True) for each in (self.chances, truth))
        skill = float(np.vdot(said, true) / (np.linalg.norm(said) * np.linalg.norm(true) + _TINY))
        return Grade(accuracy, abs(float(self.losses(labels).mean())), skill, skill)

    def losses(self, labels: Floats) -> Floats:
        each: Floats = np.logaddexp(0, self.values) - self.by_label(labels) * self.values
        return np.asarray(each.mean(axis=0))

    def by_class(self, labels: Floats) -> ClassFigures:
        return of_many_labels(self.values, self.by_label(labels) > 0.5)

    def by_label(self, labels: Floats) -> Floats:
        is_numbered = labels.shape[1] != len(self.values)
        numbers = np.arange(len(self.values))[:, None]
        return np.asarray(numbers == labels.T if is_numbered else labels.T)


class Estimates(Outputs):
    """Values of shape (n_samples, n_outputs). Each output may have its own unit."""

    def __init__(self, values: Floats) -> None:
        self.values = np.array(values.T, np.float64, order="C")

    def shift(self, start: Self) -> float:
        """d / (1 + d), for a mean change of d standard deviations of the start's outputs."""
        moved = np.abs(self.values - start.values).mean(axis=1)
        # Bounded output by output, so that one which was constant cannot dominate the mean.
        return float((moved / (moved + start.values.std(axis=1) + _TINY)).mean())

    def answers(self, reference: Self) -> Labels:
        """Return the fifth of the reference's values in which each value lies, output by output."""
        return np.asarray((self.values > reference._bin_edges).sum(axis=0).ravel())

    def without_units(self, start: Self) -> Floats:
        """They are bounded, so that an output which was constant cannot dominate the rest."""
        centred = self.values - start.values.mean(axis=1, keepdims=True)
        spread = start.values.std(axis=1, keepdims=True) + _TINY
        return np.asarray(np.clip(centred / spread, -_MOST_DEVIATIONS, _MOST_DEVIATIONS))

    @cached_property
    def _bin_edges(self) -> Floats:
        quantiles = np.arange(1, _BINS) / _BINS
        return np.quantile(self.values, quantiles, axis=1, keepdims=True)

    def grade(self, labels: Floats) -> Grade:
        """The loss is the mean squared error, and the skill the share of variance explained."""
        errors = self.values - labels.T
        variance = float(labels.var(axis=0).mean()) + _TINY
        loss = float((errors**2).mean())
        scatter = float(errors.var(axis=1).mean())
        skills = max(1 - loss / variance, 0.0), max(1 - scatter / variance, 0.0)
        return Grade(None, loss, *skills, guess=variance)

    def losses(self, labels: Floats) -> Floats:
        return np.asarray(((self.values - labels.T) ** 2).mean(axis=0))


def class_numbers(labels: Floats) -> Labels:
    """Read the classes from a column of class numbers, or from one-hot or soft labels."""
    return np.asarray(labels.argmax(axis=1) if labels.shape[1] > 1 else labels[:, 0], np.intp)


def kappa(answers: Labels, truth: Labels) -> float:
    """Cohen's kappa: 1 for full agreement, and 0 for as much as chance gives.

    scikit-learn's builds a confusion matrix, which is far too large for a vocabulary.
    """
    agreement = float((answers == truth).mean())
    by_chance = _chance_agreement(answers, truth)
    return (agreement - by_chance) / (1 - by_chance) if by_chance < 1 else 0.0


def _chance_agreement(answers: Labels, truth: Labels) -> float:
    """Return the accuracy of the same answers in a random order."""
    classes = max(answers.max(), truth.max()) + 1
    counts = [np.bincount(each, minlength=classes) for each in (answers, truth)]
    return float(counts[0] @ counts[1]) / len(truth) ** 2


def errors(outputs: Outputs, labels: Floats) -> dict[str, float]:
    """R² as a mean over the outputs that vary, and the mean of each output's RMSE."""
    squares = ((outputs.values - labels.T) ** 2).mean(axis=1)
    variances = labels.var(axis=0)
    varies = variances > 0
    r2 = 1 - float((squares[varies] / variances[varies]).mean())
    return {"r2": r2, "rmse": float(np.sqrt(squares).mean())}


def overlaps(outputs: Outputs, labels: Floats) -> dict[str, float]:
    """Dice and IoU, as means over the regions that are marked or found. Class 0 is background."""
    if isinstance(outputs, LabelChances):
        found = outputs.values > 0
        marked = outputs.by_label(labels) > 0.5
        if (marked.sum(axis=0) == 1).all():  # regions that overlap have no class for the background
            found = found[1:]
            marked = marked[1:]
    else:
        regions = np.arange(1, len(outputs.values))[:, None]
        found = outputs.values.argmax(axis=0) == regions
        marked = class_numbers(labels) == regions
    both = (found & marked).sum(axis=1)
    either = (found | marked).sum(axis=1)
    iou = both[either > 0] / either[either > 0]
    return {"dice": float((2 * iou / (1 + iou)).mean()), "iou": float(iou.mean())}


def perplexity(outputs: Outputs, labels: Floats) -> dict[str, float]:
    return {"perplexity": float(np.exp(outputs.grade(labels).loss))}
