"""A round's replies in a form that is the same for both of Flower's APIs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from flwr.app import Metadata

from flwr_nmi.flower.client_name import NAME_KEY
from flwr_nmi.flower.errors import TIMED_OUT
from flwr_nmi.flower.payload import Payload
from flwr_nmi.records.reports import ClientScore
from flwr_nmi.records.statuses import Status
from flwr_nmi.rounds.names import Presence
from flwr_nmi.runtime.text import printable


@dataclass(frozen=True)
class Reply:
    """One client's reply: its weights, or why there are none to score."""

    node: str
    outcome: Payload | ClientScore
    num_examples: Any = None
    scalars: Mapping[str, Any] = field(default_factory=dict)
    is_silence: bool = False  # the node itself said nothing
    metrics: Mapping[str, Any] = field(default_factory=dict)
    error_words: str | None = None  # for the console alone
    is_summed: bool = False  # secure aggregation has put the sum in place of its weights


@dataclass(frozen=True)
class OpenRound:
    """A round that is configured, and not yet aggregated."""

    number: int
    sampled: frozenset[str]
    presence: Presence
    headers: Sequence[Metadata]  # of the messages that were sent, which get their ids later


def with_silences(replies: Sequence[Reply], opened: OpenRound | None) -> list[Reply]:
    """Add a reply for each sampled node that sent none, and put them all in a fixed order."""
    missing = opened.sampled - {reply.node for reply in replies} if opened else ()
    silences = [Reply(node, TIMED_OUT, is_silence=True) for node in missing]
    # Replies arrive in any order, and the order breaks ties between clients.
    return sorted(
        [*replies, *silences], key=lambda reply: (str(reply.scalars.get(NAME_KEY)), reply.node)
    )


def claimed_names(replies: Sequence[Reply]) -> dict[str, object]:
    return {reply.node: reply.scalars.get(NAME_KEY) for reply in replies}


def with_odd_ones_marked(replies: Mapping[str, Reply]) -> dict[str, Reply]:
    """Mark each reply whose keys differ from most replies', as strategies need the same in all.

    The monitor itself finds wrong shapes.
    """
    keys = {
        name: {
            *map("the array {!r}".format, reply.outcome),
            *map("the metric {!r}".format, reply.metrics),
        }
        for name, reply in replies.items()
        if isinstance(reply.outcome, Payload)
    }
    counts = Counter(key for own in keys.values() for key in own)
    usual = {key for key, count in counts.items() if 2 * count > len(keys)}
    marked = dict(replies)
    for name, own in keys.items():
        lacking = [f"lacks {key}" for key in usual - own]
        extra = [f"has {key}" for key in own if 2 * counts[key] < len(keys)]
        if differences := lacking + extra:
            reason = printable(f"unlike most replies, it {min(differences)}")
            marked[name] = replace(replies[name], outcome=ClientScore(Status.INCOMPATIBLE, reason))
    return marked
