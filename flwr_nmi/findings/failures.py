"""Clients that fail, fall silent or leave, and rounds and runs that break."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.findings.client_table import ALL_CLIENTS, ClientTable
from flwr_nmi.findings.finding import Finding, NoMemory, Observed
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.reports import AlertKind, Check, Evidence, RoundReport, Status
from flwr_nmi.records.verdict import status_message
from flwr_nmi.runtime.text import sentence
from flwr_nmi.tracker import CERTAIN, Observation, Tracker

_DIVERGED = (Status.NON_FINITE, Status.COLLAPSED)


@dataclass(frozen=True)
class Attendance:
    """`gap` is the usual rounds between two of a client's turns.

    The clients that `evaluated` the last round's model count as present in the next round.
    """

    rounds: int = 0
    gap: float = 1.0
    clients: ClientTable = field(default_factory=ClientTable)
    evaluated: tuple[str, ...] = ()

    def after(self, present: Sequence[str]) -> "Attendance":
        rounds, returns = self.rounds + 1, self.clients.turns_of(present)
        gaps = np.where(returns > 0, rounds - self.clients.last_seen_of(present), 0)
        own = self.clients.recall("gap", present)
        own = own + (gaps - own) / np.clip(returns, 1, th.GAPS_AVERAGED)
        latest = float(gaps[returns > 0].mean()) if returns.any() else self.gap
        clients = self.clients.written(rounds, present, ALL_CLIENTS, gap=own.astype(np.float32))
        return Attendance(rounds, self.gap + (latest - self.gap) / th.GAPS_AVERAGED, clients)

    def has_left(self, name: str) -> bool:
        usual = max(self.clients.recall("gap", [name])[0], self.gap)
        return bool(self.rounds - self.clients.last_seen_of([name])[0] >= th.GAPS_AWAY * usual)


def take_attendance(
    memory: Attendance, tracker: Tracker, report: RoundReport
) -> Observed[Attendance]:
    """Tell a client that has left from one whose turn has not come."""
    if not report.clients:
        return memory, report, []
    memory = memory.after(list(dict.fromkeys([*report.clients, *memory.evaluated])))
    departures = [
        Observation(name, track.last.check, ending="departed")
        for track in tracker.tracks
        if (name := track.last.client) is not None and memory.has_left(name)
    ]
    return memory, report, departures


def find_failures(memory: NoMemory, now: Measurements, report: RoundReport) -> Observed[NoMemory]:
    found = [*observe_end(report), *_of_the_round(now, report), *_of_clients(now, report)]
    return memory, report, found


def observe_end(report: RoundReport) -> list[Observation]:
    """A run that goes on, or ends anew, has outlived any earlier death."""
    alive = Observation(None, Check.END, ending="accepted")
    if not (report.end and report.has_died):
        return [alive]
    message = sentence(f"the run died of {report.end.reason}")
    evidence = (Evidence("uncaught exceptions", 1, 0),)
    return [alive, Observation(None, Check.END, CERTAIN, message=message, evidence=evidence)]


def _of_the_round(now: Measurements, report: RoundReport) -> Iterator[Observation]:
    if report.status.is_fault and not report.has_died:
        # Without a broken global model, the reason is a client's own words.
        is_ours = now.aggregate.problem or not now.replies.num_examples
        reason = report.reason if is_ours or now.settings.per_client else None
        yield from _status(now, Observation(None, Check.ROUND), report.status, reason)
    elif now.aggregate.snapshot:
        yield Observation(None, Check.ROUND)


def _of_clients(now: Measurements, report: RoundReport) -> Iterator[Observation]:
    tracker, replied = now.tracker, now.replies.offered & report.clients.keys()
    faulty = {name: score for name, score in report.clients.items() if score.status.is_fault}
    yield from tracker.nothing_found(
        Check.REPLY, {n for n in replied if report.clients[n].status is not Status.FAILED}
    )
    yield from tracker.nothing_found(Check.WEIGHTS, replied - faulty.keys())
    are_few = sum(s.is_silent for s in faulty.values()) < th.MANY_SILENT * len(report.clients)
    # A client is not blamed for diverging if most did, or if the model it got may be spoiled.
    are_most = 2 * sum(score.status in _DIVERGED for score in faulty.values()) > len(replied)
    may_follow = are_most or now.start_may_be_spoiled
    for name, score in faulty.items():
        has_diverged = score.status in _DIVERGED
        seen = Observation(
            name,
            Check.REPLY if score.status is Status.FAILED else Check.WEIGHTS,
            kind=AlertKind.CLIENT_FAILED,
            cause=Cause.DIVERGED if has_diverged else None,
            confirmed=not (has_diverged and may_follow),
            turns_to_open=th.LONG_SILENT if score.is_silent and are_few else 1,
        )
        yield from _status(now, seen, score.status, score.reason)


def _status(
    now: Measurements, seen: Observation, status: Status, reason: str | None
) -> Iterator[Observation]:
    """Another status than the last is another problem, which takes that one's place."""
    track = now.tracker.get(seen.client, seen.check)
    if track and track.last.status is not status:
        yield Observation(seen.client, seen.check)
        track = None
    since, turns = (track.since, track.turns + 1) if track else (now.replies.round, 1)
    seen = replace(seen, status=status, message=status_message(seen.client, status, since, reason))
    evidence = (Evidence(f"{status} rounds in a row", turns, 0),)
    yield replace(seen, level=CERTAIN, evidence=evidence, turns_to_close=1)


ATTENDANCE: Finding[Attendance] = Finding(
    "attendance",
    "see who has left",
    Attendance,
    lambda memory, now, report: take_attendance(memory, now.tracker, report),
    before_aggregation=True,
    after_evaluation=lambda memory, _, report: (
        replace(memory, evaluated=tuple(report.evaluations)),
        report,
        [],
    ),
)
FAILURES = Finding("failures", "look for failures", NoMemory, find_failures, decides_health=True)
