"""A model of any framework, as a torch module whose forward pass calls the user's function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from flwr_nmi.backend.public_data import batches
from flwr_nmi.backend.public_data.batches import LABEL_KEYS, Batch
from flwr_nmi.runtime.random_state import PrivateGenerator
from flwr_nmi.runtime.text import describe
from flwr_nmi.settings import check_callable, check_optional_functions

Function = Callable[[Any, Any], Any]
Arrays = dict[str, np.ndarray]

TRIAL_ROWS = 7


@dataclass(frozen=True)
class ModelFacts:
    """What is known of a model beside its function. Of a bare function, that is next to nothing."""

    name: str = "FunctionModel"
    task: str | None = None
    classes: tuple[Any, ...] = ()  # the label that each output stands for
    class_axis: int | None = None
    order: tuple[str, ...] = ()  # the arrays, by their first use in a pass
    statistics: frozenset[str] = frozenset()  # arrays that no gradient trains
    frozen: frozenset[str] = frozenset()
    other_list_order: tuple[str, ...] = ()  # in which clients may send the arrays, too


class FunctionModel(nn.Module):
    """Stands in for a model of JAX, NumPy or any other framework.

    A Keras model or a scikit-learn estimator needs none: give it to `DriftMonitor` as it is. An
    app only builds this, and its methods are the monitor's to call.

    Parameters
    ----------
    predict : function (weights, x)
        Returns logits, probabilities or values, with one row a sample. Both functions get copies,
        as NumPy arrays, and are never called by two threads at once.
    weights : list or dict of arrays
        The starting weights, as the clients send them and in any order. The functions get the same
        kind of container.
    embed : function (weights, x), optional
        Returns a hidden layer. Without it, the predictions are clustered.
    class_axis : {1, -1}, optional
        Where the classes lie in predictions for each pixel or token. It is needed only where the
        shapes of the labels and the inputs fit either axis.

    Raises
    ------
    TypeError
        If `weights` is not a flat list or dict of numeric arrays, or `predict` or `embed` cannot be
        called.

    Examples
    --------
    >>> model = FunctionModel(lambda weights, x: x @ weights[0], [np.zeros((4, 2))])
    """

    def __init__(
        self,
        predict: Function,
        weights: Sequence[Any] | Mapping[str, Any],
        embed: Function | None = None,
        class_axis: int | None = None,
    ) -> None:
        super().__init__()
        check_callable("predict", predict)
        check_optional_functions(embed=embed)
        if class_axis not in (None, 1, -1):
            raise ValueError(f"class_axis must be 1 or -1; got {class_axis!r}")
        self.facts = ModelFacts(class_axis=class_axis)
        self._functions = _Functions(predict=predict)
        if embed:
            self._functions["embed"] = embed
        self._is_dict = isinstance(weights, Mapping)
        # An array of whole numbers may be a counter, or weights that start from [0, 0, 0]. So it
        # is held as floats, and handed over as it came for as long as its values are whole.
        self.whole_arrays: dict[str, np.dtype[Any]] = {}
        for name, array in _as_arrays(weights).items():
            if array.dtype.kind in "biu":
                self.whole_arrays[name] = array.dtype
            tensor = torch.from_numpy(array.astype(float) if name in self.whole_arrays else array)
            self._parameters[name] = nn.Parameter(tensor, name not in self.whole_arrays)

    def forward(self, batch: Batch) -> Any:
        """Return the predictions for a batch, with the weights that it now holds."""
        return self.run(self.arrays(), batch)

    def embedding(self, batch: Batch) -> Tensor:
        """Return the hidden layer for a batch, with the weights that it now holds."""
        return self.run(self.arrays(), batch, "embed")

    @property
    def embed_fn(self) -> Callable[[Any, Batch], Tensor] | None:
        """How the monitor gets the features, or `None` if the predictions stand in for them."""
        return FunctionModel.embedding if "embed" in self._functions else None

    @property
    def output_fn(self) -> Callable[[Any, Batch], Any] | None:
        """How the monitor gets the predictions."""
        return nn.Module.__call__

    def __str__(self) -> str:
        return " and ".join(f"{name}(weights, x)" for name in self._functions)

    def arrays(self, tensors: Mapping[str, Tensor] | None = None) -> Arrays:
        """Return a copy of its own weights, or of `tensors`."""
        arrays = {}
        for name, own in self.named_parameters():
            array = _as_array(own if tensors is None else tensors[name])
            if name in self.whole_arrays and (array == array.round()).all():
                array = array.astype(self.whole_arrays[name])
            arrays[name] = array
        return arrays

    def noisy_arrays(self) -> Arrays:
        """Return weights that hide nothing, as zeros would. Any variance stays positive."""
        rng = np.random.default_rng(0)
        arrays = self.arrays()
        for name, array in arrays.items():
            if name not in self.whole_arrays:
                lowest = -1 if array.ndim > 1 else 0
                array += rng.uniform(lowest, 1, array.shape).astype(array.dtype)
        return arrays

    def run(self, arrays: Arrays, batch: Batch, function: str = "predict") -> Tensor:
        """Call "predict" or "embed" on a batch, with these arrays as the weights."""
        weights = arrays if self._is_dict else list(arrays.values())
        return torch.from_numpy(np.array(self._functions[function](weights, inputs_of(batch))))

    def hand_back(self, tensors: Mapping[str, Tensor], data: Batch) -> None:
        """Run these weights last, as a function may load them into the app's own model."""
        for function in self._functions:
            self.run(self.arrays(tensors), batches.take(data, slice(TRIAL_ROWS)), function)

    def check(self, data: Batch) -> None:
        """Raise `ValueError` unless each function runs, and uses the weights that it is given."""
        batch = batches.take(data, slice(TRIAL_ROWS))
        rows = batches.count_rows(batch)
        for name in self._functions:
            try:
                with PrivateGenerator(seed=0):
                    noisy = self.run(self.noisy_arrays(), batch, name)
                    plain = self.run(self.arrays(), batch, name)
            except Exception as error:
                raise ValueError(
                    f"{name}(weights, x) failed on {rows} public samples ({describe(error)}); it "
                    "must take the weights and x as NumPy arrays, and return an array of numbers"
                ) from error
            if plain.shape[:1] != (rows,):
                raise ValueError(
                    f"{name}(weights, x) gave shape {tuple(plain.shape)} for {rows} samples; "
                    "it must return one row a sample"
                )
            if not noisy.is_floating_point():
                raise ValueError(
                    f"{name}(weights, x) gave whole numbers, as of classes; return logits, "
                    "probabilities or values, as predict_proba does"
                )
            if torch.equal(plain, noisy):
                raise ValueError(
                    f"{name}(weights, x) ignores the weights, so every client would score 1; "
                    "compute with those that it is given, or load them into the model first"
                )


