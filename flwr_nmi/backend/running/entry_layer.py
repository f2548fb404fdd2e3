"""Sample the inputs and the updates of the entry layer: the first trained one, if it is linear.

No other layer shows a client's inputs. Local training changes what a deeper one is given, and a
convolution sees only small patches, which look alike in most images.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flwr_nmi.backend.payloads.weights import ModelWeights
from flwr_nmi.backend.public_data.batches import tensors_in
from flwr_nmi.metrics.arrays import Floats

_MOST_SAMPLES = 1_000
_MOST_FEATURES = 256
_MOST_UNITS = 64


@dataclass(frozen=True)
class EntryLayer:
    """The entry layer, whose weights are named by `matrix`.

    Without a `module`, it is given the model's flattened inputs.
    """

    module: str | None
    matrix: str
    inputs_axis: int = 1  # of the matrix

    def sample_update(self, client: ModelWeights, start: ModelWeights) -> Floats:
        """Return a part of the layer's update, with the features that `InputRecorder` keeps."""
        after = _thinned(client.tensors[self.matrix].movedim(self.inputs_axis, 1), _MOST_UNITS)
        before = _thinned(start.tensors[self.matrix].movedim(self.inputs_axis, 1), _MOST_UNITS)
        return (after.float() - before.float()).numpy()


def find_entry_layer(model: nn.Module, order: Sequence[str]) -> EntryLayer | None:
    """Return the first trained layer, if it is linear. `order` has the parameters as run."""
    parameters = dict(model.named_parameters())
    matrices = (name for name in order if name in parameters and parameters[name].ndim > 1)
    first = next((name for name in matrices if parameters[name].requires_grad), "")
    holder, _, attribute = first.rpartition(".")
    is_linear = isinstance(dict(model.named_modules()).get(holder), nn.Linear)
    return EntryLayer(holder, first) if is_linear and attribute == "weight" else None


class InputRecorder:
    """Collects some of a layer's inputs during one model's pass over `feeds` batches."""

    def __init__(self, layer: EntryLayer, feeds: int) -> None:
        self._layer = layer
        self._count = math.ceil(_MOST_SAMPLES / feeds)
        self._parts: list[Floats] = []

    @contextmanager
    def around_feed(self, model: nn.Module, number: int) -> Iterator[None]:
        with model.get_submodule(self._layer.module or "").register_forward_pre_hook(self._keep):
            yield

    @property
    def inputs(self) -> Floats | None:
        if not self._parts:
            return None
        inputs = np.concatenate(self._parts)
        return inputs if np.isfinite(inputs).all() else None

    def _keep(self, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        given = next(iter(tensors_in(arguments).values()), None)
        if given is not None and given.ndim > 1 and not given.is_nested:
            rows = given.flatten(1) if self._layer.module is None else given.flatten(0, -2)
            vectors = _thinned(rows, self._count)
            self._parts.append(vectors.to("cpu", torch.float32, copy=True).numpy())


def _thinned(matrix: Tensor, most_rows: int) -> Tensor:
    rows, features = matrix.shape
    return matrix[:: math.ceil(rows / most_rows) or 1, :: math.ceil(features / _MOST_FEATURES)]
