"""The weights that a client sent, kept as bytes until they are needed."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, RecordDict
from flwr.common import Parameters
from numpy.typing import NDArray

from flwr_nmi.backend.payloads.reader import is_numbered

_LEGACY_PLACEHOLDER = "_empty"

_NPY_HEADER = re.compile(
    rb"(?s:.{10}|.{12})\{'descr': '(?P<type>[^']+)', 'fortran_order': (?P<fortran>True|False), "
    rb"'shape': \((?P<shape>[\d, ]{0,400})\), \} *\n"
)


class Payload(Mapping[str, Any]):
    """The bytes as they arrived, whatever a strategy later does to their container.

    Values are decoded on each look-up, in the form that an app's own `set_weights` expects:
    NumPy arrays for a list, tensors for a state dict.
    """

    def __init__(
        self, raw: dict[str, bytes], decode_other: Callable[[bytes], Any] | None = None
    ) -> None:
        self.raw = raw
        self._decode_other = decode_other
        self._is_list = is_numbered(raw)

    def __getitem__(self, key: str) -> Any:
        data = self.raw[key]
        if not data.startswith(np.lib.format.MAGIC_PREFIX):
            if self._decode_other is None:
                raise ValueError("an array is not in NumPy's format")
            return self._decode_other(data)
        array = _decode(data)
        return array if self._is_list else torch.from_numpy(array)

    def __iter__(self) -> Iterator[str]:
        return iter(self.raw)

    def __len__(self) -> int:
        return len(self.raw)


def _decode(data: bytes) -> NDArray[Any]:
    """Read an array as `np.load` does.

    That function parses the header with `ast`, which Python 3.11 cannot do on two threads at once.
    Flower decodes arrays meanwhile, so the thread that gets the SystemError could be the app's.
    """
    if (header := _NPY_HEADER.match(data)) is None:
        raise ValueError("an array has a header that NumPy would not write for plain numbers")
    shape = [int(size) for size in re.findall(rb"\d+", header["shape"])]
    values = np.frombuffer(data, header["type"].decode(), math.prod(shape), header.end())
    return values.reshape(shape, order="F" if header["fortran"] == b"True" else "C").copy()


def from_record(record: ArrayRecord) -> Payload:
    return Payload({key: array.data for key, array in record.items() if key != _LEGACY_PLACEHOLDER})


def from_content(content: RecordDict, usual_key: str = "arrays") -> Payload:
    """Return the model in a message: under the usual key, else its first `ArrayRecord`."""
    records = content.array_records
    key = usual_key if usual_key in records else next(iter(records), None)
    return Payload({}) if key is None else from_record(records[key])


def from_parameters(
    parameters: Parameters, decode_other: Callable[[bytes], Any] | None = None
) -> Payload:
    return Payload({str(i): data for i, data in enumerate(parameters.tensors)}, decode_other)
