"""Record what some of a model's calls return, and play that back in their place."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from flwr_nmi.backend.payloads.weights import Tensors
from flwr_nmi.backend.running.hooks import intercepting
from flwr_nmi.backend.speedups.execution_order import Forward, Prefix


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
        """Keep the calls' outputs for one feed, if there is room."""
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
        """Return the context in which the calls give their kept outputs for one feed."""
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
        """Return whether a call is the next of those cached, or raise `CacheMissError`.

        A module may also be called after the last cached call, as a shared activation is.
        """
        if place < len(self.calls) and name != self.calls[place].name:
            raise CacheMissError(name)
        return place < len(self.calls)

    @contextmanager
    def _intercepting(self, model: nn.Module, around: Forward) -> Iterator[None]:
        with ExitStack() as stack:
            for name in {call.name for call in self.calls}:
                stack.enter_context(intercepting(model.get_submodule(name), partial(around, name)))
            yield
