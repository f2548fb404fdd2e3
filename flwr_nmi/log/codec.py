"""Records to JSON values and back. The way back trusts nothing."""

import json
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from flwr_nmi.causes import Cause
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.records import Alert, AlertKind, Band, ClientScore, Health, RoundReport, Status

FORMAT = "flwr-nmi-log"
VERSION = 1

Check = Callable[[Any], Any]


def to_line(value: Any) -> bytes:
    """Strict JSON in ASCII. Fields that say nothing are left out."""
    return (
        json.dumps(value, allow_nan=False, separators=(",", ":"), default=encode).encode() + b"\n"
    )


def encode(record: Any) -> dict[str, Any]:
    if not is_dataclass(record):
        raise TypeError(f"{type(record).__name__} cannot be written to the log")
    values = ((field.name, getattr(record, field.name)) for field in fields(record))
    return {
        name: value
        for name, value in values
        if not (value is None or value is False or (value == () and name != "alerts"))
    }


def decode_round(value: Any) -> RoundReport:
    """Raises `ValueError` for anything but a round."""
    return RoundReport(**_checked(value, _ROUND, "round", "status"))


def decode_client(value: Any) -> ClientScore:
    """Raises `ValueError` for anything but a client's score."""
    return ClientScore(**_checked(value, _CLIENT, "status"))


def _checked(value: Any, checks: Mapping[str, Check], *required: str) -> dict[str, Any]:
    """Unknown keys are passed over, so that a format version can gain optional ones."""
    result = {}
    for key, item in _object(value).items():
        if key in checks and item is not None:
            try:
                result[key] = checks[key](item)
            except (KeyError, TypeError, ValueError) as error:
                detail = error if isinstance(item, dict | list) else "a value of the wrong kind"
                raise ValueError(f'"{key}": {detail}') from None
    for key in required:
        if key not in result:
            raise ValueError(f'"{key}" is missing')
    return result


def _of_type(kind: type) -> Check:
    def check(value: Any) -> Any:
        if type(value) is not kind:
            raise ValueError(f"expected {kind.__name__}, found {type(value).__name__}")
        return value

    return check


def _between(low: float, high: float, kinds: tuple[type, ...] = (float, int)) -> Check:
    def check(value: Any) -> Any:
        if type(value) not in kinds or not low <= value <= high:
            raise ValueError(f"expected a number from {low} to {high}")
        return value

    return check


def _one_of(enum: Any) -> Check:
    return {str(member): member for member in enum}.__getitem__


def _each(check: Check) -> Check:
    return lambda value: {key: check(item) for key, item in _object(value).items()}


def _tuple_of(check: Check) -> Check:
    return lambda value: tuple(map(check, _of_type(list)(value)))


def _alert(value: Any) -> Alert:
    found = _checked(value, _ALERT, "kind", "message")
    return Alert(client=found.pop("client", None), **found)


def _pair(value: Any) -> tuple[int, int]:
    first, second = _tuple_of(_count)(value)
    return first, second


_object, _text = _of_type(dict), _of_type(str)
_share, _size, _count = _between(0, 1), _between(0, 1e300), _between(0, 2**63, (int,))
_round_number = _between(-(2**53), 2**53, (int,))
_names = _tuple_of(_text)
_layers = _each(lambda value: None if value is None else _share(value))

_ALERT = {
    "kind": _one_of(AlertKind),
    "client": _text,
    "message": _text,
    "cause": _one_of(Cause),
    "classes": _tuple_of(_pair),
    "cost": _between(-1, 1),
}
_SHARED = {
    "status": _one_of(Status),
    "reason": _text,
    "nmi": _share,
    "band": _one_of(Band),
    "layers": _layers,
}
_SIGNALS = {signal.name: _between(*signal.bounds) for signal in SIGNALS}
_CLIENT = _SHARED | _SIGNALS | {"num_examples": _count, "skew": _share}
_CLIENT["label_mix"] = _tuple_of(_share)
_ROUND = _SHARED | {
    "round": _round_number,
    "calibrated_band": _one_of(Band),
    "calibration_reason": _text,
    "nmi_min": _share,
    "nmi_max": _share,
    "nmi_std": _share,
    "nmi_weighted": _between(0, 1 + 1e-9),
    "global_nmi": _share,
    "reference": _text,
    "counts": _each(_count),
    "seconds": _size,
    "calibration_seconds": _size,
    "alerts": _tuple_of(_alert),
    "ongoing": _each(_round_number),
    "clients": _each(decode_client),
    "health": _one_of(Health),
    "health_reason": _text,
    "self_scored": _names,
    "restarted": _of_type(bool),
    "skew": _share,
    "skew_band": _one_of(Band),
    "skew_reason": _text,
    "groups": _tuple_of(_names),
    "accuracy": _share,
    "loss": _size,
    "damage": _text,
    "unjudged": _text,
    "open_alerts": _count,
    "recovered": _names,
    "departed": _names,
    "quarantined": _names,
    "returned": _names,
    "quarantine_reason": _text,
    "quarantine_is_on": _of_type(bool),
}
