"""The top of every view: the run's health, and the answers to an operator's questions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from flwr_nmi.findings.health import judge_health, replay_health
from flwr_nmi.log.reader import Log
from flwr_nmi.records.causes import Cause, advice
from flwr_nmi.records.reports import AlertKind, Band, Health, RoundReport, Status
from flwr_nmi.runtime.text import plural, printable, show_class, show_name, show_nmi
from flwr_nmi.views.clients import ClientHistory
from flwr_nmi.views.phrases import (
    NOT_RECORDED,
    WATCHES_OUTPUTS,
    calibration_text,
    evidence_text,
    groups_text,
    names_text,
    quality_measure,
    skew_text,
    state_text,
)
from flwr_nmi.views.sites import sites_text

_FOR_STATUS = {
    Status.FAILED: "Check that the site is up and reachable, and read its own log.",
    Status.NON_FINITE: "Have the site look for NaN in its data, and lower its learning rate.",
    Status.INCOMPATIBLE: "Check that the site runs the same version of the app and the model.",
    Status.COLLAPSED: "Have the site check the scale of its inputs, and lower its learning rate.",
}
_FOR_SKEW = {
    Band.MODERATE: "If accuracy stalls, try fewer local steps or more clients a round.",
    Band.HIGH: "If accuracy stalls, try FedProx or a server optimizer such as FedAdam.",
    Band.EXTREME: "If accuracy stalls, try FedProx, or personalize the model for each client.",
}
_FOR_UNDERSERVED = (
    "Ask the site whether its data has changed, and see that it has a weight in the mean."
)
_FOR_DAMAGE = (
    "Look for what the clients share: a release, a data source or a learning rate. "
    "Then go back to a checkpoint from before that round."
)

MOST_EXPLAINED = 3

Tone = Literal["good", "bad", "unknown"]

_SHOWN_AS: dict[Health, tuple[Tone, str]] = {
    Health.HEALTHY: ("good", "Healthy"),
    Health.NEEDS_ATTENTION: ("bad", "Needs attention"),
    Health.CANNOT_TELL: ("unknown", "Cannot tell"),
}


@dataclass(frozen=True)
class Answer:
    """`term` is the glossary's word for the topic."""

    topic: str
    text: str
    term: str | None = None
    advice: str | None = None
    client: str | None = None
    evidence: str | None = None

    @property
    def notes(self) -> list[str]:
        """The lines that follow its text."""
        notes = {"Evidence": self.evidence and f"{self.evidence}.", "Try": self.advice}
        return [f"{title}: {text}" for title, text in notes.items() if text]


def about_the_run(rounds: Sequence[RoundReport]) -> list[Answer]:
    last = rounds[-1]
    remedy = _FOR_SKEW.get(last.skew_band) if last.skew_band and not last.run_faults else None
    answers = [
        *_about_run_faults(rounds),
        Answer("Run", state_text(last)),
        Answer("Data skew", skew_text(last), "skew", remedy),
    ]
    quality = [about_the_model(rounds), *_about_the_sites(rounds)]
    answers += quality[::-1] if last.accuracy_reason else quality
    if last.weak_classes and not (last.accuracy_reason or last.run_faults):
        answers.append(Answer("Weakest classes", printable("; ".join(map(str, last.weak_classes)))))
    if last.groups:
        remedy = "Ask what each group's sites share. Align their data, or train a model for each."
        answers.append(Answer(f"{len(last.groups)} groups", groups_text(last), "groups", remedy))
    if last.quarantine_is_on:
        text = f"{names_text(last.quarantined) or 'nobody'} left out in round {last.round}"
        reason = f"; {printable(last.quarantine_reason)}" if last.quarantine_reason else ""
        answers.append(Answer("Quarantine", text + reason, "quarantine"))
    if last.nmi is not None:
        clients = plural(last.counts.get(Status.OK, 0), "client")
        text = f"NMI {show_nmi(last.nmi)} over {clients} in round {last.round}"
        text += f" (drift band: {last.band})" + f"; {WATCHES_OUTPUTS}" * last.watches_outputs
        answers.append(Answer("Drift", text, "drift band"))
    if last.reason:
        answers.append(Answer(f"Round {last.round}", f"{last.status}: {printable(last.reason)}"))
    if last.unchecked:
        answers.append(Answer("Not checked", printable(last.unchecked)))
    if last.calibrated_band or last.calibration_reason:
        answers.append(Answer("Calibrated band", calibration_text(last)))
    return answers


def _about_run_faults(rounds: Sequence[RoundReport]) -> Iterator[Answer]:
    told = {a.cause: a for r in rounds for a in r.alerts if a.kind is AlertKind.RUN_FAULT}
    for cause, since in rounds[-1].run_faults.items():
        evidence = evidence_text(told[cause]) if cause in told else None
        yield Answer("Cause", f"{cause}, since round {since}", None, advice(cause), None, evidence)


