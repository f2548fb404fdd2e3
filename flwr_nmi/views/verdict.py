"""The lines at the top of every view: the run's health, and its latest readings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from flwr_nmi.findings.health import judge_health, replay_health
from flwr_nmi.log.reader import Log
from flwr_nmi.records import Health, RoundReport, Status
from flwr_nmi.text import plural, printable, show_name, show_nmi
from flwr_nmi.views.clients import ClientHistory
from flwr_nmi.views.phrases import calibration_text, groups_text, skew_text

_MOST_EXPLAINED = 3

Tone = Literal["good", "bad", "unknown"]

_SHOWN_AS: dict[Health, tuple[Tone, str]] = {
    Health.HEALTHY: ("good", "Healthy"),
    Health.NEEDS_ATTENTION: ("bad", "Needs attention"),
    Health.CANNOT_TELL: ("unknown", "Cannot tell"),
}


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    details: list[str]


def give_verdict(log: Log, histories: Sequence[ClientHistory]) -> Verdict:
    if not log.rounds:
        return Verdict("unknown", "Cannot tell. No round has finished yet.", [])
    *earlier, last = log.rounds
    if last.health is None:  # the log is older than that field
        alerts_on = log.settings.get("sensitivity") != 0
        _, last = judge_health(replay_health(earlier), last, alerts_on)
    tone, title = _SHOWN_AS[last.health or Health.CANNOT_TELL]
    headline = f"{title}: {printable(last.health_reason or 'the log gives no reason', 1_000)}."
    return Verdict(tone, headline, _client_faults(histories) + _readings(last))


def _client_faults(histories: Sequence[ClientHistory]) -> list[str]:
    return [
        f"{show_name(history.name)}: {printable(history.last.reason)}"
        for history in histories[:_MOST_EXPLAINED]
        if history.trouble and history.last.reason
    ]


def _readings(last: RoundReport) -> list[str]:
    lines = [f"Data skew: {skew_text(last)}."]
    if last.groups:
        lines.append(f"Groups of like clients: {groups_text(last)}.")
    if last.nmi is not None:
        clients = plural(last.counts.get(Status.OK, 0), "client")
        lines.append(
            f"Round {last.round}: NMI {show_nmi(last.nmi)} over {clients}, drift band {last.band}."
        )
    if last.reason:
        lines.append(f"Round {last.round} is {last.status}: {printable(last.reason)}.")
    if last.calibrated_band or last.calibration_reason:
        lines.append(f"Calibrated band: {calibration_text(last)}.")
    return lines
