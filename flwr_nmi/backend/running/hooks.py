"""See or replace the calls of one layer, for the length of a context."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn

Listener = Callable[[Any, Any], object]  # gets (args, kwargs) and the output


@contextmanager
def wrapping_method(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Have `around(original, *args, **kwargs)` take the place of one object's method."""
    original = getattr(owner, name)
    own = vars(owner).get(name)
    vars(owner)[name] = partial(around, original)
    try:
        yield
    finally:
        del vars(owner)[name]
        if own:
            vars(owner)[name] = own


@contextmanager
def intercepting(module: nn.Module, around: Callable[..., Any]) -> Iterator[None]:
    """Have `around(forward, *args, **kwargs)` take the place of a module's `forward`."""
    # With no hook, a transformer layer takes a fused path past its own modules.
    with wrapping_method(module, "forward", around), module.register_forward_hook(lambda *_: None):
        yield


def listening(module: nn.Module, listener: Listener) -> AbstractContextManager[None]:
    """Tell `listener` of every call of a module. A hook would miss one through `.forward()`."""

    def around(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        listener((args, kwargs), output)
        return output

    return intercepting(module, around)
