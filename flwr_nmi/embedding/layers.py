"""Trace a model's forward pass, and decide where to watch it."""

import difflib
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from flwr_nmi.embedding.batches import Batch
from flwr_nmi.embedding.calling import Call
from flwr_nmi.embedding.pooling import Pooling, main_tensor
from flwr_nmi.weights.tensors import plain_name

OUTPUT = "output"

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Tap:
    """A watched place: a module's input or output, or with no module the model's output."""

    name: str
    module: str | None
    takes_input: bool
    pooling: Pooling
    width: int


@dataclass(frozen=True)
class Step:
    """One finished call of a module. The model itself has the name "" and comes last."""

    name: str
    module: nn.Module
    input: Shape | None
    output: Shape | None


def trace(model: nn.Module, call: Call, batch: Batch) -> list[Step]:
    """Run one batch and list the modules that ran."""
    steps: list[Step] = []

    def record(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        steps.append(Step(name, module, _shape((args, kwargs)), _shape(output)))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                hook = partial(record, name)
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        record("", model, (), {}, call(model, batch))
    return steps


class ForwardTrace:
    """Traces of two and of three samples: the axis that differs is the batch axis."""

    def __init__(self, two: list[Step], three: list[Step]) -> None:
        self._two = {step.name: step for step in two}
        self._steps = three
        self._runs = Counter(step.name for step in three)
        self._model = three[-1].module

    @property
    def peak_values(self) -> int:
        """The size of the largest activation, for one sample."""
        made = (step.output for step in self._steps if not isinstance(step.module, nn.Flatten))
        return max(torch.Size(shape or ()).numel() for shape in made) // 3

    def default_tap(self) -> Tap:
        """The input of the last Linear, or the output if nothing is learned before one."""
        learned = [step for step in self._steps if _has_weights(step) and "lora_" not in step.name]
        for step in reversed(learned[1:]):
            if isinstance(step.module, nn.Linear):
                return self._tap(f"input of {step.name}", step.name, takes_input=True)
        return self.output_tap()

    def output_tap(self, name: str = OUTPUT) -> Tap:
        return self._tap(name, "")

    def named_tap(self, layer: str) -> Tap:
        modules = {plain_name(name): name for name, _ in self._model.named_modules() if name}
        module = modules.get(plain_name(layer))
        model = type(self._model).__name__
        if layer == OUTPUT:
            return self.output_tap()
        if module is None:
            closest = sorted(difflib.get_close_matches(layer, modules, n=3, cutoff=0) or [OUTPUT])
            raise ValueError(
                f'layer "{layer}" is not a module of {model}; closest: {", ".join(closest)}'
            )
        if module not in self._runs:
            raise ValueError(
                f'layer "{layer}" does not run when {model} is called in eval mode; '
                'name a module that does, or "output"'
            )
        return self._tap(layer, module)

    def can_stop_early(self, taps: Sequence[Tap]) -> bool:
        """Whether nothing after the named layers is needed, and each of them runs just once."""
        return all(t.module and not t.takes_input and self._runs[t.module] == 1 for t in taps)

    def _tap(self, name: str, module: str, takes_input: bool = False) -> Tap:
        last = max(i for i, step in enumerate(self._steps) if step.name == module)
        steps = self._two[module], self._steps[last]
        two, three = (step.input if takes_input else step.output for step in steps)
        sizes = enumerate(zip(two or (), three or (), strict=False))
        axis = next((axis for axis, (a, b) in sizes if a and 3 * a == 2 * b), None)
        if three is None or axis is None:
            raise ValueError(
                f'"{name}" does not give one row a sample; choose another layer, '
                "or pass embed_fn(model, batch) returning shape (n_samples, n_features)"
            )
        channels_first = not takes_input and _channels_first(self._steps[: last + 1], three)
        width = three[1 if channels_first else -1] if len(three) > 1 else 1
        return Tap(name, module or None, takes_input, Pooling(axis, channels_first), width)


def _shape(value: Any) -> Shape | None:
    tensor = main_tensor(value)
    return None if tensor is None else tuple(tensor.shape)


def _has_weights(step: Step) -> bool:
    own = next(step.module.parameters(recurse=False), None)
    return own is not None or hasattr(step.module, "parametrizations")


def _channels_first(steps: list[Step], shape: Shape) -> bool:
    """Tell a feature map from a token sequence, by the layer that last set the width."""
    for step in reversed(steps):
        if len(shape) > 2 and isinstance(step.module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            return len(shape) > 3 or shape[1] == step.module.out_channels
        if isinstance(step.module, nn.Linear | nn.LayerNorm | nn.Embedding | nn.RNNBase):
            return len(shape) > 3 and (step.output or ())[1:] != shape[1:]
    return len(shape) > 3
