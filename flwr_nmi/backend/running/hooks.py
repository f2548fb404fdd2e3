"""Step into a module's calls."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import nn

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
