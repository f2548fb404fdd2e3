"""Reduce whatever a layer returns to one vector a sample."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_PREFERRED_KEYS = ("logits", "last_hidden_state", "out")


class UnknownPaddingError(ValueError):
    """A layer's positions are not the input's, so its padding cannot be left out."""


def main_tensor(output: Any) -> Tensor | None:
    """The tensor that matters in a tuple, dict, dataclass or Hugging Face output."""
    if isinstance(output, Tensor):
        tensor = output.to_padded_tensor(0.0) if output.is_nested else output
        return tensor if tensor.ndim else None  # a scalar is a loss
    if hasattr(output, "__array__"):
        return main_tensor(torch.as_tensor(output))
    if hasattr(output, "__dataclass_fields__") and not isinstance(output, Mapping):
        output = vars(output)
    if isinstance(output, Mapping):
        output = [*(output.get(key) for key in _PREFERRED_KEYS), *output.values()]
    if isinstance(output, list | tuple):
        return next((t for t in map(main_tensor, output) if t is not None), None)
    return None


@dataclass(frozen=True)
class Pooling:
    """Where a layer keeps its samples and its features. Every other axis is averaged."""

    batch_axis: int
    channels_first: bool

    def width(self, shape: tuple[int, ...]) -> int:
        features = [size for axis, size in enumerate(shape) if axis != self.batch_axis]
        return features[0 if self.channels_first else -1] if features else 1

    def __call__(self, tensor: Tensor, rows: int, mask: Tensor | None) -> Tensor:
        """A new float32 tensor of shape (rows, features), safe from later in-place steps."""
        if self.batch_axis:
            tensor = tensor.movedim(self.batch_axis, 0)
        if tensor.ndim <= 2 and len(tensor) == rows:
            return tensor.reshape(rows, -1).to(torch.float32, copy=True)
        if self.channels_first:
            tensor = tensor.movedim(1, -1)
        tokens = tensor.reshape(rows, -1, tensor.shape[-1]).float()
        if mask is None or tokens.shape[1] == 1:
            return tokens.mean(dim=1)
        if mask.shape != tokens.shape[:2]:
            if tensor.ndim > 3 or mask.all():
                return tokens.mean(dim=1)
            raise UnknownPaddingError(
                f"has {tokens.shape[1]} positions where the padded input has {mask.shape[1]}"
            )
        real = mask.to(tokens.device).unsqueeze(-1)  # a user's function may return to the CPU
        return tokens.masked_fill(~real, 0).sum(dim=1) / real.sum(dim=1).clamp(min=1)
