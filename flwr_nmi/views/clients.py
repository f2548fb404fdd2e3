"""Each client's history across the rounds of a log."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from flwr_nmi.records import Alert, ClientScore, RoundReport, Status

RECENT_ROUNDS = 5


@dataclass
class ClientHistory:
    """`trouble` is what is wrong with the client now, and `since` the round it began in."""

    name: str
    turns: list[tuple[int, ClientScore]] = field(default_factory=list)
    trouble: str | None = None
    since: int | None = None

    @property
    def last(self) -> ClientScore:
        return self.turns[-1][1]

    @property
    def mean(self) -> float | None:
        values = [score.nmi for _, score in self.turns if score.nmi is not None]
        return fmean(values) if values else None


def client_stories(rounds: Sequence[RoundReport]) -> list[ClientHistory]:
    """Clients in trouble first, then the others from the lowest latest score up."""
    histories: dict[str, ClientHistory] = {}
    for report in rounds:
        for name, score in report.clients.items():
            if name not in histories:
                histories[name] = ClientHistory(name)
            histories[name].turns.append((report.round, score))
    latest_alerts = {alert.client: alert for _, alert in all_alerts(rounds)}
    ongoing = next((report.ongoing for report in reversed(rounds) if report.clients), {})
    recent = {report.round for report in rounds[-RECENT_ROUNDS:]}
    for history in histories.values():
        # An old error reply is no news, and its node may have gained a name since.
        is_stale = history.last.status is Status.FAILED and history.turns[-1][0] not in recent
        if history.name in ongoing and history.name in latest_alerts:
            history.trouble, history.since = latest_alerts[history.name].kind, ongoing[history.name]
        elif history.last.status.is_fault and not is_stale:
            history.trouble, history.since = history.last.status, _unbroken_since(history)
    return sorted(histories.values(), key=_most_urgent_first)


def all_alerts(rounds: Sequence[RoundReport]) -> list[tuple[int, Alert]]:
    return [(report.round, alert) for report in rounds for alert in report.alerts]


def lowest_first(report: RoundReport) -> list[tuple[str, ClientScore]]:
    return sorted(report.clients.items(), key=lambda item: (_low_first(item[1]), item[0]))


def _most_urgent_first(history: ClientHistory) -> tuple[bool, bool, float, str]:
    only_failed = history.last.status is Status.FAILED
    return not history.trouble, only_failed, _low_first(history.last), history.name


def _low_first(score: ClientScore) -> float:
    if score.nmi is not None:
        return score.nmi
    return -math.inf if score.status.is_fault else math.inf


def _unbroken_since(history: ClientHistory) -> int:
    since = history.turns[-1][0]
    for number, score in reversed(history.turns):
        if score.status is not history.last.status:
            break
        since = number
    return since
