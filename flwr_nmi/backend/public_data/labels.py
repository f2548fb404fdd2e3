"""Find the labels in a batch, where it has any."""

from collections.abc import Container
from typing import Any

from torch import Tensor

from flwr_nmi.backend.public_data.batches import LABEL_KEYS, Batch, Path, at, tensors_in
from flwr_nmi.backend.public_data.padding import is_binary

IGNORED_PIXEL = 255


def fits_output(column: Tensor, output: Tensor) -> bool:
    """Return whether `column` could be the target of `output`, as values or class numbers."""
    if not column.numel() or not output.ndim:
        return False
    if column.numel() == output.numel():
        return True
    classes, rest = divmod(output.numel(), column.numel())
    if rest or classes not in output.shape[1:] or (column != column.long()).any():
        return False
    return bool(((column < classes) | (column == IGNORED_PIXEL)).all())


def find_labels(batch: Batch, inputs: Container[Path], output: Tensor, rows: int) -> Path | None:
    """Return the first of the `label_columns` that fits `output`, the model's for `rows` samples.

    The batch may have more samples than that.
    """
    for path in label_columns(batch, inputs):
        column = at(batch, path)
        if (
            isinstance(column, Tensor)
            and len(column) >= rows
            and fits_output(column[:rows], output)
        ):
            return path
    return None


def label_columns(batch: Batch, inputs: Container[Path]) -> list[Path]:
    """Return the parts with a label's name, and then the unnamed ones that are no inputs."""
    columns: dict[Path, Any] = {p: t for p, t in tensors_in(batch).items() if p and t.ndim}
    parts = dict(enumerate(batch)) if isinstance(batch, tuple) else batch
    texts = {}
    if isinstance(parts, dict):
        texts = {(key,): part for key, part in parts.items() if _is_text(part)}
    named = [path for path in columns | texts if path[-1] in LABEL_KEYS]
    masks = [p for p in columns if p[-1] == "mask" and p not in inputs and columns[p].ndim > 2]
    unnamed = [
        path
        for path in (*reversed(columns), *texts)
        if isinstance(path[-1], int) and path[0] != 0 and path not in inputs
        if path in texts or not _is_row_numbers(columns[path])
    ]
    return named + masks + unnamed


def _is_text(part: Any) -> bool:
    return isinstance(part, list) and bool(part) and isinstance(part[0], str | bytes)


def _is_row_numbers(column: Tensor) -> bool:
    is_flat = column.ndim == 1 and not column.is_floating_point() and not is_binary(column)
    return is_flat and bool((column.diff() == 1).all())
