"""Findings in words, the same in every view."""

from collections.abc import Sequence
from dataclasses import dataclass

from flwr_nmi.records.problems import Alert, Problem
from flwr_nmi.records.reports import WITHHELD, ClientScore, RoundReport, read_time
from flwr_nmi.runtime.text import plural, printable, sentence, show_name, show_nmi

NOT_RECORDED = "not recorded in this log"

MODEL_WAS_RESET = (
    "The run has resumed, but its model has not: it starts afresh, or from an older checkpoint."
)
RETURNS_WHEN = "a client is back in the first round in which its training does no harm"
WATCHES_OUTPUTS = "the model's outputs stand in for its features, as only its last layer is trained"

_MOST_MEMBERS = 3
_LONGEST_REASON = 1_000
# Each task's own figures, with their keys in a report. The first of a task's is its main one.
_KEYS = {"R²": "r2", "RMSE": "rmse", "Dice": "dice", "IoU": "iou", "perplexity": "perplexity"}


@dataclass(frozen=True)
class Measure:
    """A figure that says how good the model is, under its term in the glossary.

    It `is_of_part` if the clients keep a part of the model to themselves, and then it misleads.
    """

    term: str
    is_of_part: bool

    @property
    def title(self) -> str:
        return f"{self.term} (not the clients' model)" if self.is_of_part else self.term

    def of(self, report: RoundReport) -> float | None:
        if self.term in _KEYS:
            return report.figures.get(_KEYS[self.term])
        value: float | None = getattr(report, self.term.replace(" ", "_"))
        return value

    @property
    def should_fall(self) -> bool:
        return self.term in ("loss", "perplexity")

    @property
    def style(self) -> str:
        return ".3g" if self.should_fall else ".2f"

    def show(self, report: RoundReport) -> str | None:
        value = self.of(report)
        return None if value is None else format(value, self.style)


def band_text(report: RoundReport) -> str:
    """Return the band with what it rests on, or why there is none."""
    reason = printable(report.band_reason or "", _LONGEST_REASON)
    if report.band is None:
        return f"cannot tell, as {reason}" if reason else NOT_RECORDED
    return f"{report.band}; {reason}" if reason else report.band


def band_cell(report: RoundReport) -> str | None:
    """Return the band for a place that has no room for its reason."""
    if report.band and report.band_is_of_features:
        return f"{report.band} (old kind)"
    return report.band


def nmi_text(scores: RoundReport | ClientScore) -> str:
    """Return both kinds of NMI, as far as they were measured."""
    kinds = {"predictions": scores.prediction_nmi, "features": scores.nmi}
    known = (f"{show_nmi(value)} on {kind}" for kind, value in kinds.items() if value is not None)
    return ", ".join(known)


def interval_text(report: RoundReport) -> str | None:
    return report.skew_interval and "{:.2f} to {:.2f}".format(*report.skew_interval)


def skew_text(report: RoundReport) -> str:
    band = report.skew_band
    reason = printable(report.skew_reason or "")
    interval = interval_text(report)
    if band is None or report.skew is None:
        text = f"cannot tell, as {reason}" if reason else NOT_RECORDED
        return f"{text} (it may be anything from {interval})" if interval else text
    text = f"{report.skew:.2f}"
    if report.skew_is_lower_bound:
        text += " or more"
    if interval:
        text += f" ({interval})"
    text += f", like a {band.split_name} split"
    return f"{text}; {reason}" if reason else text


def differences_text(report: RoundReport) -> str:
    return printable("; ".join(f"{kind}, as {why}" for kind, why in report.differences.items()))


def evidence_text(alert: Alert | Problem) -> str | None:
    return printable("; ".join(map(str, alert.evidence))) or None


def groups_text(report: RoundReport) -> str:
    return "; ".join(map(names_text, report.groups)) or "none"


def task_figures(report: RoundReport) -> dict[str, float]:
    return {term: report.figures[key] for term, key in _KEYS.items() if key in report.figures}


def quality_text(report: RoundReport) -> str:
    """Say how good the model is, by its task's main figures.

    Where classes are unbalanced, plain accuracy would hide the rare ones, so the balanced one is
    given.
    """
    doubt = " (not the clients' model)" if report.accuracy_reason else ""
    if own := task_figures(report):
        return sentence(", ".join(f"{term} {value:.3g}" for term, value in own.items()) + doubt)
    if report.is_unbalanced and report.balanced_accuracy is not None:
        auc = "" if report.auc is None else f", AUC {report.auc:.2f}"
        return f"Balanced accuracy {report.balanced_accuracy:.2f}{auc}{doubt}."
    if report.accuracy is not None:
        return f"Accuracy {report.accuracy:.2f}{doubt}."
    return "" if report.loss is None else f"Loss {report.loss:.3g}{doubt}."


def quality_measure(rounds: Sequence[RoundReport]) -> Measure | None:
    """Return the figure that a run's model is best judged by, if it has any."""
    last = next((report for report in reversed(rounds) if report.loss is not None), None)
    if last is None:
        return None
    plain = "loss" if last.accuracy is None else "accuracy"
    term = next(iter(task_figures(last)), "balanced accuracy" if last.is_unbalanced else plain)
    return Measure(term, is_of_part=bool(last.accuracy_reason))


def show_time(time: str | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M} UTC" if (moment := read_time(time)) else "an unknown date"


def state_text(last: RoundReport, has_a_writer: bool | None = None) -> str:
    """Say when the run's last round was, and how the run ended."""
    if last.end:
        joint = "of" if last.has_died else "as"
        cause = f", {joint} {printable(last.end.reason)}" if last.end.reason else ""
        return f"{last.end.state} on {show_time(last.end.time)}, at round {last.round}{cause}"
    if last.time is None:
        return f"round {last.round} is its last; when, and how the run ended, is {NOT_RECORDED}"
    state = {True: "still running", False: "killed", None: "still running, or stopped unseen"}
    return f"{state[has_a_writer]}; round {last.round} ended on {show_time(last.time)}"


def names_text(group: tuple[str, ...]) -> str:
    """List a few of the names, or count them if they are withheld."""
    if WITHHELD in group:
        return plural(len(group), "client")
    shown = group if len(group) == _MOST_MEMBERS + 1 else group[:_MOST_MEMBERS]
    more = f" and {len(group) - len(shown):,} more" if len(group) > len(shown) else ""
    return ", ".join(map(show_name, shown)) + more
