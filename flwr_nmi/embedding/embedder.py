"""Run a model over the public data and collect the watched layers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flwr_nmi.draws import PrivateGenerator
from flwr_nmi.embedding.batches import Batch, count_rows, fresh, map_tensors
from flwr_nmi.embedding.calling import Call, attention_mask
from flwr_nmi.embedding.layers import OUTPUT, Tap
from flwr_nmi.embedding.pooling import main_tensor
from flwr_nmi.isolation import isolated_random_state
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.records import Status, UnscorableError
from flwr_nmi.weights.models import clone_model
from flwr_nmi.weights.reader import ModelWeights
from flwr_nmi.weights.tensors import Tensors, assign, tensors_of


@dataclass(frozen=True)
class Embedding:
    """One (n_samples, n_features) array a watched layer, and the model's output if it ran."""

    layers: Sequence[Floats]
    output: Floats | None


@dataclass(frozen=True)
class Snapshot:
    """A model's weights and what it made of the public data."""

    weights: ModelWeights
    embedding: Embedding


class Randomness(Enum):
    """What a model draws from in eval mode."""

    NONE = auto()
    TORCH = auto()
    SHARED = auto()  # NumPy's or Python's global generator, of which there is no private copy


@dataclass(frozen=True)
class Plan:
    """How to embed with one architecture: settled once, then the same for every model."""

    call: Call
    batches: list[Batch]
    taps: list[Tap]
    output: Tap | None
    stops_early: bool
    channels_last: bool
    copies_input: bool
    randomness: Randomness
    seed: int
    thread_safe: bool


class _SeenEnough(BaseException):
    """Ends a forward pass early. Not an Exception, which the model might catch."""


class Embedder:
    """A working copy of the model. One thread uses it at a time."""

    def __init__(self, model: nn.Module, plan: Plan, device: torch.device) -> None:
        self._plan = plan
        self._model = clone_model(model).to(device).eval()
        if plan.channels_last:
            for module in self._model.modules():
                if isinstance(module, nn.Conv2d):
                    module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._tensors = tensors_of(self._model)
        self._taps = [*plan.taps, *([plan.output] if plan.output else [])]
        self._seen: dict[Tap, Tensor] = {}
        self._rows, self._mask = 0, attention_mask(None)
        for tap in plan.taps:
            if tap.module is not None:
                module = self._model.get_submodule(tap.module)
                module.register_forward_hook(partial(self._on_forward, tap), with_kwargs=True)

    def embed(self, tensors: Tensors) -> Embedding:
        """Raises `UnscorableError` if the model's activations are not finite."""
        assign(self._tensors, tensors)
        with torch.no_grad(), self._same_draws():
            pieces = [self._run(batch) for batch in self._plan.batches]
        arrays = [_joined(column) for column in zip(*pieces, strict=True)]
        output = arrays.pop() if self._plan.output else None
        for tap, array in zip(self._plan.taps, arrays, strict=True):
            if not np.isfinite(array).all():
                raise _non_finite(tap.name)
        if output is not None and not np.isfinite(output).all():
            if not (output < np.inf).all():
                raise _non_finite(OUTPUT)
            output = None  # minus infinity is a class that was ruled out: no fault, but no signal
        return Embedding(arrays, output)

    def _same_draws(self) -> AbstractContextManager[object]:
        """Every model gets the same random numbers."""
        if self._plan.randomness is Randomness.TORCH:
            return PrivateGenerator(self._plan.seed)
        if self._plan.randomness is Randomness.SHARED:
            return isolated_random_state(self._plan.seed)
        return nullcontext()

    def _run(self, batch: Batch) -> list[Tensor]:
        self._seen, self._rows, self._mask = {}, count_rows(batch), attention_mask(batch)
        batch = map_tensors(torch.clone, batch) if self._plan.copies_input else fresh(batch)
        with suppress(_SeenEnough):
            output = self._plan.call(self._model, batch)
            for tap in self._taps:
                if tap.module is None:
                    self._keep(tap, output)
        return [self._seen[tap] for tap in self._taps]

    def _on_forward(self, tap: Tap, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self._keep(tap, (args, kwargs) if tap.takes_input else output)
        if self._plan.stops_early and len(self._seen) == len(self._taps):
            raise _SeenEnough

    def _keep(self, tap: Tap, value: Any) -> None:
        tensor = main_tensor(value)
        if tensor is None:
            raise TypeError(f'"{tap.name}" gave {type(value).__name__}, which holds no tensor')
        self._seen[tap] = tap.pooling(tensor.detach(), self._rows, self._mask)


def _joined(pieces: Sequence[Tensor]) -> Floats:
    return (torch.cat(list(pieces)) if len(pieces) > 1 else pieces[0]).cpu().numpy()


def _non_finite(layer: str) -> UnscorableError:
    reason = f'the weights are finite, but the model gives NaN or infinity at "{layer}"'
    return UnscorableError(Status.NON_FINITE, reason)
