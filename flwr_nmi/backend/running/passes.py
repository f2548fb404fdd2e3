"""Run a model over the public data and collect the watched layers."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from flwr_nmi.backend.payloads.copies import clone_model
from flwr_nmi.backend.payloads.weights import ModelWeights, Tensors, assign, tensors_of
from flwr_nmi.backend.public_data.batches import duplicate, shallow_copy
from flwr_nmi.backend.public_data.feeds import Feed
from flwr_nmi.backend.running.entry_layer import InputRecorder
from flwr_nmi.backend.running.hooks import intercepting, listening
from flwr_nmi.backend.running.plan import OUTPUT, Plan, Tap, Tuning, UnknownPaddingError
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.records.statuses import Status, UnscorableError
from flwr_nmi.runtime.random_state import PrivateGenerator

_ROUNDING = 1e-4  # of the largest value


@dataclass(frozen=True)
class Embedding:
    """One (n_samples, n_features) array a watched layer, and the predictions if any are read.

    Of a global model, a sample of what its entry layer was given is kept too.
    """

    layers: Sequence[Floats]
    output: Floats | None
    entry_inputs: Floats | None = None


@dataclass(frozen=True)
class Snapshot:
    """A model's weights and its embedding of the public data."""

    weights: ModelWeights
    embedding: Embedding


class CachingEmbedder(Protocol):
    def embed(self, embedder: "Embedder", tensors: Tensors, base: Tensors) -> Embedding:
        """Run `tensors`, which were trained from `base`, reusing what earlier runs computed."""


AroundFeed = Callable[[nn.Module, int], AbstractContextManager[object]]


class _StopForward(BaseException):
    """Ends a forward pass early. Not an Exception, which the model might catch."""


def tune(model: nn.Module, tunings: Sequence[Tuning]) -> None:
    """Give layers their quicker classes and the channels-last layout, in place."""
    for layer, tuning in product(model.modules(), tunings):
        if form := tuning(layer):
            layer.__class__ = form
            layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


class Embedder:
    """A working copy of the model. One thread uses it at a time."""

    def __init__(self, model: nn.Module, plan: Plan, device: torch.device) -> None:
        self._plan = plan
        self._model = clone_model(model).to(device).eval()
        tune(self._model, plan.tunings)
        self._tensors = tensors_of(self._model)

    def embed(
        self, tensors: Tensors, around: AroundFeed | None = None, feeds: list[Feed] | None = None
    ) -> Embedding:
        """Run the model with these weights, or raise `UnscorableError` if it gives NaN.

        `around` is entered around each batch, and `feeds` take the place of the public data.
        """
        assign(self._tensors, tensors)
        plan = replace(self._plan, feeds=feeds, row_order=None) if feeds else self._plan
        columns = zip(*run_plan(self._model, plan, around), strict=True)
        arrays = [_joined(column) for column in columns]
        output = arrays.pop() if plan.readout else None
        if plan.row_order is not None:
            arrays = [array[plan.row_order] for array in arrays]
        for tap, array in zip(plan.taps, arrays, strict=True):
            if not np.isfinite(array).all():
                raise _non_finite(tap.name)
        if output is not None and not np.isfinite(output).all():
            if not (output < np.inf).all():
                raise _non_finite(OUTPUT)
            output = None  # minus infinity is a masked class: no fault, but it cannot be compared
        return Embedding(arrays, output)

    def embed_global_model(self, tensors: Tensors) -> Embedding:
        """Run the model, and keep a sample of what its entry layer is given."""
        plan = self._plan
        if plan.entry_layer is None:
            return self.embed(tensors)
        recorder = InputRecorder(plan.entry_layer, len(plan.feeds))
        embedding = self.embed(tensors, recorder.around_feed)
        return replace(embedding, entry_inputs=recorder.inputs)


def agree(a: Embedding, b: Embedding) -> bool:
    """Return whether two ways to run one model gave the same, but for rounding."""
    pairs = zip((*a.layers, a.output), (*b.layers, b.output), strict=True)
    return all(x is y or are_close(x, y) for x, y in pairs)


def are_close(a: Floats | None, b: Floats | None) -> bool:
    """Return whether they differ by rounding alone, as when a GPU sums in another order."""
    if a is None or b is None or a.shape != b.shape:
        return False
    return bool(np.abs(a - b).max() <= _ROUNDING * np.abs(b).max())


def run_plan(model: nn.Module, plan: Plan, around: AroundFeed | None = None) -> list[list[Tensor]]:
    """Return, for each feed, each tap's vectors, and then the predictions."""
    passes = _Passes(model, plan)
    with torch.no_grad(), ExitStack() as stack:
        if plan.is_random:
            # Two models that drew the same noise would agree on it, so it is replaced by its mean.
            stack.enter_context(PrivateGenerator(plan.seed, noiseless=True))
        if plan.head:
            stack.enter_context(intercepting(model.get_submodule(plan.head), passes.predict))
        for tap in plan.taps:
            if tap.module is not None and tap.module != plan.head:
                listener = partial(passes.capture, tap)
                stack.enter_context(listening(model.get_submodule(tap.module), listener))
        results = []
        for number, feed in enumerate(plan.feeds):
            with around(model, number) if around else nullcontext():
                results.append(passes.run(feed))
        return results


class _Passes:
    """Runs one model on feed after feed, and collects what its taps see."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self._model = model
        self._plan = plan
        self._feed = plan.feeds[0]
        self._seen: dict[Tap, Tensor] = {}
        self._predictions: list[Tensor] = []

    def run(self, feed: Feed) -> list[Tensor]:
        plan = self._plan
        self._feed = feed
        self._seen = {}
        self._predictions = []
        batch = duplicate(feed.batch) if plan.copies_input else shallow_copy(feed.batch)
        with suppress(_StopForward):
            result = plan.call(self._model, batch)
            for tap in plan.taps:
                if tap.module is None:
                    self._keep(tap, result)
            self._predictions = [plan.readout(result, feed)] if plan.readout else []
        return [*(self._seen[tap] for tap in plan.taps), *self._predictions]

    def predict(self, head: Callable[[Tensor], Tensor], hidden: Tensor) -> None:
        """Run the head at the compared positions alone, and end the pass."""
        for tap in self._plan.taps:
            if tap.module == self._plan.head:
                self._keep(tap, ((hidden,), {}))
        self._predictions = [head(self._feed.pick(hidden)).float()]
        raise _StopForward

    def capture(self, tap: Tap, given: Any, output: Any) -> None:
        self._keep(tap, given if tap.takes_input else output)

    def _keep(self, tap: Tap, value: Any) -> None:
        feed = self._feed
        mask = feed.real if tap.is_before_decoder else feed.real_outputs
        try:
            self._seen[tap] = tap.pooling(tap.tensor(value), feed.rows, mask)[: feed.kept]
        except UnknownPaddingError as error:
            raise UnknownPaddingError(
                f'"{tap.name}" {error}, so its padding cannot be left out; choose another '
                "layer, or pool it yourself in embed_fn(model, batch)"
            ) from None


def _joined(pieces: Sequence[Tensor]) -> Floats:
    return (torch.cat(list(pieces)) if len(pieces) > 1 else pieces[0]).cpu().numpy()


def _non_finite(layer: str) -> UnscorableError:
    reason = f'the weights are finite, but the model gives NaN or infinity at "{layer}"'
    return UnscorableError(Status.NON_FINITE, reason)
