"""What happened in a run, round by round."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from flwr_nmi.records.problems import Alert, AlertKind
from flwr_nmi.records.reports import WITHHELD, RoundReport
from flwr_nmi.runtime.text import printable, sentence, show_name
from flwr_nmi.views.phrases import MODEL_WAS_RESET

EventKind = Literal[
    "alert",
    "recovery",
    "quarantine",
    "return",
    "departure",
    "damage",
    "restart",
    "band change",
    "suspicion",
]


@dataclass(frozen=True)
class Event:
    """Something that happened in a round, to a client or to the run."""

    round: int
    kind: EventKind
    client: str | None
    text: str
    alert: Alert | None = None

    @property
    def term(self) -> str:
        """Its word in the glossary, which for an alert is that alert's kind."""
        return self.alert.kind if self.alert else self.kind


def events_of(rounds: Sequence[RoundReport]) -> list[Event]:
    """Return all that happened in these rounds, in order."""
    events: list[Event] = []
    held: tuple[str, ...] = ()
    for before, report in zip([None, *rounds], rounds, strict=False):
        newly_held = [name for name in report.quarantined if name not in held]
        if WITHHELD in report.quarantined:  # without names, only their number shows a newcomer
            newly_held = [*report.quarantined[len(before.quarantined) if before else 0 :]]
        events += _of_round(report, before, newly_held)
        held = report.held_after(held)
    return events


def _of_round(
    report: RoundReport, before: RoundReport | None, newly_held: Sequence[str]
) -> Iterator[Event]:
    number = report.round
    if report.restarted:
        resumed = "The server restarted, and the run was resumed."
        yield Event(number, "restart", None, MODEL_WAS_RESET if report.model_was_reset else resumed)
    if report.band_change:
        yield Event(number, "band change", None, str(report.band_change))
    has_run_alert = any(alert.kind is AlertKind.RUN_FAULT for alert in report.alerts)
    if report.damage and not (before and before.damage) and not has_run_alert:
        yield Event(number, "damage", None, sentence(printable(report.damage)))
    if before and before.damage and not report.damage:
        yield Event(number, "recovery", None, "The model is repaired.")
    for alert in report.alerts:
        yield Event(number, "alert", alert.client, printable(alert.message), alert)
    if before:
        yield from _lapsed_suspicions(before, report)
    changes: list[tuple[EventKind, Sequence[str], str]] = [
        ("quarantine", newly_held, "is left out of the aggregate"),
        ("recovery", report.recovered, "has recovered"),
        ("return", report.returned, "is back in the aggregate"),
        ("departure", report.departed, "has left, so it needs no more attention"),
    ]
    for kind, names, what in changes:
        for name in names:
            who = "A client" if name == WITHHELD else show_name(name)
            yield Event(number, kind, name, f"{who} {what}.")


def _lapsed_suspicions(before: RoundReport, report: RoundReport) -> Iterator[Event]:
    """Yield the suspicions that have ended, which raised no alert and so left no trace."""
    still_open = {(problem.client, problem.check) for problem in report.problems}
    for problem in before.problems:
        is_named = problem.client not in (None, WITHHELD)
        if is_named and not problem.confirmed and (problem.client, problem.check) not in still_open:
            text = f"A suspicion has ended, unproven. It was: {printable(problem.message)}"
            yield Event(report.round, "suspicion", problem.client, text)
