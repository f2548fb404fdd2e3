"""A model of any framework, as a torch module whose forward pass calls the user's function."""

from collections.abc import Callable, Mapping, Sequence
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
_TRIAL_ROWS = 7


class FunctionModel(nn.Module):
    """Stands in for a PyTorch model, for scikit-learn, Keras, JAX or plain NumPy.

    Parameters
    ----------
    predict : function (weights, x)
        Returns logits, probabilities or values, with one row a sample. Both functions get copies,
        as NumPy arrays, and are never called by two threads at once.
    weights : list or dict of arrays
        The starting weights, as the clients send them. The functions get the same kind.
    embed : function (weights, x), optional
        Returns a hidden layer. Without it, the predictions are clustered.

    Examples
    --------
    >>> model = FunctionModel(lambda weights, x: x @ weights[0], [np.zeros((4, 2))])
    """

    def __init__(
        self,
        predict: Function,
        weights: Sequence[Any] | Mapping[str, Any],
        embed: Function | None = None,
    ) -> None:
        super().__init__()
        check_callable("predict", predict)
        check_optional_functions(embed=embed)
        self._functions = _Functions(predict=predict, **({"embed": embed} if embed else {}))
        self._is_dict = isinstance(weights, Mapping)
        for name, tensor in _as_tensors(weights).items():
            self._parameters[name] = nn.Parameter(tensor, tensor.is_floating_point())

    def forward(self, batch: Batch) -> Tensor:
        return self._call("predict", batch)

    def embedding(self, batch: Batch) -> Tensor:
        return self._call("embed", batch)

    @property
    def embed_fn(self) -> Callable[[Any, Batch], Tensor] | None:
        return FunctionModel.embedding if "embed" in self._functions else None

    def __str__(self) -> str:
        return " and ".join(f"{name}(weights, x)" for name in self._functions)

    def check(self, data: Batch) -> None:
        """Raises `ValueError` unless each function runs, and uses the weights that it is given."""
        batch = batches.take(data, slice(_TRIAL_ROWS))
        rows, rng = batches.count_rows(batch), np.random.default_rng(0)
        for name in self._functions:
            try:
                with PrivateGenerator(seed=0):
                    first, second = (self._call(name, batch, noise) for noise in (None, rng))
            except Exception as error:
                raise ValueError(
                    f"{name}(weights, x) failed on {rows} public samples ({describe(error)}); it "
                    "must take the weights and x as NumPy arrays, and return an array of numbers"
                ) from error
            if first.shape[:1] != (rows,):
                raise ValueError(
                    f"{name}(weights, x) gave shape {tuple(first.shape)} for {rows} samples; "
                    "it must return one row a sample"
                )
            if not first.is_floating_point():
                raise ValueError(
                    f"{name}(weights, x) gave whole numbers, as of classes; return logits, "
                    "probabilities or values, as predict_proba does"
                )
            if torch.equal(first, second):
                raise ValueError(
                    f"{name}(weights, x) ignores the weights, so every client would score 1; "
                    "compute with those that it is given, or load them into the model first"
                )

    def _call(self, name: str, batch: Batch, noise: np.random.Generator | None = None) -> Tensor:
        arrays = {key: _as_array(tensor) for key, tensor in self.named_parameters()}
        for array in arrays.values() if noise else ():
            array += noise.random(array.shape).astype(array.dtype)  # type: ignore[union-attr]
        weights = arrays if self._is_dict else list(arrays.values())
        return torch.from_numpy(np.array(self._functions[name](weights, _inputs(batch))))


class _Functions(dict[str, Function]):
    def __deepcopy__(self, _: object) -> Self:
        return self  # a bound method would drag its whole estimator into every working copy


def _as_tensors(weights: Any) -> dict[str, Tensor]:
    try:
        items = weights.items() if isinstance(weights, Mapping) else enumerate(weights)
        tensors = {str(name): torch.from_numpy(np.array(array)) for name, array in items}
    except (TypeError, ValueError):
        tensors = {}
    if not tensors or isinstance(weights, np.ndarray):
        raise TypeError(
            "weights must be a flat list or dict of numeric arrays, as the clients send them; "
            f"got {weights!r:.60}"
        )
    return tensors


def _inputs(batch: Batch) -> Any:
    """The batch without its labels."""
    if isinstance(batch, dict):
        return {key: _as_array(part) for key, part in batch.items() if key not in LABEL_KEYS}
    return _inputs(batch[0]) if isinstance(batch, tuple) else _as_array(batch)


def _as_array(values: Any) -> np.ndarray:
    return np.array(values.detach().cpu().numpy() if isinstance(values, Tensor) else values)
