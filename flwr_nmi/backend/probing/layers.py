"""Decide where to watch a model."""

import difflib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flwr_nmi.backend.payloads.adapters import count_virtual_tokens
from flwr_nmi.backend.payloads.weights import plain_name
from flwr_nmi.backend.probing.tracing import ForwardTrace, Shape, Step
from flwr_nmi.backend.public_data.batches import Batch, Path, at, duplicate
from flwr_nmi.backend.running.hooks import listening
from flwr_nmi.backend.running.plan import OUTPUT, Pooling, Tap, main_tensor
from flwr_nmi.runtime.text import words_in

CONVOLUTIONS = nn.modules.conv._ConvNd


def heads(trace: ForwardTrace, output: Tensor | None) -> Iterator[Step]:
    """Yield the layers with a weight matrix whose values reach `output`, the last first."""
    carried = 0 if output is None else trace.flow.origin(output).carries
    for step in reversed(trace.steps):
        reaches = step.parameters & carried if carried else step.parameters
        if reaches and _is_projection(step.module) and "lora" not in words_in(step.name):
            yield step


def default_taps(trace: ForwardTrace, path: Path) -> Iterator[Tap]:
    """Yield the input of the layer that makes the predictions, then those of earlier layers.

    The output comes last, and first if nothing is learned before that layer.
    """
    for step in heads(trace, main_tensor(at(trace.result, path))):
        if step.source.uses:
            yield _module_tap(trace, f"input of {step.name}", step.name, takes_input=True)
    yield result_tap(trace, OUTPUT, path)


def named_tap(trace: ForwardTrace, layer: str, path: Path) -> Tap:
    """Return the tap for a layer that the user has named, or raise `ValueError`.

    `path` leads to the predictions, which the name "output" stands for.
    """
    if layer == OUTPUT:
        return result_tap(trace, OUTPUT, path)
    modules = {plain_name(name): name for name, _ in trace.model.named_modules() if name}
    module = modules.get(plain_name(layer))
    model = type(trace.model).__name__
    if module is None:
        closest = sorted(difflib.get_close_matches(layer, modules, n=3, cutoff=0) or [OUTPUT])
        raise ValueError(
            f'layer "{layer}" is not a module of {model}; closest: {", ".join(closest)}'
        )
    if not any(step.name == module for step in trace.steps):
        raise ValueError(
            f'layer "{layer}" does not run when {model} is called in eval mode; '
            'name a module that does, or "output"'
        )
    return _module_tap(trace, layer, module, takes_input=False)


def result_tap(trace: ForwardTrace, name: str, path: Path) -> Tap:
    """Return a tap on the part of the model's result at `path`."""

    def capture(batch: Batch) -> Any:
        return main_tensor(at(trace.run(batch), path))

    tensor = main_tensor(at(trace.result, path))
    shape = () if tensor is None else tuple(tensor.shape)
    pooling = Pooling(_axis(trace, name, shape, capture), _channels_first(trace.steps, shape))
    return Tap(name, None, False, path, pooling, pooling.width(shape))


def placed_against_decoder(trace: ForwardTrace, tap: Tap, decoded: Path | None) -> Tap:
    """Note whether a tap lies before the decoder.

    It does if it stays the same when every `decoded` token changes.
    """
    if decoded is None or tap.module is None:
        return tap
    other = duplicate(trace.batch)
    tokens = at(other, decoded)
    tokens += (tokens == 0).long() - (tokens > 0).long()  # a negative one is no token
    capture = partial(_capture, trace, trace.model.get_submodule(tap.module), tap.takes_input)
    return replace(tap, is_before_decoder=torch.equal(capture(trace.batch), capture(other)))


def _module_tap(trace: ForwardTrace, name: str, module: str, takes_input: bool) -> Tap:
    step = trace.last_step(module)
    shape = (step.input if takes_input else step.output) or ()
    axis = _axis(trace, name, shape, partial(_capture, trace, step.module, takes_input))
    if takes_input:
        channels_first = isinstance(step.module, CONVOLUTIONS)
    else:
        channels_first = _channels_first(trace.steps[: trace.steps.index(step) + 1], shape)
    pooling = Pooling(axis, channels_first, count_virtual_tokens(trace.model))
    return Tap(name, module, takes_input, (), pooling, pooling.width(shape))


def _capture(trace: ForwardTrace, module: nn.Module, takes_input: bool, batch: Batch) -> Any:
    captured = []

    def keep(given: Any, output: Any) -> None:
        captured.append(torch.clone(main_tensor(given if takes_input else output)))  # type: ignore[arg-type]

    with listening(module, keep):
        trace.run(batch)
    return captured[-1]


def _axis(trace: ForwardTrace, name: str, shape: Shape, capture: Any) -> int:
    axis = trace.batch_axis(shape, capture)
    if axis is None:
        raise ValueError(
            f'"{name}" does not give one row a sample; choose another layer, '
            "or pass embed_fn(model, batch) returning shape (n_samples, n_features)"
        )
    return axis


def _is_projection(module: nn.Module) -> bool:
    """Return whether it is a Linear, a convolution, or a layer of the user's with a matrix."""
    if isinstance(module, nn.Linear | CONVOLUTIONS):
        return True
    is_own = not type(module).__module__.startswith("torch.") and not any(module.children())
    is_lookup = isinstance(module, nn.Embedding)
    return is_own and not is_lookup and any(p.ndim == 2 for p in module.parameters())


def _channels_first(steps: list[Step], shape: Shape) -> bool:
    """Tell a feature map from a token sequence, by the layer that last set the width."""
    for step in reversed(steps):
        if len(shape) > 2 and isinstance(step.module, CONVOLUTIONS):
            return len(shape) > 3 or shape[1] == step.module.out_channels
        if isinstance(step.module, nn.Linear | nn.LayerNorm | nn.Embedding | nn.RNNBase):
            return len(shape) > 3 and (step.output or ())[1:] != shape[1:]
    return len(shape) > 3
