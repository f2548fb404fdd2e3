"""Tell a client that has left from one whose turn has not come."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from flwr_nmi.findings.client_table import ALL_CLIENTS, ClientTable
from flwr_nmi.tracker import Observation, Tracker

_GAPS_AWAY = 5  # times its usual gap away, and a client has left: by chance once in 150 times
_GAPS_AVERAGED = 5  # the last gaps between a client's turns that give its usual one


@dataclass(frozen=True)
class Attendance:
    """When each client has taken part. `gap` is the usual rounds between two turns.

    The clients that `evaluated` the last round's model count as present in the next round.
    """

    rounds: int = 0
    gap: float = 1.0
    clients: ClientTable = field(default_factory=ClientTable)
    evaluated: tuple[str, ...] = ()

    def after(self, sampled: Iterable[str]) -> "Attendance":
        """Return the attendance after a round in which these clients were `sampled`."""
        present = list(dict.fromkeys([*sampled, *self.evaluated]))
        rounds = self.rounds + 1
        returns = self.clients.turns_of(present)
        gaps = np.where(returns > 0, rounds - self.clients.last_seen_of(present), 0)
        own = self.clients.recall("gap", present)
        own = own + (gaps - own) / np.clip(returns, 1, _GAPS_AVERAGED)
        latest = float(gaps[returns > 0].mean()) if returns.any() else self.gap
        clients = self.clients.with_rows(rounds, present, ALL_CLIENTS, gap=own.astype(np.float32))
        return Attendance(rounds, self.gap + (latest - self.gap) / _GAPS_AVERAGED, clients)

    def has_left(self, name: str) -> bool:
        usual = max(self.clients.recall("gap", [name])[0], self.gap)
        return bool(self.rounds - self.clients.last_seen_of([name])[0] >= _GAPS_AWAY * usual)


def observe_departures(attendance: Attendance, tracker: Tracker) -> list[Observation]:
    """Return what closes the problems of the clients that have left."""
    return [
        Observation(name, track.last.check, ending="departed")
        for track in tracker.tracks
        if (name := track.last.client) is not None and attendance.has_left(name)
    ]
