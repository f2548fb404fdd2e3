"""Private copies of the user's model."""

import copy
import hashlib
import inspect
from collections.abc import Mapping
from types import MethodType

import torch
from torch import Tensor, nn

from flwr_nmi.backend.payloads.weights import plain_name, tensors_of
from flwr_nmi.runtime.text import describe


def private_copy(model: nn.Module) -> nn.Module:
    """Return a copy on the CPU, or raise an error that says what to do about the model."""
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise ValueError("model has lazy layers with no shape yet; run one batch through it first")
    try:
        return clone_model(model, _on_the_cpu(model)).cpu()
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise MemoryError(
            f"there is too little memory for a copy of {type(model).__name__} "
            f"({describe(error)}); free some, or pass an instance that lies on the CPU"
        ) from error
    except Exception as error:
        raise ValueError(
            f"{type(model).__name__} cannot be copied ({describe(error)}); "
            "pass a new, plain instance that holds no open files, locks or connections"
        ) from error


def _on_the_cpu(model: nn.Module) -> dict[int, Tensor]:
    """Return a copy on the CPU of each tensor that lies elsewhere, by the original's id.

    Without them, the model would first be copied on its GPU, which may have no room for that.
    """
    copies: dict[int, Tensor] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.device.type != "cpu" and type(tensor) is nn.Parameter:
            copies[id(tensor)] = nn.Parameter(tensor.detach().cpu(), tensor.requires_grad)
        elif tensor.device.type != "cpu" and type(tensor) is Tensor:
            copies[id(tensor)] = tensor.detach().cpu()
    return copies


def clone_model(model: nn.Module, copies: Mapping[int, Tensor] | None = None) -> nn.Module:
    """Return a private copy, without a DataParallel or torch.compile shell.

    `copies` take the place of the tensors with those ids.
    """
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
        clone = copy.deepcopy(model, {**computed, **(copies or {})})
    _rebind_forwards(clone, model)
    return clone


def _rebind_forwards(clone: nn.Module, model: nn.Module) -> None:
    """Point each replaced `forward` at the clone.

    deepcopy shares functions, so one would still run the caller's model.
    """
    copies = {id(old): new for old, new in zip(model.modules(), clone.modules(), strict=False)}
    for module in clone.modules():
        if (forward := vars(module).get("forward")) is None:
            continue
        inner = inspect.unwrap(forward)  # as torch.compile and autocast wrap it
        if inspect.ismethod(inner) and id(inner.__self__) in copies:
            vars(module)["forward"] = MethodType(inner.__func__, copies[id(inner.__self__)])
        elif inspect.isfunction(inner):
            used = inspect.getclosurevars(inner)
            values = (*used.nonlocals.values(), *used.globals.values())
            if any(id(getattr(value, "__self__", value)) in copies for value in values):
                raise ValueError("its forward was replaced by a function that holds the original")


def architecture_of(model: nn.Module) -> str:
    """Return a fingerprint of the layers and their shapes. The weights play no part in it."""
    layers = [type(module).__name__ for module in model.modules()]
    shapes = [(plain_name(name), tuple(t.shape)) for name, t in tensors_of(model).items()]
    return hashlib.sha256(ascii((layers, shapes)).encode()).hexdigest()[:16]
