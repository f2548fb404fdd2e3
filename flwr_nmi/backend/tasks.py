"""The tasks: what each kind of output means, and which one a model and its data point to."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np
import torch
from torch import Tensor

from flwr_nmi.backend.public_data.feeds import IGNORED_LABEL
from flwr_nmi.backend.public_data.labels import IGNORED_PIXEL
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.outputs import (
    LEAST_PROBABILITY,
    Estimates,
    LabelChances,
    Outputs,
    Predictions,
)
from flwr_nmi.metrics.task_figures import errors, overlaps, perplexity

_LEAST_COMPLEMENT = 2.0**-24  # nearer to 1 than this, a float32 is 1


class Scale(StrEnum):
    """What the model's outputs are. Log-probabilities count as raw logits."""

    RAW = "raw values"
    SOFTMAX = "softmax probabilities"
    SIGMOID = "sigmoid probabilities"

    def to_logits(self, values: Floats) -> Floats:
        if self is Scale.RAW:
            return values
        logits: Floats = np.log(np.maximum(values, LEAST_PROBABILITY))
        if self is Scale.SIGMOID:
            logits -= np.log(np.maximum(1 - values, _LEAST_COMPLEMENT))
        return logits


@dataclass(frozen=True)
class Task:
    """One kind of output. `read` takes values of shape (n_units, n_outputs)."""

    name: str  # as in `DriftMonitor(task=...)`
    unit: str  # what a row of outputs belongs to; of a sample's many, a fixed few are compared
    read: Callable[[Floats, Scale], Outputs]
    figures: Callable[[Outputs, Floats], dict[str, float]] | None = None  # its field's usual ones
    channels_first: bool = False  # where the outputs lie, if the last layer does not show it


def _read_classes(values: Floats, scale: Scale) -> Predictions:
    return Predictions(scale.to_logits(values))


def _read_labels(values: Floats, scale: Scale) -> LabelChances:
    return LabelChances(scale.to_logits(values))


def _read_pixels(values: Floats, scale: Scale) -> Outputs:
    """Read pixels as classes or, behind a sigmoid, as regions that may overlap."""
    may_overlap = scale is Scale.SIGMOID and values.shape[1] > 1
    return _read_labels(values, scale) if may_overlap else _read_classes(values, scale)


CLASSIFICATION = Task("classification", "sample", _read_classes)
LANGUAGE = Task("language", "token", _read_classes, perplexity)
MULTILABEL = Task("multilabel", "sample", _read_labels)
REGRESSION = Task("regression", "sample", lambda values, _: Estimates(values), errors)
SEGMENTATION = Task("segmentation", "pixel", _read_pixels, overlaps, channels_first=True)
OVERLAPPING_REGIONS = replace(SEGMENTATION, read=_read_labels)
TASKS = {t.name: t for t in (CLASSIFICATION, MULTILABEL, REGRESSION, SEGMENTATION, LANGUAGE)}
EMBEDDING = "embedding"  # no task: there are no outputs to read

_PROBLEM_TYPES = {  # as a Hugging Face config declares them
    "single_label_classification": CLASSIFICATION,
    "multi_label_classification": MULTILABEL,
    "regression": REGRESSION,
}
_FEW_FEATURES = 32  # up to here, a classifier may well have as many classes as inputs


@dataclass(frozen=True)
class TaskClues:
    """What the trial run showed. `units` counts the pixels or tokens of one sample."""

    units: int
    width: int
    channels_first: bool
    scale: Scale
    takes_tokens: bool
    mirrors_input: bool
    is_a_map: bool
    labels: Tensor | None
    problem_type: str | None


def settle_task(stated: Task | None, clues: TaskClues) -> tuple[Task, bool]:
    """Return the task, and whether there is more evidence for it than the outputs' shape."""
    by_labels = None if clues.labels is None else _by_labels(clues, clues.labels)
    if by_labels is MULTILABEL and (stated is SEGMENTATION or (clues.is_a_map and not stated)):
        return OVERLAPPING_REGIONS, True
    if stated:
        return stated, True
    if clues.problem_type in _PROBLEM_TYPES:
        return _PROBLEM_TYPES[clues.problem_type], True
    classes = _by_shape(clues)
    if clues.labels is not None:
        return by_labels or classes, True
    if clues.scale is Scale.SOFTMAX or classes is LANGUAGE:
        return classes, True
    is_series = clues.units > 1 and not clues.channels_first
    if is_series or (clues.mirrors_input and clues.units * clues.width > _FEW_FEATURES):
        return REGRESSION, False
    if clues.scale is Scale.SIGMOID and classes is CLASSIFICATION and clues.width > 1:
        return MULTILABEL, True
    return classes, False


def _by_shape(clues: TaskClues) -> Task:
    if clues.units == 1:
        return CLASSIFICATION
    return LANGUAGE if clues.takes_tokens else SEGMENTATION


def _by_labels(clues: TaskClues, labels: Tensor) -> Task | None:
    """Return the task that the labels point to, or `None` if each unit has one class."""
    is_whole = bool((labels == labels.long()).all())
    is_binary = is_whole and bool(((labels == 0) | (labels == 1)).all())
    if labels[0].numel() < clues.units * clues.width:  # class numbers
        is_independent = clues.scale is Scale.SIGMOID and clues.units == 1
        return MULTILABEL if is_independent else None
    if clues.width == 1:
        is_ignored = (labels == IGNORED_LABEL) | ((labels == IGNORED_PIXEL) & (clues.units > 1))
        return None if bool(((labels == 0) | (labels == 1) | is_ignored).all()) else REGRESSION
    sums = labels.float().sum(dim=1 if clues.channels_first else -1)
    if bool((labels >= 0).all()) and torch.allclose(sums, torch.ones_like(sums), atol=1e-3):
        return None  # one-hot, or soft
    return MULTILABEL if is_binary else REGRESSION
