"""Hold on to serialized weights without copying or decoding them."""

from collections.abc import Callable, Iterator, Mapping
from io import BytesIO
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, RecordDict
from flwr.common import Parameters

from flwr_nmi.backend.payloads.reader import is_numbered

_LEGACY_PLACEHOLDER = "_empty"


class Payload(Mapping[str, Any]):
    """The bytes as they arrived, whatever a strategy later does to their container.

    Values are decoded on each look-up, in the form that an app's own `set_weights` expects:
    NumPy arrays for a list, tensors for a state dict.
    """

    def __init__(
        self, raw: dict[str, bytes], decode_other: Callable[[bytes], Any] | None = None
    ) -> None:
        self.raw, self._decode_other, self._is_list = raw, decode_other, is_numbered(raw)

    def __getitem__(self, key: str) -> Any:
        data = self.raw[key]
        if not data.startswith(np.lib.format.MAGIC_PREFIX):
            if self._decode_other is None:
                raise ValueError("an array is not in NumPy's format")
            return self._decode_other(data)
        array = np.lib.format.read_array(BytesIO(data), allow_pickle=False)
        return array if self._is_list else torch.from_numpy(array)

    def __iter__(self) -> Iterator[str]:
        return iter(self.raw)

    def __len__(self) -> int:
        return len(self.raw)


def from_record(record: ArrayRecord) -> Payload:
    return Payload({key: a.data for key, a in record.items() if key != _LEGACY_PLACEHOLDER})


def from_content(content: RecordDict, usual_key: str = "arrays") -> Payload:
    """The model in a message: under the usual key, else its first `ArrayRecord`."""
    records = content.array_records
    key = usual_key if usual_key in records else next(iter(records), None)
    return Payload({}) if key is None else from_record(records[key])


def from_parameters(
    parameters: Parameters, decode_other: Callable[[bytes], Any] | None = None
) -> Payload:
    return Payload({str(i): data for i, data in enumerate(parameters.tensors)}, decode_other)
