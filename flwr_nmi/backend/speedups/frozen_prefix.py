"""Run a frozen prefix once a round: find its modules, cache what they return, and replay that."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from flwr_nmi.backend.payloads.weights import Tensors, first_names, same
from flwr_nmi.backend.public_data.feeds import Feed
from flwr_nmi.backend.running.passes import Embedder, Embedding, agree, intercepting
from flwr_nmi.runtime.guard import logger
from flwr_nmi.runtime.text import describe

Forward = Callable[..., Any]

_BYTES_FOR_ACTIVATIONS = 256 << 20
_MOST_PROOFS = 16


@dataclass(frozen=True)
class ModuleCall:
    """One call of a module, from tick `start` to `end`, by when `used` tensors were read."""

    name: str
    start: int
    end: int
    used: int
    changes_input: bool = False


@dataclass(frozen=True)
class ExecutionOrder:
    """All that is computed before a tensor's first use is the same whatever that tensor holds.

    `order` has the model's tensors by first use, and `spans` the calls that could be skipped.
    """

    order: tuple[str, ...] = ()
    spans: tuple[ModuleCall, ...] = ()

    def count_unchanged(self, tensors: Tensors, base: Tensors) -> int:
        """Return how many of the leading tensors are equal."""
        for count, name in enumerate(self.order):
            if tensors[name] is not base[name] and not torch.equal(tensors[name], base[name]):
                return count
        return len(self.order)

    def calls_within(self, count: int) -> tuple[ModuleCall, ...]:
        """Return the outermost calls that end before any but the first `count` tensors are used."""
        calls: list[ModuleCall] = []
        for span in self.spans:
            if span.used <= count and (not calls or span.start > calls[-1].end):
                calls.append(span)
        return tuple(calls) if calls and calls[-1].used else ()


def trace_execution_order(
    model: nn.Module, run: Callable[[], object], watched: Collection[str]
) -> ExecutionOrder:
    """`watched` modules must run, and so must those that hold them."""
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
        """The module gets copies and its caller does too, so a tensor that it stores shows."""
        self._now = start = self._now + 1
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
        """Return whether it returned plain tensors, and nothing else that it made was
        used later.
        """
        uses = (self._last_use.get(tick, 0) for tick in range(call.start, call.end + 1))
        return call.start not in self._returns_objects and max(uses) <= call.end

    def first_use(self, name: str) -> int:
        """If the trial did not use a tensor, when its module ran: other samples may use it."""
        holder = name
        while name not in self._used and holder and holder not in self._entered:
            holder = holder.rpartition(".")[0]
        return self._used.get(name, self._entered.get(holder, 0))


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


Prefix = tuple[ModuleCall, ...]


class CacheMissError(RuntimeError):
    """The model made other calls than it did when it was traced, or used a placeholder."""


class _Placeholder(Tensor):
    """Stands for an output that was not kept. It has a shape and no values, and any use raises."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor) -> "_Placeholder":
        return Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise CacheMissError(f"{func} used an output that was not kept")


