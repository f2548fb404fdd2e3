"""The client mod that sends a name. It imports Flower alone, so a client needs nothing else."""

from collections.abc import Callable, Mapping
from typing import Any

from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict

CallNext = Callable[[Message, Context], Message]

NAME_KEY = "client-name"
PREFIX = "flwr-nmi."  # of every other key that the mods add to a reply

_NAMED_BY_MOD = f"{PREFIX}named"
_RECORD = "flwr-nmi"
_LEGACY_RECORD = "fitres.metrics"


def client_name_mod(message: Message, context: Context, call_next: CallNext) -> Message:
    """Send the client's name with its replies. List this among the `mods` of a `ClientApp`.

    The name is `client-name` from the node config, or else "partition-" and the partition id.

    Parameters
    ----------
    message, context, call_next
        What Flower passes to any mod.

    Returns
    -------
    Message
        The client's reply, with the name added.
    """
    reply = call_next(message, context)
    config = context.node_config
    name = config.get(NAME_KEY)
    if name is None and "partition-id" in config:
        name = f"partition-{config['partition-id']}"
    is_wanted = name is not None and is_training(message) and reply.has_content()
    if is_wanted and NAME_KEY not in scalars_of(reply.content):
        add_scalars(reply.content, {NAME_KEY: str(name), _NAMED_BY_MOD: True})
    return reply


def is_training(message: Message) -> bool:
    return message.metadata.message_type.partition(".")[0] == MessageType.TRAIN


def scalars_of(content: RecordDict) -> dict[str, Any]:
    """Return every entry of a message's `ConfigRecord`s."""
    records = content.config_records.values()
    return {key: value for record in records for key, value in record.items()}


def add_scalars(content: RecordDict, scalars: Mapping[str, Any]) -> None:
    """Add entries to a reply, in a record that reaches the strategy in either API."""
    # Of a legacy reply's records, only the fit metrics reach the strategy.
    key = _LEGACY_RECORD if _LEGACY_RECORD in content.config_records else _RECORD
    content[key] = ConfigRecord({**content.config_records.get(key, {}), **scalars})


def without_added_scalars(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Return legacy fit metrics as they were before the mods added to them."""
    added_name = NAME_KEY if _NAMED_BY_MOD in metrics else None
    return {
        key: value
        for key, value in metrics.items()
        if not key.startswith(PREFIX) and key != added_name
    }
