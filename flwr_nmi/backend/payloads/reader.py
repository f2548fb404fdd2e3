"""Turn a payload into the full weights of a model."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import dropwhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flwr_nmi.backend.frameworks.function_model import FunctionModel, facts_of
from flwr_nmi.backend.payloads.batch_norms import BatchNorms
from flwr_nmi.backend.payloads.copies import clone_model
from flwr_nmi.backend.payloads.layouts import PayloadLayouts
from flwr_nmi.backend.payloads.weights import (
    ModelWeights,
    Tensors,
    assign,
    first_names,
    non_finite,
    tensors_of,
)
from flwr_nmi.records.statuses import Status, UnscorableError
from flwr_nmi.runtime.random_state import PrivateGenerator
from flwr_nmi.runtime.text import describe

Weights = Mapping[str, Any] | Sequence[Any]
LoadFn = Callable[[Any, Any], object]


class WeightReader:
    """Reads payloads for one model. It changes neither the model nor the payloads."""

    def __init__(self, model: nn.Module, load_fn: LoadFn | None, reads_deltas: bool) -> None:
        self._model = model
        self._load_fn = load_fn
        self.reads_deltas = reads_deltas
        self._layouts = PayloadLayouts(model, allow_extras=reads_deltas)
        self.batch_norms = BatchNorms(model)
        self.has_load_fn = load_fn is not None
        self._trainable = {name for name, p in model.named_parameters() if p.requires_grad}
        self._may_be_whole = set(model.whole_arrays if isinstance(model, FunctionModel) else ())
        first = first_names(model)
        self._first_name = {name: first[id(tensor)] for name, tensor in tensors_of(model).items()}
        # Attention masks and quantization observers are infinite by design.
        self._may_be_infinite = {*non_finite(self.template.tensors)} - {*self.template.parameters}

    @cached_property
    def template(self) -> ModelWeights:
        tensors = tensors_of(self._model)
        initial = {name: tensors[name].detach().cpu() for name in self._first_name.values()}
        trained = initial.keys() - facts_of(self._model).statistics - self._may_be_whole
        parameters = tuple(name for name, _ in self._model.named_parameters() if name in trained)
        return ModelWeights(initial, frozenset(), parameters)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the template out: it shares the model's memory, but a pickle would hold both."""
        return {name: value for name, value in vars(self).items() if name != "template"}

    def read(self, weights: Weights, onto: ModelWeights, *, delta: bool = False) -> ModelWeights:
        """Return `onto` with the payload laid over it or added to it.

        A tensor that was sent unchanged is shared with `onto`, so no later step reads it again.
        Raise `UnscorableError` if the payload does not fit, or is not finite.
        """
        base = onto.tensors
        if self._load_fn is None:
            self.batch_norms.check_none_was_swapped(weights)
            sent = self._layouts.name(_as_tensors(weights))
        else:
            sent = self._sent_through(self._load_fn, weights, base, delta)
        new = {self._first_name[key]: value for key, value in sent.items()}
        for name, value in new.items():
            if name not in self._may_be_whole:
                _check_is_not_quantized(name, value, base[name])
            value = (base[name] + value if delta else value).to(base[name].dtype)
            new[name] = base[name] if torch.equal(value, base[name]) else value
        sound = {} if onto is self.template else base
        unseen = {name: value for name, value in new.items() if value is not sound.get(name)}
        if broken := [name for name in non_finite(unseen) if name not in self._may_be_infinite]:
            raise UnscorableError(Status.NON_FINITE, f'"{broken[0]}" holds NaN or infinity')
        return onto.overlaid(new)

    def find_local_layer(self, sent: Collection[str], order: Sequence[str]) -> str | None:
        """Return the first trainable layer that is not `sent`.

        `order` names the parameters as a pass uses them.
        """
        if self._load_fn:  # only the tensors that it changed are known to have been sent
            layers = {name.rpartition(".")[0] for name in sent}
            later = dropwhile(lambda name: name not in sent, order)
            absent = [name for name in later if name.rpartition(".")[0] not in layers]
        else:
            means = {name: f"{name.rpartition('.')[0]}.running_mean" for name in order}
            lacking = self._first_name.keys() - sent
            absent = [name for name in order if name not in sent or means[name] in lacking]
        local = (name.rpartition(".")[0] or name for name in absent if name in self._trainable)
        return next(local, None)

    def build(self, tensors: Tensors) -> nn.Module:
        """Return a new model that holds `tensors`."""
        model = clone_model(self._model)
        assign(tensors_of(model), tensors)
        return model

    def tensors_from(self, model: nn.Module) -> Tensors:
        """Return the tensors of a model that `build` made."""
        tensors = tensors_of(model)
        return {name: tensors[name].detach().cpu() for name in self.template.tensors}

    def _sent_through(
        self, load_fn: LoadFn, weights: Weights, base: Tensors, delta: bool
    ) -> Tensors:
        """Return the tensors that `load_fn` changes, when it loads this payload."""
        zeros = {name: t.new_zeros(()).expand_as(t) for name, t in base.items()}
        onto, other = (zeros, base) if delta else (base, zeros)
        sent = self._load_with(load_fn, weights, onto)
        # If `load_fn` changed nothing, load the payload over different weights, to tell an
        # unchanged model from a loader that does nothing.
        if not sent and not self._load_with(load_fn, weights, other):
            raise UnscorableError(
                Status.INCOMPATIBLE,
                "load_fn loaded nothing; it must change the model that it is given, "
                "and load_state_dict(strict=False) hides keys that do not match",
            )
        return sent

    def _load_with(self, load_fn: LoadFn, weights: Weights, base: Tensors) -> dict[str, Tensor]:
        model = self.build(base)  # a scratch model: whatever load_fn does, no other client sees it
        try:
            with torch.no_grad(), PrivateGenerator(seed=0):
                load_fn(model, copy.deepcopy(_unpacked(weights)))
        except (MemoryError, torch.cuda.OutOfMemoryError):
            raise
        except Exception as error:
            reason = f"load_fn raised {describe(error)}"
            raise UnscorableError(Status.INCOMPATIBLE, reason) from error
        loaded = self._layouts.name(_as_tensors(tensors_of(model))).items()
        return {n: t for n, t in loaded if not torch.equal(t, base[self._first_name[n]])}


