"""Tell a client that has left from one whose turn has not come."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.findings.alerts.baselines import LIMITS
from flwr_nmi.findings.client_table import ClientTable


@dataclass(frozen=True)
class Attendance:
    """A turn is a round in which a client takes part. `gap` is the usual rounds between two."""

    rounds: int = 0
    gap: float = 1.0
    clients: ClientTable = field(default_factory=ClientTable)

    def after(self, present: Sequence[str]) -> "Attendance":
        rounds, returns = self.rounds + 1, self.clients.turns_of(present)
        gaps = np.where(returns > 0, rounds - self.clients.last_seen_of(present), 0)
        own = self.clients.recall("gap", present)
        own = own + (gaps - own) / np.clip(returns, 1, th.GAPS_AVERAGED)
        latest = float(gaps[returns > 0].mean()) if returns.any() else self.gap
        clients = self.clients.written(rounds, present, LIMITS, gap=own.astype(np.float32))
        return Attendance(rounds, self.gap + (latest - self.gap) / th.GAPS_AVERAGED, clients)

    def who_left(self, names: Sequence[str]) -> list[str]:
        usual = np.maximum(self.clients.recall("gap", names), self.gap)
        has_left = self.rounds - self.clients.last_seen_of(names) >= th.GAPS_AWAY * usual
        return [name for name, left in zip(names, has_left, strict=True) if left]
