"""The score that `nmi_mod` adds to a reply, and how the server reads it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flwr.app import RecordDict

from flwr_nmi.flower.client_name import PREFIX, add_scalars
from flwr_nmi.jsonable import from_data, stated_fields
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.records import ClientScore, Status, band
from flwr_nmi.state import Header, scoring_fingerprint
from flwr_nmi.text import printable

_LAYER = f"{PREFIX}layer."
_SELF_REPORTED = ("status", "reason", *(signal.name for signal in SIGNALS))
_OTHER_SETUP = ClientScore(
    Status.INCOMPATIBLE,
    "it scored itself with other public data, layers or options; "
    "build the monitor for nmi_mod as the server's is built",
)


def add_score(content: RecordDict, score: ClientScore, header: Header | None = None) -> None:
    """`header` describes the monitor that made the score."""
    fields = stated_fields(replace(score, layers=None, band=None)) | {"status": str(score.status)}
    fields |= {"setup": scoring_fingerprint(header)} if header else {}
    layers = {_LAYER + name: v for name, v in (score.layers or {}).items() if v is not None}
    add_scalars(content, {PREFIX + key: value for key, value in fields.items()} | layers)


def read_score(
    scalars: Mapping[str, Any], thresholds: Sequence[float], header: Header | None = None
) -> ClientScore | None:
    """The score that a client sent, if any. It is checked like any other remote input."""
    if f"{PREFIX}status" not in scalars:
        return None
    fields = {key.removeprefix(PREFIX): v for key, v in scalars.items() if key.startswith(PREFIX)}
    layers = {k.removeprefix(_LAYER): v for k, v in scalars.items() if k.startswith(_LAYER)}
    if header and not _matches(header, fields.get("setup"), layers):
        return _OTHER_SETUP
    try:
        sent = {key: fields[key] for key in _SELF_REPORTED if key in fields}
        score = from_data(ClientScore, sent | {"layers": layers or None})
        if score.status is Status.OK and score.nmi is None:
            raise ValueError('"nmi" is missing')
    except ValueError as error:
        return ClientScore(Status.INCOMPATIBLE, f"the score that it sent is not valid ({error})")
    if score.status is Status.OK and score.nmi is not None:
        return replace(score, reason=None, band=band(score.nmi, thresholds))
    reason = printable(score.reason or "the client gave no reason")
    return replace(score, reason=reason, nmi=None, ami=None, cka=None, layers=None)


def _matches(header: Header, setup: object, layers: Mapping[str, Any]) -> bool:
    """A mod of the first release sends no fingerprint, and is trusted to match."""
    is_same = setup is None or setup == scoring_fingerprint(header)
    return is_same and layers.keys() <= set(header["settings"]["layers"])
