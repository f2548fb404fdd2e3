"""The scalars that the client mods add to a reply, and how the server reads them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flwr.app import ConfigRecord, RecordDict

from flwr_nmi.log.codec import decode_client, encode
from flwr_nmi.records import ClientScore, Status, band
from flwr_nmi.text import printable, show_name

NAME_KEY = "client-name"

_RECORD = "flwr-nmi"
_LEGACY_RECORD = "fitres.metrics"
_PREFIX = "flwr-nmi."
_LAYER = f"{_PREFIX}layer."
_NAMED_BY_MOD = f"{_PREFIX}named"


def scalars_of(content: RecordDict) -> dict[str, Any]:
    """Every entry of a message's `ConfigRecord`s."""
    return {key: value for r in content.config_records.values() for key, value in r.items()}


def add_name(content: RecordDict, name: str) -> None:
    if NAME_KEY not in scalars_of(content):
        _add(content, {NAME_KEY: name, _NAMED_BY_MOD: True})


def add_score(content: RecordDict, score: ClientScore) -> None:
    fields = encode(replace(score, layers=None, band=None)) | {"status": str(score.status)}
    layers = {_LAYER + name: v for name, v in (score.layers or {}).items() if v is not None}
    _add(content, {_PREFIX + key: value for key, value in fields.items()} | layers)


def read_score(scalars: Mapping[str, Any], thresholds: Sequence[float]) -> ClientScore | None:
    """The score that a client sent, if any. It is checked like any other remote input."""
    fields = {key.removeprefix(_PREFIX): v for key, v in scalars.items() if key.startswith(_PREFIX)}
    if "status" not in fields:
        return None
    layers = {
        show_name(k.removeprefix(_LAYER)): v for k, v in scalars.items() if k.startswith(_LAYER)
    }
    try:
        score = decode_client(fields | {"layers": layers or None})
        if score.status is Status.NOT_MEASURABLE and score.is_measured:
            return replace(score, reason=printable(score.reason or ""), nmi=None, band=None)
        if score.status is not Status.OK:
            return ClientScore(score.status, printable(score.reason or "the client gave no reason"))
        if score.nmi is None:
            raise ValueError('"nmi" is missing')
    except ValueError as error:
        return ClientScore(Status.INCOMPATIBLE, f"the score that it sent is not valid ({error})")
    return replace(score, reason=None, band=band(score.nmi, thresholds))


def without_ours(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Legacy fit metrics as they were before the mods added to them."""
    added_name = NAME_KEY if _NAMED_BY_MOD in metrics else None
    return {k: v for k, v in metrics.items() if not k.startswith(_PREFIX) and k != added_name}


def _add(content: RecordDict, scalars: dict[str, Any]) -> None:
    # Of a legacy reply's records, only the fit metrics reach the strategy.
    key = _LEGACY_RECORD if _LEGACY_RECORD in content.config_records else _RECORD
    content[key] = ConfigRecord({**content.config_records.get(key, {}), **scalars})
