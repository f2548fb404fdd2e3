"""Send a strategy's calls to its own methods through the wrapper, for the length of a run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _Redirect:
    """Stands in for a strategy's `original` method, and calls the wrapper's `target`."""

    original: Callable[..., Any]
    target: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.target(*args, **kwargs)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Have a strategy that checkpoints itself save its own method, and not the monitor."""
        return self.original.__reduce__()


@contextmanager
def rerouted(strategy: object, wrapper: object, names: Iterable[str]) -> Iterator[None]:
    """Let a strategy run its own `start()` while its calls to itself pass through `wrapper`.

    Apps override `start()` for logging and checkpoints, which Flower's own loop would skip. The
    named methods are shadowed on this one instance, and every trace is removed afterwards.
    """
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
    """Return the strategy's method itself, rerouted or not."""
    method: Callable[..., Any] = getattr(strategy, name)
    return method.original if isinstance(method, _Redirect) else method
