"""Find the labels in a batch, where it has any."""

from collections.abc import Container

from torch import Tensor

from flwr_nmi.backend.public_data.batches import LABEL_KEYS, Batch, Path, tensors_in
from flwr_nmi.backend.public_data.padding import is_binary

IGNORED_PIXEL = 255


def fits_output(column: Tensor, output: Tensor) -> bool:
    """Whether `column` could be what `output` is trained toward: its values, or class numbers."""
    if not column.numel() or not output.ndim:
        return False
    if column.numel() == output.numel():
        return True
    classes, rest = divmod(output.numel(), column.numel())
    if rest or classes not in output.shape[1:] or (column != column.long()).any():
        return False
    return bool(((column < classes) | (column == IGNORED_PIXEL)).all())


def find_labels(batch: Batch, inputs: Container[Path], output: Tensor, rows: int) -> Path | None:
    """A part with a label's name, or else the last unnamed one that the model was not given.

    `output` is the model's for `rows` samples. The batch may have more.
    """
    columns = {
        path: column
        for path, column in tensors_in(batch).items()
        if path and column.ndim and len(column) >= rows and fits_output(column[:rows], output)
    }
    named = [path for path in columns if path[-1] in LABEL_KEYS]
    masks = [p for p in columns if p[-1] == "mask" and p not in inputs and columns[p].ndim > 2]
    unnamed = [
        path
        for path, column in columns.items()
        if isinstance(path[-1], int) and path[0] != 0 and path not in inputs
        if not _is_row_numbers(column)
    ]
    return next(iter(named + masks + unnamed[::-1]), None)


def _is_row_numbers(column: Tensor) -> bool:
    is_flat = column.ndim == 1 and not column.is_floating_point() and not is_binary(column)
    return is_flat and bool((column.diff() == 1).all())
