"""The monitor's plain options, checked once."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal

from flwr_nmi.metrics.representations import NMIRepresentations
from flwr_nmi.runtime.flags import check_flags
from flwr_nmi.runtime.text import cap_name

Updates = Literal["weights", "delta"]
ReferenceOption = Literal["aggregated", "previous"]

_MOST_TAGS = 64
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # in a default repr; it differs from run to run


@dataclass(frozen=True)
class Settings:
    """The options that the measurements and the findings read. `DriftMonitor` explains each."""

    clustering: NMIRepresentations
    updates: Updates
    reference: ReferenceOption
    thresholds: Sequence[float]
    max_samples: int | None
    batch_size: int | None
    device: str
    every: int
    max_clients: int | None
    per_client: bool
    sensitivity: float
    label_mix: bool = False
    class_names: Sequence[str] = ()
    stand_in: bool = False

    def __post_init__(self) -> None:
        check_choice("updates", self.updates, ("weights", "delta"))
        check_choice("reference", self.reference, ("aggregated", "previous"))
        check_flags(per_client=self.per_client, label_mix=self.label_mix, stand_in=self.stand_in)
        check_count("every", self.every)
        for name in ("max_samples", "batch_size", "max_clients"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        if not isinstance(self.sensitivity, Real) or not 0 <= self.sensitivity <= 10:
            raise ValueError(
                f"sensitivity must be from 0 (no alerts) to 10; got {self.sensitivity!r}"
            )

    def for_log(self) -> dict[str, Any]:
        """Return every option as a JSON value."""
        options: dict[str, Any] = {}
        for holder in (self.clustering, self):
            options |= {field.name: getattr(holder, field.name) for field in fields(holder)}
        del options["clustering"]
        return {name: _plain(value) for name, value in options.items()}


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer from {least} up; got {value!r}")


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function; got {value!r}")


def check_optional_functions(**functions: object) -> None:
    for name, function in functions.items():
        if function is not None:
            check_callable(name, function)


def as_functions(name: str, value: Any) -> list[Callable[..., Any]]:
    """Take None, one function or several, as a list."""
    if value is None:
        return []
    functions = list(value) if isinstance(value, Iterable) else [value]
    for function in functions:
        check_callable(f"each of {name}", function)
    return functions


def as_layer_names(layer: Any) -> list[str]:
    """Take None, one name or several, as a list."""
    if layer is None:
        return []
    names = layer if isinstance(layer, list | tuple) else [layer]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(
            f'layer must be a module\'s name, "output" or a list of them; got {layer!r}'
        )
    return list(dict.fromkeys(names))


def as_class_names(names: Any) -> tuple[str, ...]:
    """Take None, a list, or a mapping from each class's number, as Hugging Face's `id2label` is."""
    if names is None:
        return ()
    if isinstance(names, Mapping) and set(names) == set(range(len(names))):
        names = [names[number] for number in range(len(names))]
    if isinstance(names, str | Mapping | Set) or not isinstance(names, Iterable):
        raise TypeError(f"class_names must list the classes' names in order; got {names!r:.60}")
    return tuple(cap_name(str(name)) for name in names)


def as_tags(tags: Any) -> dict[str, str | float]:
    """Take None, or a flat mapping of names to text or numbers."""
    if tags is None:
        return {}
    if not isinstance(tags, Mapping) or len(tags) > _MOST_TAGS:
        raise TypeError(
            f'tags must be a dict of up to {_MOST_TAGS} items, like {{"seed": 0}}; got {tags!r:.60}'
        )
    for name, value in tags.items():
        is_flat = isinstance(value, str) or (isinstance(value, Real) and math.isfinite(value))
        if not (isinstance(name, str) and is_flat):
            raise TypeError(
                f"each of tags must be a name with text or a finite number; got {name!r:.30}: "
                f"{value!r:.60}, so pass str() of it"
            )
    return {
        cap_name(name): cap_name(value) if isinstance(value, str) else _plain(value)
        for name, value in tags.items()
    }


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}; got {value!r}")


def _plain(value: Any) -> Any:
    """Return an option's value as JSON can hold it."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    return list(value) if isinstance(value, tuple) else _ADDRESS.sub("", str(value))
