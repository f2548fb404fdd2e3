"""Row operations on a batch: a tensor, or dicts and tuples of tensors and lists of text."""

import copy
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

Batch = Any
Path = tuple[Any, ...]  # the keys and indices that lead to one part of a batch or an output

LABEL_KEYS = ("label", "labels", "label_ids", "target", "targets", "y")


def to_plain(batch: Any) -> Batch:
    """Return a private copy on the CPU, made of plain containers and tensors."""
    if isinstance(batch, Tensor):  # a subclass, such as MONAI's, would spread to every result
        return batch.as_subclass(Tensor).detach().to("cpu", copy=True)
    if is_table(batch):
        return to_plain(from_table(batch))
    if isinstance(batch, Mapping):
        return {key: to_plain(value) for key, value in batch.items()}
    if isinstance(batch, np.ndarray):
        return torch.from_numpy(batch.copy()) if batch.dtype.kind in "biufc" else batch.tolist()
    if not isinstance(batch, list | tuple):
        raise TypeError(f"a batch holds {type(batch).__name__}, not tensors or arrays")
    if all(isinstance(item, str | bytes) for item in batch):
        return list(batch)
    if all(isinstance(item, Number) for item in batch):
        return torch.tensor(batch)
    items = [to_plain(item) for item in batch]
    return type(batch)(*items) if hasattr(batch, "_fields") else tuple(items)


def is_table(data: Any) -> bool:
    """Return whether it is a pandas DataFrame or Series."""
    return hasattr(data, "iloc")


def from_table(table: Any) -> Any:
    """Return a DataFrame or Series as an array, or as (x, y) if a column is named as labels are."""
    if table.ndim == 1:
        return table.to_numpy()
    if label := next((key for key in LABEL_KEYS if key in table.columns), None):
        return from_table(table.drop(columns=label)), from_table(table[label])
    if others := [str(name) for name, kind in table.dtypes.items() if kind.kind not in "biuf"]:
        raise ValueError(f"these columns are not numbers: {', '.join(others[:5])}; encode them")
    values = table.to_numpy()
    return table.astype(float).to_numpy() if values.dtype == object else values


def tensors_in(value: Any, path: Path = ()) -> dict[Path, Tensor]:
    """Return the tensors in any nest of mappings, lists, tuples and dataclasses, by path.

    torch's pytree does not look into a dataclass or a mapping of the user's own, which models
    return.
    """
    if isinstance(value, Tensor):
        return {path: value}
    parts: Any = ()
    if isinstance(value, Mapping):
        parts = value.items()
    elif hasattr(value, "__dataclass_fields__"):
        parts = ((name, getattr(value, name)) for name in value.__dataclass_fields__)
    elif isinstance(value, list | tuple):
        parts = enumerate(value)
    found: dict[Path, Tensor] = {}
    for key, part in parts:
        found |= tensors_in(part, (*path, key))
    return found


def at(value: Any, path: Path) -> Any:
    """Return the part that `path` leads to."""
    for key in path:
        is_field = isinstance(key, str) and not isinstance(value, Mapping)
        value = getattr(value, key) if is_field else value[key]
    return value


def show_path(root: str, path: Path) -> str:
    return root + "".join(f'["{key}"]' if isinstance(key, str) else f"[{key}]" for key in path)


def duplicate(batch: Any, on_tensor: Callable[[Tensor], Tensor] = torch.clone) -> Any:
    """Return a copy of a batch of any kind, with its structure and types as they are."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return on_tensor(leaf)
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            return on_tensor(to_plain(leaf))
        return copy.deepcopy(leaf)

    return tree_map(copied, batch)


def columns(batch: Batch) -> list[Any]:
    """Return every tensor and list of text, in order."""
    return tree_leaves(batch, is_leaf=_is_text)


def map_columns(function: Callable[..., Any], *batches: Batch) -> Batch:
    """Apply `function` to the matching columns of batches of one structure."""
    return tree_map(function, *batches, is_leaf=_is_text)


def _is_text(part: Any) -> bool:
    return isinstance(part, list)


def count_rows(batch: Batch) -> int:
    lengths = {len(column) for column in columns(batch)}
    if len(lengths) != 1:
        raise ValueError(f"the parts of a batch differ in length: {sorted(lengths)}")
    return lengths.pop()


def count_bytes(batch: Batch) -> int:
    return sum(column.nbytes for column in columns(batch) if isinstance(column, Tensor))


def take(batch: Batch, rows: slice | list[int]) -> Batch:
    def pick(column: Any) -> Any:
        if isinstance(column, Tensor) or isinstance(rows, slice):
            return column[rows]
        return [column[row] for row in rows]

    return map_columns(pick, batch)


def join(batches: Sequence[Batch]) -> list[Batch]:
    """Concatenate the batches that share a shape. Text padded batch by batch stays apart."""
    groups: dict[tuple[Any, ...], list[Batch]] = {}
    for batch in batches:
        shapes = tuple(getattr(column, "shape", ())[1:] for column in columns(batch))
        groups.setdefault(shapes, []).append(batch)
    return [map_columns(_concatenate, *group) for group in groups.values()]


def split(batches: Sequence[Batch], size: int) -> list[Batch]:
    return [
        take(batch, slice(start, start + size))
        for batch in batches
        for start in range(0, count_rows(batch), size)
    ]


def shallow_copy(batch: Batch) -> Batch:
    """Return new containers around the same tensors, for code that pops keys from its batch."""
    return map_columns(lambda column: column, batch)


def _concatenate(*parts: Any) -> Any:
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    return [item for part in parts for item in part]
