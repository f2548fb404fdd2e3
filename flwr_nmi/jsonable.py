"""Frozen dataclasses to JSON-ready data, and back under the guidance of their type hints."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import Field, fields, is_dataclass
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import numpy as np

UNSAVED = {"saved": False}  # the metadata of a field that is left out, and returns as its default

Kind = TypeVar("Kind")


def to_data(value: Any) -> Any:
    """Dicts, lists, text, numbers and `None` only."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, float | int | str | NoneType):
        return value
    if isinstance(value, np.ndarray):
        return _write_array(value)
    if is_dataclass(value):
        kind: Any = type(value)
        return {field.name: to_data(getattr(value, field.name)) for field in _saved(kind)}
    if isinstance(value, Mapping):
        return {to_data(key): to_data(item) for key, item in value.items()}
    return [to_data(item) for item in value]


def from_data(kind: type[Kind], data: Any) -> Kind:
    """Raises `ValueError`, naming the place, unless `data` is what `to_data` makes of a `kind`."""
    value: Kind = _read(kind, data, "state")
    return value


def _read(kind: Any, data: Any, place: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:  # X | None
        return None if data is None else _read(arguments[0], data, place)
    if origin is np.ndarray:
        return _read_array(_expect(str, data, place), place)
    if origin is Mapping:
        return {
            _read(arguments[0], key, place): _read(arguments[1], item, f"{place}[{key!r}]")
            for key, item in _expect(dict, data, place).items()
        }
    if origin in (tuple, Sequence):
        return tuple(_read(arguments[0], item, place) for item in _expect(list, data, place))
    if is_dataclass(kind):
        return _read_dataclass(kind, _expect(dict, data, place), place)
    if issubclass(kind, Enum):
        return kind(_expect(str, data, place))
    if kind is float and type(data) is int:  # some JSON writers drop the ".0"
        return float(data)
    return _expect(kind, data, place)


def _read_dataclass(kind: Any, data: dict[str, Any], place: str) -> Any:
    hints, values = _hints(kind), {}
    for field in _saved(kind):
        if field.name not in data:
            raise ValueError(f"{place}.{field.name} is missing")
        values[field.name] = _read(hints[field.name], data[field.name], f"{place}.{field.name}")
    return kind(**values)


def _write_array(array: Any) -> str:
    """A .npy file in Base64: exact, and far shorter and quicker than a list of numbers."""
    file = io.BytesIO()
    np.lib.format.write_array(file, array, allow_pickle=False)
    return base64.b64encode(file.getbuffer()).decode()


def _read_array(text: str, place: str) -> Any:
    array = np.lib.format.read_array(io.BytesIO(base64.b64decode(text)), allow_pickle=False)
    if not np.isfinite(array).all():
        raise ValueError(f"{place} must hold finite numbers")
    return array


def _expect(kind: type, data: Any, place: str) -> Any:
    if not isinstance(data, kind) or (isinstance(data, float) and not math.isfinite(data)):
        raise ValueError(f"{place} must be {kind.__name__}, not {data!r:.40}")
    return data


@cache
def _saved(kind: Any) -> list[Field[Any]]:
    return [field for field in fields(kind) if field.metadata.get("saved", True)]


@cache
def _hints(kind: Any) -> dict[str, Any]:
    return get_type_hints(kind)
