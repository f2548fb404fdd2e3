"""A model's tensors by name, and arithmetic on them."""

import copy
import math
import re
from collections.abc import Iterable

import torch
from torch import Tensor, nn

State = dict[str, Tensor]  # on the CPU; a tied tensor appears once, under its first name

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
    return copy.deepcopy(model, computed)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's own parameters and buffers, in state-dict order."""
    state = model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def assign(targets: dict[str, Tensor], state: State) -> None:
    """Copy `state` into a model's tensors."""
    with torch.no_grad():
        for name, value in state.items():
            targets[name].copy_(value)


def distance(a: State, b: State, names: Iterable[str]) -> float:
    """The Euclidean distance over the named tensors."""
    return math.hypot(*(_norm(a[name].float() - b[name].float()) for name in names))


def norm(state: State, names: Iterable[str]) -> float:
    return math.hypot(*(_norm(state[name].float()) for name in names))


def same(a: State, b: State, tolerance: float = 0.0) -> bool:
    return all(a[name] is b[name] or close(a[name], b[name], tolerance) for name in a)


def close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    """Whether no entry differs by more than `tolerance` times the largest of `b`."""
    if not tolerance or not a.is_floating_point() or not a.numel():
        return torch.equal(a, b)
    return bool((a - b).abs().max() <= tolerance * b.abs().max())


def is_finite(tensor: Tensor) -> bool:
    return math.isfinite(tensor.sum()) or bool(tensor.isfinite().all())  # the sum is much faster


def _norm(tensor: Tensor) -> float:
    value = float(torch.linalg.vector_norm(tensor))
    return value if math.isfinite(value) else float(torch.linalg.vector_norm(tensor.double()))
