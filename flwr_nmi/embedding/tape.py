"""Record what some of a model's modules return, and play it back in their place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from flwr_nmi.embedding.tracing import intercepting

Forward = Callable[..., Any]


class OffTapeError(RuntimeError):
    """The model made other calls than it did when it was traced."""


@dataclass
class Tape:
    """The outputs of `calls`, for as many feeds as fit into `room` bytes.

    An output that is not `needed` is played back as NaN, so that any use of it shows.
    """

    calls: Sequence[str]
    needed: Sequence[bool]
    room: int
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
                keep = torch.clone if self.needed[len(outputs)] else _blank
                outputs.append(tree_map_only(Tensor, keep, output))
            return output

        with self._intercepting(model, around) if feed == len(self.feeds) else nullcontext():
            yield
        size = sum(t.untyped_storage().nbytes() for t in tree_leaves(outputs) if t is not None)
        if len(outputs) == len(self.calls) and size <= self.room:
            self.feeds.append(outputs)
            self.room -= size

    def playing(self, model: nn.Module, feed: int) -> AbstractContextManager[object]:
        played = 0

        def around(name: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal played
            if not self._is_next(name, played):
                return forward(*args, **kwargs)
            output, is_needed = self.feeds[feed][played], self.needed[played]
            played += 1
            return tree_map_only(Tensor, torch.clone if is_needed else _blank, output)

        return self._intercepting(model, around) if feed < len(self.feeds) else nullcontext()

    def _is_next(self, name: str, place: int) -> bool:
        """A module may also be called after the tape's end, as a shared activation is."""
        if place < len(self.calls) and name != self.calls[place]:
            raise OffTapeError(name)
        return place < len(self.calls)

    @contextmanager
    def _intercepting(self, model: nn.Module, around: Forward) -> Iterator[None]:
        with ExitStack() as stack:
            for name in set(self.calls):
                stack.enter_context(intercepting(model.get_submodule(name), partial(around, name)))
            yield


def _blank(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor.clone()
    return tensor.new_full((), torch.nan).expand(tensor.shape)
