"""Keep a loader's batches as they are, for the user's own functions to read."""

import copy
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flwr_nmi.backend.public_data import batches
from flwr_nmi.backend.public_data.batches import Batch
from flwr_nmi.runtime.memory import require_memory

_DEEPEST = 6  # objects may refer to each other in a circle


def sample_batches(
    loader: Any, limit: int | None, rng: np.random.Generator
) -> tuple[list[Batch], int, int]:
    """A random choice of batches in their own order, about `limit` rows, and the rows offered."""
    kept: list[tuple[float, int, Batch]] = []
    held = total = 0
    for batch in loader:
        rows = _estimate_rows(batch, loader)
        kept.append((rng.random(), rows, batches.duplicate(batch, batches.to_plain)))
        held, total = held + rows, total + rows
        while limit is not None and held > limit and len(kept) > 1:
            held -= kept.pop(max(range(len(kept)), key=lambda index: kept[index][0]))[1]
        size = sum(part.nbytes for part in contents(batch) if isinstance(part, Tensor))
        require_memory(2 * size * len(kept), f"keeping {held:,} samples", "lower max_samples")
    return [batch for *_, batch in kept], held, total


def contents(batch: Batch) -> Iterator[Any]:
    """The tensors, numbers and text in an object of any kind, on the CPU."""
    for leaf in _leaves(batch):
        if isinstance(leaf, Tensor):
            yield leaf.detach().cpu() if leaf.layout is torch.strided else str(leaf.shape)
        else:
            yield batches.to_plain(leaf) if isinstance(leaf, np.ndarray) else leaf


def to_device(batch: Batch, device: torch.device, staying: Tensor | None = None) -> Batch:
    """A copy of an object of any kind, such as a BatchEncoding, with its tensors on `device`."""
    tensors = (leaf for leaf in _leaves(batch) if isinstance(leaf, Tensor))
    return copy.deepcopy(batch, {id(t): t if t is staying else t.to(device) for t in tensors})


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, Tensor | np.ndarray | str | bytes | Number):
        yield value
    elif depth < _DEEPEST:
        if not isinstance(value, Mapping | list | tuple):
            value = getattr(value, "__dict__", {})
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(part, depth + 1)


def _estimate_rows(batch: Batch, loader: Any) -> int:
    """Only the user's function knows for sure: a batch of graphs has a row for each node."""
    lengths = [len(part) for part in contents(batch) if isinstance(part, Tensor) and part.ndim]
    stated = getattr(loader, "batch_size", None)
    if isinstance(stated, int):
        return min(stated, max(lengths, default=stated))
    return min(lengths) if lengths else len(batch) if isinstance(batch, list) else 1
