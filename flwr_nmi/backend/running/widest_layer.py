"""Sample the inputs and the updates of the trained layer that has the most inputs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flwr_nmi.backend.payloads.weights import ModelWeights
from flwr_nmi.metrics.arrays import Floats

_MOST_SAMPLES = 1_000
_MOST_FEATURES = 256
_MOST_UNITS = 64
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class WidestLayer:
    """A linear layer with `width` inputs, or a convolution with so many input channels."""

    name: str
    width: int

    def change(self, client: ModelWeights, start: ModelWeights) -> Floats:
        """Return a few rows of the layer's update. Each place of a kernel has a row of its own."""
        key = f"{self.name}.weight"
        after = _evenly(client.tensors[key], _MOST_UNITS)[:, self._features]
        before = _evenly(start.tensors[key], _MOST_UNITS)[:, self._features]
        return (after.float() - before.float()).movedim(1, -1).flatten(0, -2).numpy()

    def sample(self, layer: nn.Module, inputs: Tensor, count: int) -> Floats:
        """Return up to `count` of the vectors in `inputs`: samples, tokens or pixels."""
        if isinstance(layer, _CONVOLUTIONS):
            inputs = inputs.movedim(1, -1)
        vectors = _evenly(inputs[..., self._features].flatten(0, -2), count)
        return vectors.to("cpu", torch.float32, copy=True).numpy()

    @property
    def _features(self) -> slice:
        return slice(None, None, math.ceil(self.width / _MOST_FEATURES))


class InputRecorder:
    """Collects the widest layer's inputs during one model's pass over `feeds` batches."""

    def __init__(self, widest: WidestLayer, feeds: int) -> None:
        self._widest = widest
        self._count = math.ceil(_MOST_SAMPLES / feeds)
        self._parts: list[Floats] = []

    @contextmanager
    def around_feed(self, model: nn.Module, number: int) -> Iterator[None]:
        def keep(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
            if arguments and arguments[0].ndim > 1 and not arguments[0].is_nested:
                self._parts.append(self._widest.sample(layer, arguments[0], self._count))

        with model.get_submodule(self._widest.name).register_forward_pre_hook(keep):
            yield

    @property
    def inputs(self) -> Floats | None:
        if not self._parts:
            return None
        inputs = np.concatenate(self._parts)
        return inputs if np.isfinite(inputs).all() else None


def find_widest_layer(model: nn.Module, order: Sequence[str]) -> WidestLayer | None:
    """`order` names the parameters as a pass uses them. Of equally wide layers, the first wins."""
    found = []
    for name in order:
        holder, _, attribute = name.rpartition(".")
        layer = model.get_submodule(holder)
        is_dense = isinstance(layer, nn.Linear) or (
            isinstance(layer, _CONVOLUTIONS) and layer.groups == 1
        )
        if holder and attribute == "weight" and is_dense:
            weight = model.get_parameter(name)
            if weight.requires_grad:
                found.append(WidestLayer(holder, weight.shape[1]))
    return max(found, key=lambda layer: layer.width, default=None)


def _evenly(rows: Tensor, most: int) -> Tensor:
    return rows[:: math.ceil(len(rows) / most) or 1]
