"""Move a client's past to a new name."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from flwr_nmi.findings.client_table import ClientTable
from flwr_nmi.findings.evaluations import EvaluationMemory
from flwr_nmi.findings.memories import Memories
from flwr_nmi.rounds.state import MonitorState
from flwr_nmi.tracker import Tracker

Value = TypeVar("Value")


def with_new_name(state: MonitorState, old: str, new: str) -> MonitorState:
    """Return the state with all that is known of the client `old` under the name `new`."""

    def listed(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(new if name == old else name for name in names)

    def keyed(by_name: Mapping[str, Value]) -> dict[str, Value]:
        return dict(zip(listed(by_name), by_name.values(), strict=True))

    def in_tables(memory: Any) -> Any:
        if isinstance(memory, ClientTable):
            return replace(memory, names=listed(memory.names))
        if not is_dataclass(memory) or isinstance(memory, type):
            return memory
        parts = {part.name: in_tables(getattr(memory, part.name)) for part in fields(memory)}
        return replace(memory, **parts)

    memories: Memories = in_tables(state.memories)
    attendance = memories.attendance
    evaluations = memories.evaluations
    memories = replace(
        memories,
        attendance=replace(attendance, evaluated=listed(attendance.evaluated)),
        behaviour=replace(memories.behaviour, accepted=listed(memories.behaviour.accepted)),
        evaluations=EvaluationMemory(keyed(evaluations.clients), keyed(evaluations.served_worst)),
    )
    tracks = tuple(
        replace(track, last=replace(track.last, client=new)) if track.last.client == old else track
        for track in state.tracker.tracks
    )
    return replace(
        state,
        turns=keyed(state.turns),
        quarantined=listed(state.quarantined),
        tracker=Tracker(tracks),
        memories=memories,
        recent=replace(state.recent, replies=keyed(state.recent.replies)),
    )