@dataclass
class ActivationCache:
    """The outputs of `calls`, for as many feeds as fit into `room` bytes.

    An output that is not `needed` is played back as a placeholder.
    """

    calls: Prefix
    needed: Sequence[bool]
    room: int
    weights: Tensors = field(default_factory=dict)  # the frozen ones, that gave the outputs
    feeds: list[list[Any]] = field(default_factory=list)

    @contextmanager
    def recording(self, model: nn.Module, feed: int) -> Iterator[None]:
        outputs: list[Any] = []
        depth = 0

        def around(name: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            depth += 1
            output = forward(*args, **kwargs)
            depth -= 1
            if not depth and self._is_next(name, len(outputs)):
                keep = torch.clone if self.needed[len(outputs)] else _Placeholder
                outputs.append(tree_map_only(Tensor, keep, output))
            return output

        with self._intercepting(model, around) if feed == len(self.feeds) else nullcontext():
            yield
        size = sum(leaf.nbytes for leaf in tree_leaves(outputs) if type(leaf) is Tensor)
        if len(outputs) == len(self.calls) and size <= self.room:
            self.feeds.append(outputs)
            self.room -= size

    def playing(self, model: nn.Module, feed: int) -> AbstractContextManager[object]:
        played = 0

        def around(name: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal played
            if not self._is_next(name, played):
                return forward(*args, **kwargs)
            call = self.calls[played]
            output = self.feeds[feed][played]
            keep = torch.clone if self.needed[played] else _Placeholder
            played += 1
            if call.changes_input and any(type(x) is Tensor for x in tree_leaves((args, kwargs))):
                return forward(*args, **kwargs)  # its caller may go on to use the changed input
            return tree_map_only(Tensor, keep, output)

        return self._intercepting(model, around) if feed < len(self.feeds) else nullcontext()

    def _is_next(self, name: str, place: int) -> bool:
        """A module may also be called after the last cached call, as a shared activation is."""
        if place < len(self.calls) and name != self.calls[place].name:
            raise CacheMissError(name)
        return place < len(self.calls)

    @contextmanager
    def _intercepting(self, model: nn.Module, around: Forward) -> Iterator[None]:
        with ExitStack() as stack:
            for name in {call.name for call in self.calls}:
                stack.enter_context(intercepting(model.get_submodule(name), partial(around, name)))
            yield


class PrefixCache:
    """The first client with a frozen prefix is run in full, and its activations serve the rest."""

    def __init__(self, schedule: ExecutionOrder, trial: Feed, other: Feed) -> None:
        self._schedule = schedule
        self._trial = trial
        self._other = other
        self._proofs: dict[Prefix, list[bool] | None] = {}
        self._recordings: dict[Prefix, ActivationCache] = {}
        self._one_recorder = threading.Lock()

    def embed(self, embedder: Embedder, tensors: Tensors, base: Tensors) -> Embedding:
        """`base` is what `tensors` were trained from. It is kept, so it must not change."""
        order = self._schedule.order
        count = self._schedule.count_unchanged(tensors, base)
        prefix = self._schedule.calls_within(count) if count < len(order) else ()
        if not prefix:
            return embedder.embed(tensors)
        frozen = {name: base[name] for name in order[: prefix[-1].used]}
        with self._one_recorder:
            recording = self._recordings.get(prefix)
            if recording and same(frozen, recording.weights):
                recording.weights = frozen  # the same objects are quicker to compare next time
            elif needed := self._prove(embedder, tensors, prefix):
                cache = ActivationCache(prefix, needed, _BYTES_FOR_ACTIVATIONS, frozen)
                return self._record(embedder, tensors, cache)
            else:
                recording = None
        if recording:
            try:
                return embedder.embed(tensors, recording.playing)
            except Exception as error:  # whatever it was, a full pass shows whether it is real
                _give_up(prefix, describe(error))
        return embedder.embed(tensors)

    def _record(self, embedder: Embedder, tensors: Tensors, cache: ActivationCache) -> Embedding:
        prefix = cache.calls
        frozen = cache.weights
        # Clients may freeze different layers. Keep the recordings whose frozen weights match these.
        others = ((c, r) for c, r in self._recordings.items() if c != prefix)
        self._recordings = {c: r for c, r in others if same(frozen, frozen | r.weights)}
        cache.room = min(each.room for each in (cache, *self._recordings.values()))
        try:
            embedding = embedder.embed(tensors, cache.recording)
        except CacheMissError as error:
            _give_up(prefix, describe(error))
            self._proofs[prefix] = None
            return embedder.embed(tensors)
        if not cache.feeds:
            _give_up(prefix, "its outputs take too much memory")
        self._recordings[prefix] = cache
        return embedding

    def _prove(self, embedder: Embedder, tensors: Tensors, prefix: Prefix) -> list[bool] | None:
        """Return which of the prefix's outputs later layers use, or `None` if it cannot be
        replayed.
        """
        if prefix not in self._proofs and len(self._proofs) < _MOST_PROOFS:
            try:
                self._proofs[prefix] = self._find_needed(embedder, tensors, prefix)
            except Exception as error:  # these weights may be broken, and the next ones sound
                _give_up(prefix, describe(error))
        return self._proofs.get(prefix)

    def _find_needed(
        self, embedder: Embedder, tensors: Tensors, prefix: Prefix
    ) -> list[bool] | None:
        cache = ActivationCache(prefix, [True] * len(prefix), _BYTES_FOR_ACTIVATIONS)
        expected = embedder.embed(tensors, cache.recording, [self._trial])
        embedder.embed({}, feeds=[self._other])  # overwrites what a module stores on itself

        def is_enough(needed: list[bool]) -> bool:
            with suppress(Exception):
                played = embedder.embed({}, replace(cache, needed=needed).playing, [self._trial])
                return agree(played, expected)
            return False

        needed = [True] * len(prefix)
        if not (cache.feeds and is_enough(needed)):
            _give_up(prefix, "a replay changes the result")
            return None
        for place in range(len(prefix)):
            needed[place] = not is_enough([*needed[:place], False, *needed[place + 1 :]])
        return needed


def _give_up(prefix: Prefix, reason: str) -> None:
    logger.debug('NMI: the frozen prefix up to "%s" is run in full: %s.', prefix[-1].name, reason)