def is_numbered(keys: Iterable[Any]) -> bool:
    """Return whether the keys are "0", "1" and so on, which Flower gives a list."""
    return all(key == str(index) for index, key in enumerate(keys))


def _check_is_not_quantized(name: str, value: Tensor, expected: Tensor) -> None:
    if expected.is_floating_point() and not value.is_floating_point():
        raise UnscorableError(
            Status.INCOMPATIBLE,
            f'"{name}" holds {str(value.dtype).removeprefix("torch.")} where floats belong, as '
            "quantized or masked weights do; pass a load_fn(model, weights) that decodes them",
        )


def _unpacked(weights: Weights) -> Weights:
    """Return a plain dict or list. This is where a lazy payload is decoded."""
    if not isinstance(weights, Mapping):
        return list(weights)
    return list(weights.values()) if is_numbered(weights) else OrderedDict(weights)


def _as_tensors(weights: Weights) -> dict[str, Tensor] | list[Tensor]:
    try:
        weights = _unpacked(weights)
        if isinstance(weights, Mapping):
            items = ((str(key), value) for key, value in weights.items())
            return {
                key: _as_tensor(value) for key, value in items if not key.endswith("_extra_state")
            }
        return [_as_tensor(value) for value in weights]
    except (TypeError, ValueError) as error:
        raise UnscorableError(
            Status.INCOMPATIBLE,
            f"the payload is not a state dict or a list of numeric arrays ({describe(error)})",
        ) from error


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().cpu()
    array = value.numpy() if hasattr(value, "numpy") else value  # as Flower's Array has
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))
