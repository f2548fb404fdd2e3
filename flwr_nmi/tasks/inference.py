"""The tasks by name, and which of them a model and its data point to."""

from dataclasses import dataclass

import torch
from torch import Tensor

from flwr_nmi.tasks.classification import CLASSIFICATION
from flwr_nmi.tasks.language import LANGUAGE
from flwr_nmi.tasks.multilabel import MULTILABEL
from flwr_nmi.tasks.regression import REGRESSION
from flwr_nmi.tasks.segmentation import SEGMENTATION
from flwr_nmi.tasks.task import Scale, Task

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
    labels: Tensor | None
    problem_type: str | None


def infer_task(clues: TaskClues) -> tuple[Task, bool]:
    """The task, and whether there is more evidence for it than the outputs' shape."""
    if clues.problem_type in _PROBLEM_TYPES:
        return _PROBLEM_TYPES[clues.problem_type], True
    classes = _by_shape(clues)
    if clues.labels is not None:
        return _by_labels(clues, clues.labels) or classes, True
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
    """None if the labels name one class for each unit."""
    is_whole = bool((labels == labels.long()).all())
    is_binary = is_whole and bool(((labels == 0) | (labels == 1)).all())
    if labels[0].numel() < clues.units * clues.width:  # class numbers
        is_independent = clues.scale is Scale.SIGMOID and clues.units == 1
        return MULTILABEL if is_independent else None
    if clues.width == 1:
        return None if is_binary else REGRESSION
    sums = labels.float().sum(dim=1 if clues.channels_first else -1)
    if bool((labels >= 0).all()) and torch.allclose(sums, torch.ones_like(sums), atol=1e-3):
        return None  # one-hot, or soft
    return MULTILABEL if is_binary else REGRESSION