class _Functions(dict[str, Function]):
    def __deepcopy__(self, _: object) -> Self:
        return self  # a bound method would drag its whole estimator into every working copy


def facts_of(model: nn.Module) -> ModelFacts:
    """Return what is known of a model. Of a torch module, that is only its name."""
    return model.facts if isinstance(model, FunctionModel) else ModelFacts(type(model).__name__)


def inputs_of(batch: Batch) -> Any:
    """Return the batch without its labels, as arrays."""
    if isinstance(batch, dict):
        return {key: _as_array(part) for key, part in batch.items() if key not in LABEL_KEYS}
    if not isinstance(batch, tuple):
        return _as_array(batch)
    return tuple(map(_as_array, batch[0])) if isinstance(batch[0], tuple) else inputs_of(batch[0])


def _as_arrays(weights: Any) -> Arrays:
    try:
        items = weights.items() if isinstance(weights, Mapping) else enumerate(weights)
        arrays = {str(name): np.array(array) for name, array in items}
    except (TypeError, ValueError):
        arrays = {}
    are_numbers = all(array.dtype.kind in "biufc" for array in arrays.values())
    if not (arrays and are_numbers) or isinstance(weights, np.ndarray):
        raise TypeError(
            "weights must be a flat list or dict of numeric arrays, as the clients send them; "
            f"got {weights!r:.60}"
        )
    return arrays


def _as_array(values: Any) -> np.ndarray:
    return np.array(values.detach().cpu().numpy() if isinstance(values, Tensor) else values)
