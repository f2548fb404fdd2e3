"""Private copies of the user's model."""

import copy
import hashlib

import torch
from torch import Tensor, nn

from flwr_nmi.text import describe
from flwr_nmi.weights.tensors import plain_name, tensors_of


def private_copy(model: nn.Module) -> nn.Module:
    """`clone_model`, with an error that says what to do about a model that cannot be copied."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module instance, like Net(); got {model!r:.60}")
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise ValueError("model has lazy layers with no shape yet; run one batch through it first")
    try:
        return clone_model(model)
    except Exception as error:
        raise ValueError(
            f"{type(model).__name__} cannot be copied ({describe(error)}); "
            "pass a new instance that holds no open files, locks or connections"
        ) from error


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


def architecture_of(model: nn.Module) -> str:
    """A fingerprint of the layers and their shapes. The weights play no part in it."""
    layers = [type(module).__name__ for module in model.modules()]
    shapes = [(plain_name(name), tuple(t.shape)) for name, t in tensors_of(model).items()]
    return hashlib.sha256(ascii((layers, shapes)).encode()).hexdigest()[:16]
