"""Settle what the public labels mean: which output each stands for, or why they cannot be read."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flwr_nmi.backend.public_data.batches import Batch, Path, at, show_path
from flwr_nmi.backend.public_data.feeds import IGNORED_LABEL
from flwr_nmi.backend.public_data.labels import IGNORED_PIXEL, label_columns
from flwr_nmi.runtime.guard import logger

_MOST_SHOWN = 6


@dataclass(frozen=True)
class LabelCoding:
    """The label that each output stands for. `classes` is empty if labels count from 0."""

    classes: tuple[Any, ...] = ()

    def numbers(self, column: Any) -> Tensor:
        """Return a column of labels as class numbers."""
        if not self.classes:
            return torch.as_tensor(column)
        labels = _as_array(column)
        numbers = np.full(labels.shape, IGNORED_LABEL)
        for number, label in enumerate(self.classes):
            numbers[labels == label] = number
        return torch.from_numpy(numbers).to(getattr(column, "device", "cpu"))


def find_other_labels(data: Batch, inputs: Container[Path], units: int, width: int) -> Path | None:
    """Return the place of labels that do not count from 0, where no others fit the outputs.

    Raise `ValueError` for labels that have another shape than the outputs.
    """
    for path in label_columns(data, inputs):
        column = at(data, path)
        place = show_path("batch", path)
        each = column[0].numel() if isinstance(column, Tensor) else 1
        is_name = not isinstance(column, Tensor) and len(set(column)) == len(column)
        if each == units and not is_name:
            return path
        if each > 1:
            raise ValueError(
                f"the labels at {place} have {each:,} values a sample, but the model gives "
                f"{units:,} x {width:,}; pass labels of the predictions' shape, output_fn(model, "
                "batch) returning predictions of theirs, or the public inputs alone"
            )
        logger.warning("NMI: there is no accuracy, as %s holds no label for each output.", place)
    return None


def distinct_labels(blocks: Sequence[Batch], path: Path) -> list[Any]:
    """Return the labels that occur, in sorted order."""
    found = {label for block in blocks for label in np.unique(_as_array(at(block, path))).tolist()}
    return sorted(found - {IGNORED_LABEL})


def find_coding(labels: Sequence[Any], outputs: int, known: Sequence[Any]) -> LabelCoding | None:
    """Match the distinct `labels` to the outputs. `known` has the model's own classes, if any."""
    counted = list(range(outputs))
    if known and list(known) != counted:
        return LabelCoding(tuple(known)) if set(labels) <= set(known) else None
    marked = {label for label in labels if label != IGNORED_PIXEL}
    if set(labels) <= set(counted) or (len(marked) > 1 and marked <= set(counted)):
        return LabelCoding()
    if len(labels) == outputs and not known:
        return LabelCoding(tuple(_plain(label) for label in labels))
    labelled = {label for label in marked if isinstance(label, str | bytes) or label >= 0}
    return LabelCoding() if labelled <= set(counted) else None


def refusal(labels: Sequence[Any], outputs: int, known: Sequence[Any]) -> ValueError:
    """Return the error for labels that cannot be matched to the outputs."""
    shown = ", ".join(f"{_plain(label)!r:.20}" for label in labels[:_MOST_SHOWN])
    if len(labels) > _MOST_SHOWN:
        shown += f", ..., {_plain(labels[-1])!r:.20}"
    seen = f"the public labels take {len(labels):,} values ({shown})"
    if known:
        return ValueError(f"{seen}, which are not all among the model's classes_; label them alike")
    return ValueError(
        f"{seen}, and the model has {outputs:,} classes, so it is not known which output each "
        f'stands for; number the labels from 0 to {outputs - 1}, or pass task="embedding" if the '
        "outputs are no classes"
    )


def _as_array(column: Any) -> np.ndarray:
    if not isinstance(column, Tensor):
        return np.asarray(column)
    return (column.cpu().double() if column.is_floating_point() else column.cpu()).numpy()


def _plain(label: Any) -> Any:
    return int(label) if isinstance(label, float) and label.is_integer() else label
