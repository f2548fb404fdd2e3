"""Dataclasses to JSON-ready data and back, by msgspec."""

import base64
import io
import json
from dataclasses import fields
from typing import Any, TypeVar

import msgspec

from flwr_nmi.runtime.text import printable

Kind = TypeVar("Kind")


def to_data(value: Any) -> Any:
    """Return every field, as the dicts, lists, text, numbers and `None` that JSON gives back."""
    return json.loads(json.dumps(msgspec.to_builtins(value, enc_hook=_from_numpy)))


def to_line(value: Any) -> bytes:
    """Return a line of the log: strict JSON in ASCII."""
    text = json.dumps(value, allow_nan=False, separators=(",", ":"), default=measured_fields)
    return f"{text}\n".encode()


def measured_fields(record: Any) -> dict[str, Any]:
    """Return a record's fields, without the optional ones that are `None`."""
    values = ((field, getattr(record, field.name)) for field in fields(record))
    return {
        field.name: value
        for field, value in values
        if value is not None or field.default is not None
    }


def from_data(kind: type[Kind], data: Any) -> Kind:
    """Check `data` against the type hints of `kind`, and pass over unknown keys.

    Raise a `ValueError` that names the fault and its place.
    """
    try:
        return msgspec.convert(data, kind, dec_hook=_to_array)
    except msgspec.ValidationError as error:
        raise ValueError(printable(str(error))) from None


def _from_numpy(value: Any) -> Any:
    """Encode an array as a .npy file in Base64, which is exact and shorter than a list."""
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
