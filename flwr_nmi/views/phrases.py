"""Findings in words and each term explained, the same in every view."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.records.problems import Alert, AlertKind, Problem
from flwr_nmi.records.reports import WITHHELD, ClientScore, RoundReport
from flwr_nmi.records.statuses import Status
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

TERMS = {signal.title: signal.meaning for signal in SIGNALS} | {
    "heterogeneity": "how far the clients' data differs, in five bands: iid (as if dealt out at "
    "random), low, moderate, high and extreme. Other mixes of classes count, and so do other "
    "inputs and labelling rules. A client's own band says how far its data lies from the rest",
    "NMI": "normalized mutual information, from 0 (unrelated) to 1 (the same). On predictions, it "
    "says whether a client's model answers as the global model does on the public data. On "
    "features, it says whether the two group that data alike. Both rise as training converges",
    "label skew": "how far a client's mix of labels lies from the federation's, from 0 (the same) "
    "to 1 (no class in common), as estimated from its model. Its interval holds the truth about "
    "nine times in ten. Papers simulate it with a Dirichlet split, whose number is the smaller the "
    "more it skews",
    "peer NMI": "whether two clients' models group the public data alike, from 0 to 1",
    "accuracy": "the share of the public data, the samples that the server holds, that the global "
    "model gets right",
    "balanced accuracy": "the mean over the classes of the share that the global model finds of "
    "each (its recall), so that a rare class counts as much as a common one",
    "R²": "the share of the public targets' variance that the global model explains: 1 is perfect, "
    "and 0 is no better than their mean",
    "Dice": "how well the regions that the global model finds overlap the marked ones, from 0 to 1",
    "RMSE": "the root of the mean squared error: how far the global model's estimates usually lie "
    "from the public targets, in their own unit",
    "IoU": "the area that is both found and marked, over the area that is either, from 0 to 1",
    "Brier score": "the squared error of a model's probabilities, from 0 (perfect) to 2",
    "skill": "how much better than a guess the global model is, from 0 to 1 (perfect)",
    "cosine": "how alike two directions are: 1 for the same, 0 for unrelated and -1 for opposite",
    "Dirichlet": "the usual way to simulate label skew; the smaller its number, the more skew",
    "public data": "the samples that the server holds, on which it runs every client's model",
    "aggregate": "the global model that the server makes of the clients' weights",
    "standard deviations": "multiples of how much a figure usually varies",
    "perplexity": "among how many tokens the global model hesitates, in effect; lower is better",
    "recall": "the share of a class's public samples that the global model gets right",
    "AUC": "how well the model ranks a class's samples above the others, from 0.5 (a guess) to 1",
    "suspected": "something unusual was measured, and no fault is proven so far",
    "loss": "the global model's error on the public data; lower is better",
    "groups": "clients that pull the model the same way, as those with another scanner or another "
    "labelling rule do",
    "quarantine": "the client trains and is scored, but its weights are left out of the aggregate",
    AlertKind.CLIENT_CHANGED: "a client no longer behaves as it used to",
    AlertKind.CLIENT_OUTLIER: "a client does not behave as its peers do",
    AlertKind.FEDERATION_SHIFTED: "most clients moved at once",
    AlertKind.CLIENT_FAILED: "a client sent an error, broken weights or no reply",
    AlertKind.CLIENT_UNDERSERVED: "by a client's own evaluation, the model no longer works there",
    AlertKind.RUN_FAULT: "the run has gone wrong, and no client's data is known to be the cause",
    Status.FAILED: "an error reply, or none",
    Status.NON_FINITE: "NaN or infinity in the weights or their outputs",
    Status.INCOMPATIBLE: "the weights do not fit the model",
    Status.COLLAPSED: "the model gives nearly the same for every sample",
}


@dataclass(frozen=True)
class Measure:
    """One of the glossary's terms for how good the model is. With `is_of_part`, it misleads."""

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
    """Where classes are unbalanced, plain accuracy would hide the rare ones."""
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


def read_time(time: str | None) -> datetime | None:
    """Read an ISO 8601 time, in UTC. One without an offset is taken to be in UTC already."""
    try:
        moment = datetime.fromisoformat(time or "")
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (OverflowError, ValueError):
        return None


def show_time(time: str | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M} UTC" if (moment := read_time(time)) else "an unknown date"


def state_text(last: RoundReport, has_a_writer: bool | None = None) -> str:
    """When the run's last round was, and how the run ended."""
    if last.end:
        joint = "of" if last.has_died else "as"
        cause = f", {joint} {printable(last.end.reason)}" if last.end.reason else ""
        return f"{last.end.state} on {show_time(last.end.time)}, at round {last.round}{cause}"
    if last.time is None:
        return f"round {last.round} is its last; when, and how the run ended, is {NOT_RECORDED}"
    state = {True: "still running", False: "killed", None: "still running, or stopped unseen"}
    return f"{state[has_a_writer]}; round {last.round} ended on {show_time(last.time)}"


def what_it_lacks(last: RoundReport) -> str | None:
    """Say what a log of an earlier release does not hold, if it is one."""
    if last.time is not None:
        return None
    first = "accuracy, label skew, groups, causes, " if last.health is None else ""
    return (
        f"an earlier release wrote it, so it holds no {first}times, figures by class or by client, "
        "evidence, or checks on the run itself"
    )


def names_text(group: tuple[str, ...]) -> str:
    if WITHHELD in group:
        return plural(len(group), "client")
    shown = group if len(group) == _MOST_MEMBERS + 1 else group[:_MOST_MEMBERS]
    more = f" and {len(group) - len(shown):,} more" if len(group) > len(shown) else ""
    return ", ".join(map(show_name, shown)) + more


def explain(term: str) -> str:
    is_code = term in (*AlertKind, *Status)
    return f"{term if is_code else term[0].upper() + term[1:]}: {TERMS[term]}."
