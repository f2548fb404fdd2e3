"""The top of every view: the health of a run or of a client, in words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from flwr_nmi.log.contents import Log
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.records.statuses import Health
from flwr_nmi.runtime.text import printable, show_name
from flwr_nmi.views import phrases
from flwr_nmi.views.answers import (
    MOST_EXPLAINED,
    Answer,
    about_a_client,
    about_run_faults,
    about_the_run,
)
from flwr_nmi.views.clients import ClientHistory

Tone = Literal["good", "bad", "unknown"]

_SHOWN_AS: dict[Health, tuple[Tone, str]] = {
    Health.HEALTHY: ("good", "Healthy"),
    Health.NEEDS_ATTENTION: ("bad", "Needs attention"),
    Health.CANNOT_TELL: ("unknown", "Cannot tell"),
}


def client_verdict(history: ClientHistory) -> tuple[Tone, str]:
    """Return the headline for one client, with its tone."""
    name = show_name(history.name)
    if history.trouble:
        return "bad", f"{name} needs attention: it {history.state}."
    if history.problems:
        return "unknown", f"{name} is being watched: {history.state}."
    if not history.last.is_measured:
        return "unknown", f"Cannot tell: {name} was not scored in its last round."
    if history.judged_in is None:
        return "unknown", f"Cannot tell: {name} was in no round that could be judged."
    return "unknown" if history.is_served_badly else "good", f"{name}: {history.state}."


@dataclass(frozen=True)
class Verdict:
    """A run's health, with its reason and the lines that follow the headline."""

    health: Health
    reason: str
    details: list[str]

    @property
    def tone(self) -> Tone:
        return _SHOWN_AS[self.health][0]

    @property
    def word(self) -> str:
        return _SHOWN_AS[self.health][1]

    @property
    def headline(self) -> str:
        return f"{self.word}: {self.reason}."


def give_verdict(
    log: Log,
    histories: Sequence[ClientHistory],
    newest: RoundReport | None = None,
    max_age: float | None = None,
) -> Verdict:
    """Put the log's verdict into words. `max_age` is as for `Log.health`.

    If `log` has been cut short, `newest` is the whole log's last round, with the run's state.
    """
    if not log.rounds:
        return Verdict(*log.health(max_age), details=[])
    last = log.rounds[-1]
    newest = newest or last
    as_of_last = log if newest is last else replace(log, has_a_writer=None)
    health, reason = as_of_last.health(max_age)
    details = [line for answer in about_run_faults(last) for line in answer.lines]
    for concern in filter(None, map(about_a_client, histories[:MOST_EXPLAINED])):
        details += concern.details
    state = Answer("Run", phrases.state_text(newest, log.has_a_writer))
    for answer in (state, *about_the_run(log.rounds)):
        details += answer.lines
    return Verdict(health, printable(reason, 1_000), details)
