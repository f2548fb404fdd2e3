"""A model's weights by name, and arithmetic on them."""

import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from flwr_nmi.metrics.arrays import Floats

Tensors = dict[str, Tensor]  # on the CPU; a tied tensor appears once, under its first name

_CHECKSUM_VALUES = 64
_WRAPPER_PREFIXES = re.compile(r"^(?:(?:_?module|_orig_mod)\.)+|(?<=\.)_orig_mod\.")


@dataclass(frozen=True)
class Update:
    """How far the parameters moved: in all, and each trained layer's weight matrix, as run."""

    norm: float
    by_layer: Sequence[float]

    @property
    def first_layer_share(self) -> float | None:
        layers = self.by_layer
        both = layers[0] + layers[-1] if len(layers) > 1 else 0
        return layers[0] / both if both else None


@dataclass(frozen=True)
class ModelWeights:
    """Every tensor of a model. Those in `sent` came with its payload, the rest from an earlier one.

    `parameters` names the tensors that training changes by gradient, as against buffers.
    """

    tensors: Tensors
    sent: frozenset[str]
    parameters: tuple[str, ...]

    def update_from(self, start: "ModelWeights", layers: Sequence[Sequence[str]]) -> Update:
        """Return how far these weights lie from `start`.

        `layers` names the weight matrices in a pass's order, together where that is unknown.
        """
        moved = {name: self.distance(start, [name]) for name in self.parameters}
        # A layer counts as trained if only its bias moved, as happens under blank inputs.
        trained = {name.rpartition(".")[0] for name, size in moved.items() if size}
        by_layer = [
            math.hypot(*(moved[name] for name in matrices))
            for matrices in layers
            if any(name.rpartition(".")[0] in trained for name in matrices)
        ]
        return Update(math.hypot(*moved.values()), by_layer)

    def distance(self, other: "ModelWeights", names: Iterable[str]) -> float:
        """Return the Euclidean distance over the named tensors."""
        pairs = ((self.tensors[name], other.tensors[name]) for name in names)
        return math.hypot(*(_norm(_array(a) - _array(b)) for a, b in pairs if a is not b))

    def norm(self, names: Iterable[str] | None = None) -> float:
        """Return the norm of the named tensors, or else of the parameters."""
        names = self.parameters if names is None else names
        return math.hypot(*(_norm(_array(self.tensors[name])) for name in names))

    def equals(self, other: "ModelWeights", tolerance: float = 0.0) -> bool:
        return same(self.tensors, other.tensors, tolerance)

    @property
    def averaging_error(self) -> float:
        """The tolerance for `equals` after averaging, which rounds even untrained weights."""
        dtypes = {tensor.dtype for tensor in self.tensors.values() if tensor.is_floating_point()}
        return max([1e-5, *(4 * torch.finfo(dtype).eps for dtype in dtypes)])

    def checksum(self, name: str) -> str:
        """Return a digest of a few values spread over a tensor, to tell it from another."""
        flat = self.tensors[name].flatten()
        values = flat[:: len(flat) // _CHECKSUM_VALUES + 1].tolist()
        return hashlib.sha256(repr(values).encode()).hexdigest()[:16]

    def overlaid(self, sent: Tensors) -> "ModelWeights":
        return ModelWeights(self.tensors | sent, frozenset(sent), self.parameters)

    def copy(self, base: "ModelWeights") -> "ModelWeights":
        """Return a copy that is safe to keep.

        A payload may share memory with a model that trains on. Tensors that these weights share
        with `base`, which they were loaded onto, need no copying.
        """
        own = {name: t.clone() for name, t in self.tensors.items() if t is not base.tensors[name]}
        return replace(self, tensors=self.tensors | own)


class WeightedMean:
    """FedAvg's mean of models that were trained from `base`, in the memory of one model."""

    def __init__(self, base: ModelWeights) -> None:
        self._base = base
        self.size = 0.0
        self._total: Tensors = {}

    def add(self, weights: ModelWeights, size: float) -> Tensors:
        """Add a model, and return its change, with which it can be left out again."""
        base = self._base.tensors
        change = {}
        for name in weights.sent:
            if weights.tensors[name] is base[name] or not base[name].is_floating_point():
                continue
            step = weights.tensors[name].float() - base[name].float()
            change[name] = step.nan_to_num()  # masks hold inf
            self._total[name] = self._total.get(name, 0) + size * change[name]
        self.size += size
        return change

    def without(self, change: Tensors, size: float) -> ModelWeights:
        """Return the mean without the model that had this change and size."""
        base = self._base.tensors
        rest = self.size - size
        steps = {n: (total - size * change.get(n, 0)) / rest for n, total in self._total.items()}
        return self._base.overlaid({n: (base[n] + s).to(base[n].dtype) for n, s in steps.items()})


def plain_name(name: str) -> str:
    """Drop the prefixes that DataParallel, torch.compile and Opacus add."""
    return _WRAPPER_PREFIXES.sub("", name)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's own parameters and buffers, in state-dict order."""
    tensors = model.state_dict(keep_vars=True)
    return {name: value for name, value in tensors.items() if isinstance(value, Tensor)}


def first_names(model: nn.Module) -> dict[int, str]:
    """Return the name that each tensor goes by, under its `id`. A tied one has several."""
    names: dict[int, str] = {}
    for name, tensor in tensors_of(model).items():
        names.setdefault(id(tensor), name)
    return names


def assign(targets: dict[str, Tensor], tensors: Tensors) -> None:
    """Copy `tensors` into a model's tensors."""
    if tensors:
        with torch.no_grad():  # in one call, as each call has to win the GIL back
            torch._foreach_copy_([targets[name] for name in tensors], list(tensors.values()))


def same(a: Tensors, b: Tensors, tolerance: float = 0.0) -> bool:
    """Return whether all tensors are equal, within `tolerance` times their largest entry."""

    def is_close(x: Tensor, y: Tensor) -> bool:
        if not tolerance or not x.is_floating_point() or not x.numel():
            return torch.equal(x, y)
        return bool((x - y).abs().max() <= tolerance * y.abs().max())

    return all(a[name] is b[name] or is_close(a[name], b[name]) for name in a)


def non_finite(tensors: Tensors) -> list[str]:
    """Return the names of the tensors that hold NaN or infinity."""
    return [name for name, tensor in tensors.items() if not math.isfinite(_norm(_array(tensor)))]


def _array(tensor: Tensor) -> Floats:
    is_wide = tensor.dtype in (torch.float32, torch.float64) or tensor.is_complex()
    return (tensor if is_wide else tensor.float()).numpy()


def _norm(array: Floats) -> float:
    square = abs(np.vdot(array, array))
    if math.isinf(square):  # it may only have overflowed
        square = np.square(np.abs(array), dtype=np.float64).sum()
    return math.sqrt(square)
