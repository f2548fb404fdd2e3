"""Reach the tensors in a loader's own batch, which may be an object of any class."""

import copy
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flwr_nmi.backend.public_data import batches
from flwr_nmi.backend.public_data.batches import Batch

_DEEPEST = 6  # objects may refer to each other in a circle


def contents(batch: Batch) -> Iterator[Any]:
    """Yield the tensors, numbers and text in an object of any kind, on the CPU."""
    for leaf in _leaves(batch):
        if isinstance(leaf, Tensor):
            yield leaf.detach().cpu() if leaf.layout is torch.strided else str(leaf.shape)
        else:
            yield batches.to_plain(leaf) if isinstance(leaf, np.ndarray) else leaf


def to_device(batch: Batch, device: torch.device, staying: Tensor | None = None) -> Batch:
    """Copy an object of any kind, such as a BatchEncoding, with its tensors on `device`."""
    tensors = (leaf for leaf in _leaves(batch) if isinstance(leaf, Tensor))
    return copy.deepcopy(batch, {id(t): t if t is staying else t.to(device) for t in tensors})


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, Tensor | np.ndarray | str | bytes | Number):
        yield value
    elif depth < _DEEPEST:
        if not isinstance(value, Mapping | list | tuple):
            value = getattr(value, "__dict__", {})
        parts = value.values() if isinstance(value, Mapping) else value
        for part in parts:
            yield from _leaves(part, depth + 1)
