"""Find which of a model's calls depend only on its first few tensors."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from flwr_nmi.backend.payloads.weights import Tensors, first_names
from flwr_nmi.backend.running.hooks import intercepting

Forward = Callable[..., Any]


@dataclass(frozen=True)
class ModuleCall:
    """One call of a module, from tick `start` to `end`, by when `used` tensors were read."""

    name: str
    start: int
    end: int
    used: int
    changes_input: bool = False


Prefix = tuple[ModuleCall, ...]  # the leading calls of a pass, that use only frozen tensors


@dataclass(frozen=True)
class ExecutionOrder:
    """The order in which a model uses its tensors.

    All that is computed before a tensor's first use is the same whatever that tensor holds.

    `order` has the model's tensors by first use, and `spans` the calls that could be skipped.
    """

    order: tuple[str, ...] = ()
    spans: tuple[ModuleCall, ...] = ()

    def count_unchanged(self, tensors: Tensors, base: Tensors) -> int:
        """Count the leading tensors that are `base`'s own, as the reader makes unchanged ones."""
        for count, name in enumerate(self.order):
            if tensors[name] is not base[name]:
                return count
        return len(self.order)

    def calls_within(self, count: int) -> Prefix:
        """Return the outermost calls that end before any but the first `count` tensors are used."""
        calls: list[ModuleCall] = []
        for span in self.spans:
            if span.used <= count and (not calls or span.start > calls[-1].end):
                calls.append(span)
        return tuple(calls) if calls and calls[-1].used else ()


def trace_execution_order(
    model: nn.Module, run: Callable[[], object], watched: Collection[str]
) -> ExecutionOrder:
    """Note the order in which `run` uses the model's tensors and calls its modules.

    The `watched` modules can never be skipped, nor can those that hold them.
    """
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError("what a scripted module does cannot be traced")
    names = first_names(model)
    tracer = _UseTracer(names)
    with ExitStack() as stack:
        for name, module in list(model.named_modules())[1:]:
            stack.enter_context(intercepting(module, partial(tracer.time_call, name)))
        with tracer:
            tracer.note_uses(run())

    first_use = {name: tracer.first_use(name) for name in names.values()}
    must_run = [call for call in tracer.calls if call.name in watched]
    spans = (
        replace(call, used=sum(tick <= call.end for tick in first_use.values()))
        for call in sorted(tracer.calls, key=lambda call: call.start)
        if tracer.is_self_contained(call)
        and not (call.changes_input and any(model.get_submodule(call.name).children()))
        and not any(call.start <= inner.start and inner.end <= call.end for inner in must_run)
    )
    return ExecutionOrder(tuple(sorted(first_use, key=first_use.__getitem__)), tuple(spans))


class _UseTracer(TorchFunctionMode):
    """Notes when each tensor is made and used. Time ticks with every operation and module call."""

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self._names = names
        self._now = 0
        self._used: dict[str, int] = {}
        self._entered: dict[str, int] = {}
        self._made = WeakIdKeyDictionary()  # each activation's tick
        self._last_use: dict[int, int] = {}  # by the tick at which an activation was made
        self._returns_objects: set[int] = set()  # calls, by their first tick
        self.calls: list[ModuleCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._now += 1
        result = func(*args, **(kwargs or {}))
        # A dtype or a shape is no use of the values, but `.T` is.
        if getattr(func, "__name__", "") != "__get__" or isinstance(result, Tensor):
            self.note_uses((args, kwargs))
        for tensor in _tensors(result):
            self._made.setdefault(tensor, self._now)
        return result

    def note_uses(self, values: Any) -> None:
        for tensor in _tensors(values):
            if id(tensor) in self._names:
                self._used.setdefault(self._names[id(tensor)], self._now)
            elif tensor in self._made:
                self._last_use[self._made[tensor]] = self._now

    def time_call(self, name: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Note when a module's call begins and ends.

        The module gets copies and so does its caller, so that a tensor which it stores shows.
        """
        self._now += 1
        start = self._now
        self._entered.setdefault(name, start)
        args, kwargs = tree_map_only(Tensor, torch.clone, (args, kwargs))
        output = tree_map_only(Tensor, torch.clone, forward(*args, **kwargs))
        changes_input = any(tensor._version for tensor in _tensors((args, kwargs)))
        self.calls.append(ModuleCall(name, start, self._now, 0, changes_input))
        self._now += 1
        self._made.update(dict.fromkeys(_tensors(output), self._now))
        if not all(leaf is None or type(leaf) is Tensor for leaf in tree_leaves(output)):
            self._returns_objects.add(start)
        return output

    def is_self_contained(self, call: ModuleCall) -> bool:
        """Return whether a call returned plain tensors, and nothing else of its was used later."""
        uses = (self._last_use.get(tick, 0) for tick in range(call.start, call.end + 1))
        return call.start not in self._returns_objects and max(uses) <= call.end

    def first_use(self, name: str) -> int:
        """Return the tick of a tensor's first use.

        If the trial did not use it, other samples may, so that is when its module ran.
        """
        holder = name
        while name not in self._used and holder and holder not in self._entered:
            holder = holder.rpartition(".")[0]
        return self._used.get(name, self._entered.get(holder, 0))


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
