"""Clients that fail or fall silent, and rounds and runs that break."""

from collections.abc import Iterator
from dataclasses import replace

from flwr_nmi.findings.checks.replies import start_may_be_spoiled
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import AlertKind, Check, Evidence
from flwr_nmi.records.reports import ClientScore, RoundReport
from flwr_nmi.records.statuses import Status
from flwr_nmi.records.verdict import status_message
from flwr_nmi.runtime.text import sentence
from flwr_nmi.tracker import CERTAIN, Observation, Tracker

_DIVERGED = (Status.NON_FINITE, Status.COLLAPSED)


def observe_failures(now: Measurements, tracker: Tracker) -> list[Observation]:
    """Observe how the run has ended, whether the round broke, and which clients failed."""
    return [*observe_end(now.scores), *_of_the_round(now, tracker), *_of_clients(now, tracker)]


def observe_end(report: RoundReport) -> list[Observation]:
    """Observe a death of the run. One that goes on, or ends anew, has outlived any earlier."""
    alive = Observation(None, Check.END, ending="accepted")
    if not (report.end and report.has_died):
        return [alive]
    message = sentence(f"the run died of {report.end.reason}")
    evidence = (Evidence("uncaught exceptions", 1, 0),)
    return [alive, Observation(None, Check.END, CERTAIN, message=message, evidence=evidence)]


def _shared_mismatch(now: Measurements) -> ClientScore | None:
    """Return a client's score, if several replied and all failed to fit in the very same way."""
    scores = [score for name, score in now.scores.clients.items() if name in now.replies.offered]
    outcomes = {(score.status, score.reason) for score in scores}
    is_shared = len(scores) > 1 and len(outcomes) == 1
    return scores[0] if is_shared and scores[0].status is Status.INCOMPATIBLE else None


def _of_the_round(now: Measurements, tracker: Tracker) -> Iterator[Observation]:
    report = now.scores
    seen = Observation(None, Check.ROUND)
    if mismatch := _shared_mismatch(now):
        reason = mismatch.reason if now.settings.per_client else None
        yield from _status(tracker, report.round, seen, mismatch.status, reason)
    elif report.status.is_fault and not report.has_died:
        # Without a broken global model, the reason is a client's own words.
        is_ours = now.aggregate.problem or not now.replies.num_examples
        reason = report.reason if is_ours or now.settings.per_client else None
        yield from _status(tracker, report.round, seen, report.status, reason)
    elif now.aggregate.snapshot:
        yield seen


_MANY_SILENT = 1 / 3  # the share of the sampled clients whose silence is a problem at once
_LONG_SILENT = 3  # the turns in a row after which one client's silence is a problem


def _of_clients(now: Measurements, tracker: Tracker) -> Iterator[Observation]:
    report = now.scores
    replied = now.replies.offered & report.clients.keys()
    faulty = {name: score for name, score in report.clients.items() if score.status.is_fault}
    failed = {name for name, score in faulty.items() if score.status is Status.FAILED}
    yield from tracker.nothing_found(Check.REPLY, replied - failed)
    yield from tracker.nothing_found(Check.WEIGHTS, replied - faulty.keys())
    silent = sum(score.is_silent for score in faulty.values())
    are_few = silent < _MANY_SILENT * len(report.clients)
    # A client is not blamed for diverging if most did, or if the model it got may be spoiled.
    are_most = 2 * sum(score.status in _DIVERGED for score in faulty.values()) > len(replied)
    may_follow = are_most or start_may_be_spoiled(now, tracker)
    share_a_mismatch = _shared_mismatch(now) is not None
    for name, score in faulty.items():
        if share_a_mismatch and score.status is Status.INCOMPATIBLE:
            continue  # that is told once, of the round
        has_diverged = score.status in _DIVERGED
        seen = Observation(
            name,
            Check.REPLY if score.status is Status.FAILED else Check.WEIGHTS,
            kind=AlertKind.CLIENT_FAILED,
            cause=Cause.DIVERGED if has_diverged else None,
            confirmed=not (has_diverged and may_follow),
            turns_to_open=_LONG_SILENT if score.is_silent and are_few else 1,
        )
        yield from _status(tracker, report.round, seen, score.status, score.reason)


def _status(
    tracker: Tracker, number: int, seen: Observation, status: Status, reason: str | None
) -> Iterator[Observation]:
    """Observe a status. If it is another than the last, its problem takes that one's place."""
    track = tracker.get(seen.client, seen.check)
    if track and track.last.status is not status:
        yield Observation(seen.client, seen.check)
        track = None
    since = track.since if track else number
    turns = track.turns + 1 if track else 1
    seen = replace(seen, status=status, message=status_message(seen.client, status, since, reason))
    evidence = (Evidence(f"{status} rounds in a row", turns, 0),)
    yield replace(seen, level=CERTAIN, evidence=evidence, turns_to_close=1)
