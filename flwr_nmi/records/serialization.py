"""Dataclasses to JSON-ready data and back, by msgspec, with errors that name the place."""

import base64
import io
import json
import re
from collections.abc import Sequence
from dataclasses import MISSING, fields
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec

Kind = TypeVar("Kind")

_ALWAYS_LISTED = ("alerts", "clients", "counts", "layers", "metrics", "ongoing", "problems")


class InvalidDataError(ValueError):
    """`path` holds the fields and the [keys] that lead to the value, and `problem` its fault."""

    def __init__(self, path: Sequence[str], problem: str) -> None:
        self.path, self.problem = path, problem
        steps = (step if step.startswith("[") else f'"{step}"' for step in path)
        super().__init__(" ".join([*steps, problem]))


def to_data(value: Any) -> Any:
    """Every field, as the dicts, lists, text, numbers and `None` that JSON gives back."""
    return json.loads(json.dumps(msgspec.to_builtins(value, enc_hook=_from_numpy)))


def to_line(value: Any) -> bytes:
    """A line of the log: strict JSON in ASCII, without the fields that say nothing."""
    text = json.dumps(value, allow_nan=False, separators=(",", ":"), default=stated_fields)
    return f"{text}\n".encode()


def stated_fields(record: Any) -> dict[str, Any]:
    """Those that are required or always listed, and the others unless they are None or empty."""
    return {
        field.name: value
        for field in fields(record)
        if _says_something(value := getattr(record, field.name))
        or field.default is field.default_factory is MISSING
        or (value is not None and field.name in _ALWAYS_LISTED)
    }


def _says_something(value: object) -> bool:
    return not (value is None or value is False or value in ((), {}))


def from_data(kind: type[Kind], data: Any) -> Kind:
    """Checks `data` against the type hints of `kind`. Unknown keys are passed over."""
    try:
        return msgspec.convert(data, kind, dec_hook=_to_array)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        path = _path_to(place, kind, data)
        if missing := re.fullmatch(r"Object missing required field `(.*)`", problem):
            raise InvalidDataError([*path, missing[1]], "is missing") from None
        problem = problem.replace("Expected", "must be").replace(", got", ", not").replace("`", "")
        raise InvalidDataError(path, f"{problem[:1].lower()}{problem[1:200]}") from None


def _path_to(place: str, kind: Any, data: Any) -> list[str]:
    """msgspec writes `[...]` for a dict's key, so the entry at fault is looked for."""
    path = []
    for field, index in re.findall(r"\.(\w+)|\[(\d+|\.\.\.)\]", place):
        if get_origin(kind) in (Union, UnionType):
            kind = next(option for option in get_args(kind) if option is not NoneType)
        if field:
            kind, key = get_type_hints(kind, include_extras=True)[field], field
        elif index.isdecimal():
            kind, key = get_args(kind)[0], int(index)
        else:
            kind = get_args(kind)[1]
            key = next(key for key, item in data.items() if not _is_valid(kind, item))
        path.append(field or f"[{key!r:.70}]")
        data = data[key]
    return path


def _is_valid(kind: Any, data: Any) -> bool:
    try:
        msgspec.convert(data, kind, dec_hook=_to_array)
    except msgspec.ValidationError:
        return False
    return True


def _from_numpy(value: Any) -> Any:
    """An array is a .npy file in Base64: exact, and far shorter than a list of numbers."""
    import numpy as np  # here, so that reading a log does not load it

    if isinstance(value, np.generic):
        return value.item()
    file = io.BytesIO()
    np.lib.format.write_array(file, value, allow_pickle=False)
    return base64.b64encode(file.getbuffer()).decode()


def _to_array(_: type, text: str) -> Any:
    import numpy as np

    array = np.lib.format.read_array(io.BytesIO(base64.b64decode(text)), allow_pickle=False)
    if not np.isfinite(array).all():
        raise ValueError("must hold finite numbers")
    return array
