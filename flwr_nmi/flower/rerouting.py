"""Let a strategy run its own `start()` while its calls to itself pass through a wrapper.

Apps override `start()` for logging and checkpoints. A wrapper that ran Flower's loop in its
place would silently skip all that.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _Redirect:
    original: Callable[..., Any]
    target: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.target(*args, **kwargs)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A strategy that checkpoints itself saves its own method, and not the monitor."""
        return self.original.__reduce__()


@contextmanager
def rerouted(strategy: object, wrapper: object, names: Iterable[str]) -> Iterator[None]:
    """Shadow the named methods on this one instance, and remove every trace afterwards."""
    attributes = vars(strategy)
    redirects = {name: _Redirect(getattr(strategy, name), getattr(wrapper, name)) for name in names}
    shadowed = {name: attributes[name] for name in redirects if name in attributes}
    attributes.update(redirects)
    try:
        yield
    finally:
        for name in redirects:
            attributes.pop(name, None)
        attributes.update(shadowed)


def own_method(strategy: object, name: str) -> Callable[..., Any]:
    """The strategy's method itself, rerouted or not."""
    method: Callable[..., Any] = getattr(strategy, name)
    return method.original if isinstance(method, _Redirect) else method
