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
    """How good a model's outputs are, by the labels.

    `skill` is 1 for a perfect model and 0 for a guess. `bias_corrected_skill` is the same without
    any bias toward some classes or values, as skewed clients cause one that the next round undoes.
    `guess` is the accuracy that chance gives or, without an accuracy, the loss of the labels' mean.
    """

    accuracy: float | None
    loss: float
    skill: float
    bias_corrected_skill: float
    guess: float = 0.0

    @property
    def skills(self) -> tuple[float, float]:
        return self.skill, self.bias_corrected_skill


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
        """Grade the outputs by their labels.

        `labels` has shape (n_samples, 1) for class numbers, or else that of the outputs.
        """

    @abstractmethod
    def losses(self, labels: Floats) -> Floats:
        """Return the loss of each sample. `labels` is as for `grade`."""

    def by_class(self, labels: Floats) -> ClassFigures | None:
        """Return the figures by class, where the task has classes. `labels` is as for `grade`."""
        return None

    def reversal(self, start: Self) -> float | None:
        """Return how far the change points against what `start` had learned, from -1 to 1.

        It is minus the cosine between the start's values and their change, each centred over the
        samples. It sees direction alone, so scaling an update does not hide it.
        """
        before, energy = start._as_start
        change = self._contrast.ravel() - before
        size = float(np.sqrt(energy * (change @ change)))
        if not 0 < size < np.inf:
            return None
        return min(max(-float(before @ change) / size, -1.0), 1.0)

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
        unbiased_answers = self.rebalanced(prior).argmax(axis=0)
        return Grade(
            accuracy=float((answers == truth).mean()),
            loss=abs(float(self.losses(labels).mean())),
            skill=kappa(answers, truth),
            bias_corrected_skill=kappa(unbiased_answers, truth),
            guess=_chance_agreement(answers, truth),
        )

    def losses(self, labels: Floats) -> Floats:
        chances = self.shares[class_numbers(labels), np.arange(len(labels))]
        return np.negative(np.log(np.maximum(chances, LEAST_PROBABILITY)))

    def by_class(self, labels: Floats) -> ClassFigures | None:
        is_vocabulary = len(self.values) > _MOST_CLASS_FIGURES
        return None if is_vocabulary else of_one_class_each(self.values, class_numbers(labels))

    def rebalanced(self, prior: Floats) -> Floats:
        """Return the shares reweighted to have the mean `prior`, unless classes are too many."""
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
        """Count each label of each sample for the accuracy. The skill is their correlation."""
        truth = self.by_label(labels)
        accuracy = float(((self.values > 0) == (truth > 0.5)).mean())
        said = self.chances - self.chances.mean(axis=1, keepdims=True)
        true = truth - truth.mean(axis=1, keepdims=True)
        skill = float(np.vdot(said, true) / (np.linalg.norm(said) * np.linalg.norm(true) + _TINY))
        return Grade(accuracy, abs(float(self.losses(labels).mean())), skill, skill)

    def losses(self, labels: Floats) -> Floats:
        each: Floats = np.logaddexp(0, self.values) - self.by_label(labels) * self.values
        return np.asarray(each.mean(axis=0))

    def by_class(self, labels: Floats) -> ClassFigures:
        return of_many_labels(self.values, self.by_label(labels) > 0.5)

    def by_label(self, labels: Floats) -> Floats:
        """Return the labels in the shape of the outputs, one-hot if they are class numbers."""
        is_numbered = labels.shape[1] != len(self.values)
        numbers = np.arange(len(self.values))[:, None]
        return np.asarray(numbers == labels.T if is_numbered else labels.T)


class Estimates(Outputs):
    """Values of shape (n_samples, n_outputs). Each output may have its own unit."""

    def __init__(self, values: Floats) -> None:
        self.values = np.array(values.T, np.float64, order="C")

    def shift(self, start: Self) -> float:
        """Return d / (1 + d), for a mean change of d standard deviations of the start's."""
        moved = np.abs(self.values - start.values).mean(axis=1)
        # Bounded output by output, so that one which was constant cannot dominate the mean.
        return float((moved / (moved + start.values.std(axis=1) + _TINY)).mean())

    def answers(self, reference: Self) -> Labels:
        """Return the fifth of the reference's values in which each value lies, output by output."""
        return np.asarray((self.values > reference._bin_edges).sum(axis=0).ravel())

    def without_units(self, start: Self) -> Floats:
        """Return z-scores, bounded so that an output which was constant cannot dominate."""
        centred = self.values - start.values.mean(axis=1, keepdims=True)
        spread = start.values.std(axis=1, keepdims=True) + _TINY
        return np.asarray(np.clip(centred / spread, -_MOST_DEVIATIONS, _MOST_DEVIATIONS))

    @cached_property
    def _bin_edges(self) -> Floats:
        quantiles = np.arange(1, _BINS) / _BINS
        return np.quantile(self.values, quantiles, axis=1, keepdims=True)

    def grade(self, labels: Floats) -> Grade:
        """Take the mean squared error as the loss, and the variance explained as the skill."""
        errors = self.values - labels.T
        variance = float(labels.var(axis=0).mean()) + _TINY
        loss = float((errors**2).mean())
        scatter = float(errors.var(axis=1).mean())
        return Grade(
            accuracy=None,
            loss=loss,
            skill=max(1 - loss / variance, 0.0),
            bias_corrected_skill=max(1 - scatter / variance, 0.0),
            guess=variance,
        )

    def losses(self, labels: Floats) -> Floats:
        return np.asarray(((self.values - labels.T) ** 2).mean(axis=0))


def class_numbers(labels: Floats) -> Labels:
    """Read the classes from a column of class numbers, or from one-hot or soft labels."""
    return np.asarray(labels.argmax(axis=1) if labels.shape[1] > 1 else labels[:, 0], np.intp)


def kappa(answers: Labels, truth: Labels) -> float:
    """Return Cohen's kappa: 1 for full agreement, and 0 for as much as chance gives.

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
