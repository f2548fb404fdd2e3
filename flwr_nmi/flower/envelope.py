"""The scalars that the client mods add to a reply, and how the server reads them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flwr.app import ConfigRecord, RecordDict

from flwr_nmi.log.codec import decode_client, encode
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.records import ClientScore, Status, band
from flwr_nmi.state import Header, scoring_fingerprint
from flwr_nmi.text import printable

NAME_KEY = "client-name"

_RECORD = "flwr-nmi"
_LEGACY_RECORD = "fitres.metrics"
_PREFIX = "flwr-nmi."
_LAYER = f"{_PREFIX}layer."
_NAMED_BY_MOD = f"{_PREFIX}named"
_SELF_REPORTED = ("status", "reason", *(signal.name for signal in SIGNALS))
_OTHER_SETUP = ClientScore(
    Status.INCOMPATIBLE,
    "it scored itself with other public data, layers or options; "
    "build the monitor for nmi_mod as the server's is built",
)


def scalars_of(content: RecordDict) -> dict[str, Any]:
    """Every entry of a message's `ConfigRecord`s."""
    return {key: value for r in content.config_records.values() for key, value in r.items()}


def add_name(content: RecordDict, name: str) -> None:
    if NAME_KEY not in scalars_of(content):
        _add(content, {NAME_KEY: name, _NAMED_BY_MOD: True})


def add_score(content: RecordDict, score: ClientScore, header: Header | None = None) -> None:
    """`header` describes the monitor that made the score."""
    fields = encode(replace(score, layers=None, band=None)) | {"status": str(score.status)}
    fields |= {"setup": scoring_fingerprint(header)} if header else {}
    layers = {_LAYER + name: v for name, v in (score.layers or {}).items() if v is not None}
    _add(content, {_PREFIX + key: value for key, value in fields.items()} | layers)


def read_score(
    scalars: Mapping[str, Any], thresholds: Sequence[float], header: Header | None = None
) -> ClientScore | None:
    """The score that a client sent, if any. It is checked like any other remote input."""
    if f"{_PREFIX}status" not in scalars:
        return None
    fields = {key.removeprefix(_PREFIX): v for key, v in scalars.items() if key.startswith(_PREFIX)}
    layers = {k.removeprefix(_LAYER): v for k, v in scalars.items() if k.startswith(_LAYER)}
    if header and not _is_like(header, fields.get("setup"), layers):
        return _OTHER_SETUP
    try:
        sent = {key: fields[key] for key in _SELF_REPORTED if key in fields}
        score = decode_client(sent | {"layers": layers or None})
        if score.status is Status.OK and score.nmi is None:
            raise ValueError('"nmi" is missing')
    except ValueError as error:
        return ClientScore(Status.INCOMPATIBLE, f"the score that it sent is not valid ({error})")
    if score.status is Status.OK and score.nmi is not None:
        return replace(score, reason=None, band=band(score.nmi, thresholds))
    reason = printable(score.reason or "the client gave no reason")
    return replace(score, reason=reason, nmi=None, ami=None, cka=None, layers=None)


def _is_like(header: Header, setup: object, layers: Mapping[str, Any]) -> bool:
    """A mod of the first release sends no fingerprint, and is taken at its word."""
    is_same = setup is None or setup == scoring_fingerprint(header)
    return is_same and layers.keys() <= set(header["settings"]["layers"])


def without_ours(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Legacy fit metrics as they were before the mods added to them."""
    added_name = NAME_KEY if _NAMED_BY_MOD in metrics else None
    return {k: v for k, v in metrics.items() if not k.startswith(_PREFIX) and k != added_name}


def _add(content: RecordDict, scalars: dict[str, Any]) -> None:
    # Of a legacy reply's records, only the fit metrics reach the strategy.
    key = _LEGACY_RECORD if _LEGACY_RECORD in content.config_records else _RECORD
    content[key] = ConfigRecord({**content.config_records.get(key, {}), **scalars})