def about_a_client(history: ClientHistory) -> Answer | None:
    """What is wrong with a client that needs attention, and what to try."""
    if history.trouble is None:
        return None
    is_underserved = history.trouble == AlertKind.CLIENT_UNDERSERVED
    alerts = [
        a
        for a in history.alerts
        if (a.kind == history.trouble if is_underserved else a.is_of_drift)
    ]
    if history.trouble in tuple(AlertKind) and alerts:
        text = printable(alerts[-1].message)
        remedy = _FOR_UNDERSERVED if is_underserved else advice(alerts[-1].cause)
    else:
        text = f"{show_name(history.name)}: {printable(history.last.reason or history.trouble)}."
        remedy = _FOR_STATUS.get(history.last.status, advice(None))
    evidence = evidence_text(alerts[-1]) if history.trouble in tuple(AlertKind) and alerts else None
    return Answer(history.state, text, history.trouble, remedy, history.name, evidence)


def confusions(history: ClientHistory, class_names: Sequence[str]) -> list[str]:
    pairs = dict.fromkeys(pair for alert in reversed(history.alerts) for pair in alert.classes)
    return [f"{show_class(a, class_names)} as {show_class(b, class_names)}" for a, b in pairs]


def main_classes(history: ClientHistory, class_names: Sequence[str]) -> list[tuple[str, float]]:
    """Its label mix, the largest share first, where that was recorded."""
    mix = next((s.label_mix for _, s in reversed(history.turns) if s.label_mix), ())
    largest = sorted(enumerate(mix), key=lambda item: -item[1])
    return [(show_class(index, class_names), share) for index, share in largest]


def about_the_model(rounds: Sequence[RoundReport]) -> Answer:
    last, remedy = (
        rounds[-1],
        _FOR_DAMAGE if rounds[-1].damage and not rounds[-1].run_faults else None,
    )
    if (measure := quality_measure(rounds)) is None:
        text = "its accuracy is not measured, which takes labels in the public data"
        return Answer(
            "Model", text if last.health else f"its accuracy is {NOT_RECORDED}", None, remedy
        )
    graded = [report for report in rounds if measure.of(report) is not None] or [last]
    sign = -1 if measure.term == "loss" else 1
    now, best = graded[-1], max(graded, key=lambda report: sign * (measure.of(report) or 0.0))
    peak = f"best {measure.show(best)}, in round {best.round}"
    peak = "its best so far" if measure.show(now) == measure.show(best) else peak
    text = f"public {measure.term} {measure.show(now)} in round {now.round} ({peak})"
    if now.is_unbalanced and now.auc is not None and now.accuracy is not None:
        text += f"; AUC {now.auc:.2f}, plain accuracy {now.accuracy:.1%}"
    if Cause.PUBLIC_DATA in last.run_faults:
        text += "; but the public data misleads"
    if now.accuracy_reason:
        text += f"; but {printable(now.accuracy_reason)}"
    return Answer("Model", text, measure.term, remedy)


def _about_the_sites(rounds: Sequence[RoundReport]) -> list[Answer]:
    if (text := sites_text(rounds)) is None:
        return []
    worst = list(rounds[-1].served_worst.items())[:MOST_EXPLAINED]
    text += "".join(f"; {show_name(site)} is served badly: {printable(why)}" for site, why in worst)
    return [Answer("Sites", text)]


@dataclass(frozen=True)
class Verdict:
    health: Health
    reason: str
    details: list[str]

    @property
    def tone(self) -> Tone:
        return _SHOWN_AS[self.health][0]

    @property
    def headline(self) -> str:
        return f"{_SHOWN_AS[self.health][1]}: {self.reason}."


def give_verdict(log: Log, histories: Sequence[ClientHistory]) -> Verdict:
    if not log.rounds:
        return Verdict(Health.CANNOT_TELL, "No round has finished yet", [])
    *earlier, last = log.rounds
    if last.health is None:  # the log is older than that field
        alerts_on = log.settings.get("sensitivity") != 0
        _, last = judge_health(replay_health(earlier), last, alerts_on)
    reason = printable(last.health_reason or "the log gives no reason", 1_000)
    return Verdict(last.health or Health.CANNOT_TELL, reason, _details(log.rounds, histories))


def _details(rounds: Sequence[RoundReport], histories: Sequence[ClientHistory]) -> list[str]:
    lines = []
    for answer in about_the_run(rounds):
        lines.append(f"{answer.topic}: {answer.text}.")
        lines += [f"  {note}" for note in answer.notes]
    for concern in filter(None, map(about_a_client, histories[:MOST_EXPLAINED])):
        lines += [concern.text, *(f"  {note}" for note in concern.notes)]
    return lines
