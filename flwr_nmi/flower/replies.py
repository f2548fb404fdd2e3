"""What a client sent: its serialized weights, or why there are none, in words."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, RecordDict
from flwr.common import Parameters
from numpy.typing import NDArray

from flwr_nmi.backend.payloads.reader import is_numbered
from flwr_nmi.records.reports import ClientScore
from flwr_nmi.records.statuses import Status
from flwr_nmi.runtime.text import cap_name, describe, printable

_LEGACY_PLACEHOLDER = "_empty"
TIMED_OUT = ClientScore(Status.FAILED, "no reply came before the round's timeout", is_silent=True)

_WRAPPED = re.compile(r"<class '(?:[\w.<>]*\.)?(\w+)'>:<'(.*)'>", re.DOTALL)
_RELAYED = re.compile(r"Message contains an Error \(reason: (.*)\)\. It originated", re.DOTALL)
_RAISED = re.compile(r"^[\w.]{0,200}(?:Error|Exception):", re.MULTILINE)
_ERROR_TYPE = re.compile(r"(?:[\w.]{0,200}\.)?(\w{0,60}(?:Error|Exception))(?:[:(]|$)")
# What the SuperLink says for an offline node, an expired message and an unfinished upload.
_UNAVAILABLE = re.compile(
    r"(?:^|\(reason: )((?:Error: (?:Node|(?:Reply )?Message) Unavailable"
    r"|Reply message objects are unavailable)[^)]*)"
)
_READ_CHARACTERS = 20_000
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
    """Do as `np.load`, which reads the header with `ast`.

    Python 3.11 cannot do that on two threads.

    The one that raises SystemError may be the app's, as Flower decodes arrays meanwhile.
    """
    if (header := _NPY_HEADER.match(data)) is None:
        raise ValueError("an array has a header that NumPy would not write for plain numbers")
    shape = [int(size) for size in re.findall(rb"\d+", header["shape"])]
    values = np.frombuffer(data, header["type"].decode(), math.prod(shape), header.end())
    return values.reshape(shape, order="F" if header["fortran"] == b"True" else "C").copy()


def from_record(record: ArrayRecord) -> Payload:
    return Payload({key: a.data for key, a in record.items() if key != _LEGACY_PLACEHOLDER})


def from_content(content: RecordDict, usual_key: str = "arrays") -> Payload:
    """Return the model in a message: under the usual key, else its first `ArrayRecord`."""
    records = content.array_records
    key = usual_key if usual_key in records else next(iter(records), None)
    return Payload({}) if key is None else from_record(records[key])


def from_parameters(
    parameters: Parameters, decode_other: Callable[[bytes], Any] | None = None
) -> Payload:
    return Payload({str(i): data for i, data in enumerate(parameters.tensors)}, decode_other)


@dataclass(frozen=True)
class Failure:
    """Why a client sent no weights.

    An error's `words` may quote the client's data. So they go to the console alone, and `score`,
    which goes into the log, holds no more than the error's type.
    """

    score: ClientScore
    words: str | None = None


def unreachable(reason: object) -> Failure:
    """Return the outcome for a node that the SuperLink answered for.

    The words are the SuperLink's own.
    """
    words = printable(f"no reply: {error_words(reason)}")
    return Failure(ClientScore(Status.FAILED, words, is_silent=True))


def from_exception(error: BaseException) -> Failure:
    """The legacy API wraps every error reply in an exception, the SuperLink's own included."""
    detail = error.args[0] if len(error.args) == 1 else error
    relayed = _RELAYED.match(str(error))
    reason = relayed[1] if relayed else getattr(detail, "reason", None)
    unavailable = _UNAVAILABLE.search(str(reason or detail))
    return unreachable(unavailable[1]) if unavailable else failure(reason or describe(error))


def failure(reason: object) -> Failure:
    words = error_words(reason)
    wrapped = _WRAPPED.fullmatch(str(reason).strip())
    named = _ERROR_TYPE.match(words)
    kind = named[1] if named else wrapped and wrapped[1]
    what = f"it raised {cap_name(kind)}" if kind else "an error reply"
    return Failure(ClientScore(Status.FAILED, what), words)


def error_words(reason: object) -> str:
    """Return an error's own words on one line, without Flower's wrapping or a traceback."""
    text = str(reason).strip()
    kind = ""
    if wrapped := _WRAPPED.fullmatch(text):
        kind = f"{wrapped[1]}: "
        text = wrapped[2]
    if "Traceback (most recent call last)" in text:
        text = text[-_READ_CHARACTERS:].strip()
        starts = [match.start() for match in _RAISED.finditer(text)]
        kind = ""
        text = text[starts[-1] :] if starts else text.rpartition("\n")[2]
    words = " ".join(f"{kind}{text[:_READ_CHARACTERS]}".split()).removesuffix(":")
    return printable(words or "it gave no reason")
