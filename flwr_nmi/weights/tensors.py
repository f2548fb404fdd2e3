"""A model's tensors by name, and arithmetic on them."""

import copy
import math
import re
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from flwr_nmi.metrics.arrays import Floats

Tensors = dict[str, Tensor]  # on the CPU; a tied tensor appears once, under its first name

_WRAPPER_PREFIXES = re.compile(r"^(?:(?:_?module|_orig_mod)\.)+|(?<=\.)_orig_mod\.")


def plain_name(name: str) -> str:
    """Drop the prefixes that DataParallel, torch.compile and Opacus add."""
    return _WRAPPER_PREFIXES.sub("", name)


def clone_model(model: nn.Module) -> nn.Module:
    """A private copy, without a DataParallel or torch.compile shell."""
    parallel = (nn.DataParallel, nn.parallel.DistributedDataParallel)
    while isinstance(model, parallel) or "_orig_mod" in model._modules:
        model = model.get_submodule("module" if isinstance(model, parallel) else "_orig_mod")
    # deepcopy refuses computed attributes, such as the weight that weight_norm leaves behind.
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    with torch.no_grad():  # or a TorchScript copy would send gradients to the original
        return copy.deepcopy(model, computed)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's own parameters and buffers, in state-dict order."""
    state = model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def assign(targets: dict[str, Tensor], state: Tensors) -> None:
    """Copy `state` into a model's tensors."""
    if state:
        with torch.no_grad():  # in one call, as each call has to win the GIL back
            torch._foreach_copy_([targets[name] for name in state], list(state.values()))


def distance(a: Tensors, b: Tensors, names: Iterable[str]) -> float:
    """The Euclidean distance over the named tensors."""
    changed = (name for name in names if a[name] is not b[name])
    return math.hypot(*(_norm(_array(a[name]) - _array(b[name])) for name in changed))


def norm(state: Tensors, names: Iterable[str]) -> float:
    return math.hypot(*(_norm(_array(state[name])) for name in names))


def same(a: Tensors, b: Tensors, tolerance: float = 0.0) -> bool:
    return all(a[name] is b[name] or close(a[name], b[name], tolerance) for name in a)


def close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    """Whether no entry differs by more than `tolerance` times the largest of `b`."""
    if not tolerance or not a.is_floating_point() or not a.numel():
        return torch.equal(a, b)
    return bool((a - b).abs().max() <= tolerance * b.abs().max())


def non_finite(state: Tensors) -> list[str]:
    """The names of the tensors that hold NaN or infinity."""
    return [name for name, tensor in state.items() if not math.isfinite(_norm(_array(tensor)))]


def _array(tensor: Tensor) -> Floats:
    is_wide = tensor.dtype in (torch.float32, torch.float64) or tensor.is_complex()
    return (tensor if is_wide else tensor.float()).numpy()


def _norm(array: Floats) -> float:
    square = abs(np.vdot(array, array))
    if math.isinf(square):  # it may only have overflowed
        square = np.square(np.abs(array), dtype=np.float64).sum()
    return math.sqrt(square)
