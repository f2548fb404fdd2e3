"""The client mod that scores the local model. It works with both Flower APIs."""

from collections.abc import Callable

from flwr.app import Context, Message

from flwr_nmi.flower.client_name import CallNext, is_training, scalars_of
from flwr_nmi.flower.envelope import add_score
from flwr_nmi.flower.payloads import from_content
from flwr_nmi.monitor import DriftMonitor
from flwr_nmi.records import ClientScore, Status

Mod = Callable[[Message, Context, CallNext], Message]


def nmi_mod(monitor: DriftMonitor) -> Mod:
    """A mod that scores the local model against the incoming one, and sends scalars only.

    List it after `secaggplus_mod`, where the local weights are not yet masked. The scalars
    themselves are never masked. Give `monitor` the server's model, public data and options.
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
            with monitor.guard("score the local model"):
                sent = from_content(reply.content)
                score = monitor.score(sent, received) if sent else _NOTHING_TO_SCORE
            add_score(reply.content, score, monitor.describe())
        return reply

    return score_locally


_NOTHING_TO_SCORE = ClientScore(
    Status.NOT_MEASURABLE, "nmi_mod saw no weights in the reply; list it after secaggplus_mod"
)


def _is_due(monitor: DriftMonitor, message: Message) -> bool:
    number = str(scalars_of(message.content).get("server-round", message.metadata.group_id))
    return not number.isdecimal() or monitor.is_due(int(number))
