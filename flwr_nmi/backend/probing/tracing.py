"""Run one batch, and note which modules ran and on which parameters each tensor depends."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn

from flwr_nmi.backend.public_data import batches
from flwr_nmi.backend.public_data.batches import Batch, tensors_in
from flwr_nmi.backend.running.hooks import listening
from flwr_nmi.backend.running.plan import Call, main_tensor
from flwr_nmi.runtime.eager import is_in_compiled_code
from flwr_nmi.runtime.random_state import PrivateGenerator

aten = torch.ops.aten

_SQUASHING = {aten.sigmoid, aten.sigmoid_, aten.hardsigmoid, aten.hardsigmoid_, aten._softmax}
_WEIGHTING = {aten.mul, aten.mul_, aten.bmm, aten.mm}
_ORIGIN_ATTRIBUTE = "_flwr_nmi_origin"

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Origin:
    """The parameters that a tensor depends on, as bit sets with one bit a parameter.

    `uses` has all of them. `carries` leaves out those that only weight the values, as a gate or an
    attention map does. It `is_squashed` if it came out of a sigmoid or a softmax.
    """

    uses: int = 0
    carries: int = 0
    is_squashed: bool = False


class Dataflow(PrivateGenerator):
    """Gives every tensor that is made inside it an `Origin`.

    `used` gathers the parameters by name, in the order of their first use.
    """

    def __init__(self, model: nn.Module, seed: int) -> None:
        super().__init__(seed, noiseless=True)
        self._bits = {id(p): 1 << index for index, p in enumerate(model.parameters())}
        self._names = {id(p): name for name, p in model.named_parameters()}
        self.used: dict[str, Tensor] = {}
        self.is_compiled = False

    def bits(self, parameters: Iterable[Tensor]) -> int:
        return reduce(or_, (self._bits.get(id(p), 0) for p in parameters), 0)

    def origin(self, tensor: Tensor) -> Origin:
        if bit := self._bits.get(id(tensor)):
            return Origin(bit, bit)
        origin: Origin = getattr(tensor, _ORIGIN_ATTRIBUTE, Origin())
        return origin

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        inputs = tensors_in((args, kwargs)).values()
        self.used |= {self._names[id(t)]: t for t in inputs if id(t) in self._names}
        self.is_compiled = self.is_compiled or is_in_compiled_code()
        given = [self.origin(tensor) for tensor in inputs]
        origin = _combine(func.overloadpacket, [origin for origin in given if origin.uses])
        for tensor in tensors_in(result).values():
            setattr(tensor, _ORIGIN_ATTRIBUTE, origin)
            if func._schema.is_mutable and tensor._base is not None:  # as in out[:, i] = x
                of_the_whole = _combine(None, [origin, self.origin(tensor._base)])
                setattr(tensor._base, _ORIGIN_ATTRIBUTE, of_the_whole)
        return result


def _combine(operator: Any, given: list[Origin]) -> Origin:
    values = [origin for origin in given if not origin.is_squashed]
    carried = values if operator in _WEIGHTING and values else given
    return Origin(
        uses=reduce(or_, (origin.uses for origin in given), 0),
        carries=reduce(or_, (origin.carries for origin in carried), 0),
        is_squashed=operator in _SQUASHING or (bool(given) and not values),
    )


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
        self.model = model
        self.call = call
        self.batch = batch
        self.rows = rows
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
        return max(math.prod(shape or ()) for shape in [*made, _shape(self.result)]) // self.rows

    def last_step(self, name: str) -> Step:
        return next(step for step in reversed(self.steps) if step.name == name)

    def batch_axis(self, shape: Shape, capture: Callable[[Batch], Tensor]) -> int | None:
        """Return where the samples lie in the tensor that `capture` takes from a pass."""
        axes = [axis for axis, size in enumerate(shape) if size and size % self.rows == 0]
        axes.sort(key=lambda axis: shape[axis] != self.rows)
        if len(axes) < 2 or not self._may_rearrange:
            return next(iter(axes), None)
        # Roll the batch by one row, and see along which axis the tensor rolls with it.
        rolled = batches.take(self.batch, [self.rows - 1, *range(self.rows - 1)])
        before, after = (capture(b).float().nan_to_num(0, 0, 0) for b in (self.batch, rolled))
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
