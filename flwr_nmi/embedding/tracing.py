"""Run one batch, and note which modules ran and on which parameters their inputs depend."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flwr_nmi.embedding import batches
from flwr_nmi.embedding.batches import Batch
from flwr_nmi.embedding.calling import Call
from flwr_nmi.embedding.flow import Dataflow, Origin
from flwr_nmi.embedding.pooling import main_tensor

Shape = tuple[int, ...]
Listener = Callable[[Any, Any], object]  # gets (args, kwargs) and the output


@contextmanager
def intercepting(module: nn.Module, around: Callable[..., Any]) -> Iterator[None]:
    """Have `around(forward, *args, **kwargs)` take the place of a module's `forward`."""
    original, own = module.forward, vars(module).get("forward")
    vars(module)["forward"] = partial(around, original)
    try:
        # With no hook, a transformer layer takes a fused path past its own modules.
        with module.register_forward_hook(lambda *_: None):
            yield
    finally:
        del vars(module)["forward"]
        if own:
            vars(module)["forward"] = own


def listening(module: nn.Module, listener: Listener) -> AbstractContextManager[None]:
    """Tell `listener` of every call of a module. A hook would miss one through `.forward()`."""

    def around(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        listener((args, kwargs), output)
        return output

    return intercepting(module, around)


@dataclass(frozen=True)
class Step:
    """One finished call of a module. `parameters` are its own, as bits of an `Origin`."""

    name: str
    module: nn.Module
    input: Shape | None
    output: Shape | None
    source: Origin
    parameters: int


class ForwardTrace:
    """What `call` did with a batch of `rows` samples.

    With `may_rearrange`, the batch's rows may be put in another order for a second run.
    """

    def __init__(
        self, model: nn.Module, call: Call, batch: Batch, rows: int, may_rearrange: bool
    ) -> None:
        self.model, self.call, self.batch, self.rows = model, call, batch, rows
        self._may_rearrange = may_rearrange
        self.steps: list[Step] = []
        self.first_input: Tensor | None = None  # of the first module that has weights
        self.flow = Dataflow(model, seed=0)
        copy = batches.duplicate(batch)
        columns = list(batches.tensors_in(copy).values())
        versions = [column._version for column in columns]  # raised by any change in place
        with ExitStack() as stack:
            for name, module in model.named_modules():
                if name and not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(listening(module, partial(self._note, name, module)))
            with self.flow:
                self.result = call(model, copy)
        self.changes_input = versions != [column._version for column in columns]

    @property
    def peak_values(self) -> int:
        """The size of the largest activation, for one sample."""
        made = [step.output for step in self.steps if not isinstance(step.module, nn.Flatten)]
        return (
            max(torch.Size(shape or ()).numel() for shape in [*made, _shape(self.result)])
            // self.rows
        )

    def last_step(self, name: str) -> Step:
        return next(step for step in reversed(self.steps) if step.name == name)

    def batch_axis(self, shape: Shape, capture: Callable[[Batch], Tensor]) -> int | None:
        """Where the samples lie in the tensor that `capture` takes from a pass."""
        axes = [axis for axis, size in enumerate(shape) if size and size % self.rows == 0]
        axes.sort(key=lambda axis: shape[axis] != self.rows)
        if len(axes) < 2 or not self._may_rearrange:
            return next(iter(axes), None)
        # Roll the batch by one row, and see along which axis the tensor rolls with it.
        rolled = batches.take(self.batch, [self.rows - 1, *range(self.rows - 1)])
        before, after = (
            capture(batch).float().nan_to_num(0, 0, 0) for batch in (self.batch, rolled)
        )
        errors = {
            axis: float((before.roll(shape[axis] // self.rows, axis) - after).abs().sum())
            for axis in axes
        }
        return min(axes, key=errors.__getitem__)

    def run(self, batch: Batch) -> Any:
        return self.call(self.model, batches.duplicate(batch))

    def _note(self, name: str, module: nn.Module, given: Any, output: Any) -> None:
        tensor = main_tensor(given)
        source = Origin() if tensor is None else self.flow.origin(tensor)
        own = module.parameters(recurse=hasattr(module, "parametrizations"))
        step = Step(name, module, _shape(given), _shape(output), source, self.flow.bits(own))
        if step.parameters and self.first_input is None:
            self.first_input = tensor
        self.steps.append(step)


def _shape(value: Any) -> Shape | None:
    tensor = main_tensor(value)
    return None if tensor is None else tuple(tensor.shape)
