"""Read a Keras 3 model. Only an app that has one imports this module.

The weights are always our own copies, and Keras runs the app's layers with them in a stateless
scope. So the app's model never changes, and a subclassed one needs no `get_config`. A clone of
the layers would draw from Python's `random`, from which Flower samples its clients.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np

from flwr_nmi.backend.frameworks.function_model import Arrays, ModelFacts
from flwr_nmi.backend.frameworks.known_model import KnownModel
from flwr_nmi.backend.public_data.batches import Batch
from flwr_nmi.backend.running.hooks import wrapping_method

# The rest of the package knows these arrays by PyTorch's names.
_TORCH_NAMES = {"moving_mean": "running_mean", "moving_variance": "running_var"}


def from_keras(model: Any, batch: Batch) -> KnownModel:
    """Read a Keras model, by running it on the few public samples in `batch`.

    Raise `ValueError` if the model is not built yet.
    """
    name = type(model).__name__
    if not (model.built and model.weights):
        raise ValueError(
            f"{name} has no weights yet; give it an Input, or call it on one batch first"
        )
    names = _name_variables(model)
    weights = dict(zip(names.values(), model.get_weights(), strict=True))
    facts = ModelFacts(name)
    bare = KnownModel(_KerasPass(model, head=None), weights, facts, has_features=False)
    layers = [layer for layer in _layers_of(model) if _own_variables(layer)]
    called: list[Any] = []
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(_listening(layer, partial(_note, called, layer)))
        bare.check(batch)

    with_matrices = [layer for layer in called if any(v.ndim > 1 for v in _own_variables(layer))]
    head = with_matrices[-1] if with_matrices else None
    has_features = len(with_matrices) > 1
    order = (names[id(variable)] for layer in called for variable in _own_variables(layer))
    untrained = {names[id(variable)] for variable in model.non_trainable_weights}
    statistics = {n for n in untrained if n.endswith(tuple(_TORCH_NAMES.values()))}
    is_channels_first = getattr(head, "data_format", None) == "channels_first"
    facts = ModelFacts(
        name,
        class_axis=1 if is_channels_first else -1,
        order=tuple(dict.fromkeys(order)),
        statistics=frozenset(statistics),
        frozen=frozenset(untrained - statistics),
    )
    apply = _KerasPass(model, head if has_features else None)
    return KnownModel(apply, weights, facts, has_features)


@dataclass(frozen=True)
class _KerasPass:
    """Runs a Keras model. The features are the `head`'s input, as a mean over any pixels."""

    model: Any
    head: Any

    def __call__(self, arrays: Arrays, x: Any) -> tuple[np.ndarray, np.ndarray | None]:
        given: list[Any] = []
        state = list(zip(self.model.weights, arrays.values(), strict=True))
        with ExitStack() as stack:
            if self.head is not None:
                stack.enter_context(_listening(self.head, given.append))
            stack.enter_context(keras.StatelessScope(state))
            output = self.model(x, training=False)
        if keras.tree.is_nested(output):
            output, *others = keras.tree.flatten(output)
            if others:
                raise ValueError(
                    "it has several outputs; pass a keras.Model of the one that matters, or a "
                    "FunctionModel"
                )
        return _as_array(output), self._pooled(_as_array(given[-1])) if given else None

    def _pooled(self, features: np.ndarray) -> np.ndarray:
        if getattr(self.head, "data_format", None) == "channels_first":
            features = np.moveaxis(features, 1, -1)
        return np.asarray(features.reshape(len(features), -1, features.shape[-1]).mean(axis=1))


def _name_variables(model: Any) -> dict[int, str]:
    """Return a name for each variable, by its id and in the order of `get_weights`.

    Keras's own names count up with every model that a process builds, so a layer goes by its place.
    """
    names = {}
    for number, layer in enumerate(_layers_of(model)):
        for place, variable in enumerate(_own_variables(layer)):
            own = _TORCH_NAMES.get(variable.name, str(place))
            names[id(variable)] = f"{type(layer).__name__}_{number}.{own}"
    return {id(variable): names[id(variable)] for variable in model.weights}


def _layers_of(model: Any) -> Sequence[Any]:
    layers: Sequence[Any] = model._flatten_layers()  # `layers` leaves out those within a layer
    return layers


def _own_variables(layer: Any) -> list[Any]:
    inner = {id(variable) for each in _layers_of(layer)[1:] for variable in each.weights}
    return [variable for variable in layer.weights if id(variable) not in inner]


def _note(called: list[Any], layer: Any, _: Any) -> None:
    called.append(layer)


def _listening(layer: Any, listener: Callable[[Any], object]) -> AbstractContextManager[None]:
    """Tell `listener` of the first argument of each call of a layer. Keras has no hooks."""

    def around(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        listener(next(iter((*args, *kwargs.values()))))
        return call(*args, **kwargs)

    return wrapping_method(layer, "call", around)


def _as_array(tensor: Any) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(keras.ops.cast(tensor, "float32")))
