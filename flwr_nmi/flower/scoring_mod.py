"""The client mod that scores the local model, and how the server reads what it sends."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from flwr.app import Context, Message, RecordDict

from flwr_nmi.flower.client_name import PREFIX, CallNext, add_scalars, is_training, scalars_of
from flwr_nmi.flower.payload import from_content
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.monitor import DriftMonitor, internals_of
from flwr_nmi.records.reports import ClientScore
from flwr_nmi.records.serialization import from_data
from flwr_nmi.records.statuses import Status
from flwr_nmi.rounds.state import Header, scoring_fingerprint
from flwr_nmi.runtime.text import printable

Mod = Callable[[Message, Context, CallNext], Message]

_LAYER = f"{PREFIX}layer."
_SELF_REPORTED = ("status", "reason", *(signal.name for signal in SIGNALS))
_OTHER_SETUP = ClientScore(
    Status.INCOMPATIBLE,
    "it scored itself with other public data, layers or options, or with an older release; "
    "build the monitor for nmi_mod as the server's is built",
)

_NOTHING_TO_SCORE = ClientScore(
    Status.NOT_MEASURABLE, "nmi_mod saw no weights in the reply; list it after secaggplus_mod"
)


def nmi_mod(monitor: DriftMonitor) -> Mod:
    """Make a client mod that scores the local model against the incoming one.

    List it after `secaggplus_mod`, where the local weights are not yet masked. The server sees
    each client's scores in the clear.

    Parameters
    ----------
    monitor : DriftMonitor
        One with the server's model, public data and options.

    Returns
    -------
    Mod
        For the `mods` of a `ClientApp`. It adds only numbers and a status to the reply.

    Raises
    ------
    TypeError
        If `monitor` is no monitor, as when `nmi_mod` itself is listed among the mods.
    """
    if not isinstance(monitor, DriftMonitor):
        raise TypeError(
            "nmi_mod takes a DriftMonitor and returns the mod, as in mods=[nmi_mod(monitor)]; "
            f"got {type(monitor).__name__}"
        )

    monitor = monitor.for_clients()  # Ray pickles the mod for every message

    def score_locally(message: Message, context: Context, call_next: CallNext) -> Message:
        if not (is_training(message) and _is_due(monitor, message)):
            return call_next(message, context)
        received = from_content(message.content)  # before the app consumes it
        reply = call_next(message, context)
        if received and reply.has_content():
            # The cause stays in the client's own log: it may describe the client's machine.
            score = ClientScore(Status.FAILED, "nmi_mod failed on the client; see its log")
            with internals_of(monitor).guard("score the local model"):
                sent = from_content(reply.content)
                score = monitor.score(sent, received) if sent else _NOTHING_TO_SCORE
            add_score(reply.content, score, monitor.describe())
        return reply

    return score_locally


def _is_due(monitor: DriftMonitor, message: Message) -> bool:
    number = str(scalars_of(message.content).get("server-round", message.metadata.group_id))
    return not number.isdecimal() or monitor.is_due(int(number))


def add_score(content: RecordDict, score: ClientScore, header: Header) -> None:
    """Add a score to a reply. `header` describes the monitor that made it."""
    values = {name: getattr(score, name) for name in _SELF_REPORTED}
    fields = {name: value for name, value in values.items() if value is not None}
    fields["status"] = str(score.status)
    fields["setup"] = scoring_fingerprint(header)
    layers = {_LAYER + name: nmi for name, nmi in (score.layers or {}).items() if nmi is not None}
    add_scalars(content, {PREFIX + key: value for key, value in fields.items()} | layers)


def read_score(scalars: Mapping[str, Any], header: Header) -> ClientScore | None:
    """Return the score that a client sent, if any. It is checked like any other remote input."""
    if f"{PREFIX}status" not in scalars:
        return None
    fields = _under(PREFIX, scalars)
    layers = _under(_LAYER, scalars)
    if not _matches(header, fields.get("setup"), layers):
        return _OTHER_SETUP
    try:
        sent = {key: fields[key] for key in _SELF_REPORTED if key in fields}
        score = from_data(ClientScore, sent | {"layers": layers or None})
        if score.status is Status.OK and score.nmi is None:
            raise ValueError('"nmi" is missing')
    except ValueError as error:
        return ClientScore(Status.INCOMPATIBLE, f"the score that it sent is not valid ({error})")
    if score.status is Status.OK:
        return replace(score, reason=None)
    reason = printable(score.reason or "the client gave no reason")
    return replace(score, reason=reason, nmi=None, ami=None, cka=None, layers=None)


def _under(prefix: str, scalars: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries whose keys have this prefix, without it."""
    return {
        key.removeprefix(prefix): value for key, value in scalars.items() if key.startswith(prefix)
    }


def _matches(header: Header, setup: object, layers: Mapping[str, Any]) -> bool:
    is_same = setup == scoring_fingerprint(header)
    return is_same and layers.keys() <= set(header["settings"]["layers"])
