"""Findings in words and each term explained, the same in every view."""

from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.records.reports import AT_LEAST, SKEWS, WITHHELD, AlertKind, RoundReport, Status
from flwr_nmi.runtime.text import plural, printable, show_name

NOT_RECORDED = "not recorded in this log"

_MOST_MEMBERS = 3

TERMS = {signal.title: signal.meaning for signal in SIGNALS} | {
    "NMI": "normalized mutual information: whether a client's model groups the public data as the "
    "global model does, from 0 (unrelated) to 1 (the same)",
    "drift band": "NMI on a fixed scale from iid to extreme. It rises toward iid as training "
    "converges, so it is not the data's skew",
    "skew": "how far a client's mix of labels lies from the federation's, from 0 (the same) to 1 "
    "(no class in common), as estimated from its model",
    "accuracy": "the share of the public data that the global model gets right",
    "loss": "the global model's error on the public data; lower is better",
    "groups": "clients that pull the model the same way, as sites with another scanner or another "
    "labelling rule do",
    "quarantine": "the client trains and is scored, but its weights are left out of the aggregate",
    AlertKind.CLIENT_CHANGED: "a client no longer behaves as it used to",
    AlertKind.CLIENT_OUTLIER: "a client does not behave as its peers do",
    AlertKind.FEDERATION_SHIFTED: "most clients moved at once",
    Status.FAILED: "an error reply, or none",
    Status.NON_FINITE: "NaN or infinity in the weights or their outputs",
    Status.INCOMPATIBLE: "the weights do not fit the model",
    Status.COLLAPSED: "the model gives nearly the same for every sample",
}


def skew_text(report: RoundReport) -> str:
    band, reason = report.skew_band, printable(report.skew_reason or "")
    if band is None:
        return f"cannot tell, as {reason}" if reason else NOT_RECORDED
    if reason.startswith(AT_LEAST):
        return f"{AT_LEAST} {band}{reason.removeprefix(AT_LEAST)}"
    like = "a random split" if SKEWS[band] is None else f"a Dirichlet {SKEWS[band]:g} split"
    return f"{band}, like {like}" + (f" ({reason})" if reason else "")


def groups_text(report: RoundReport) -> str:
    return "; ".join(map(names_text, report.groups)) or "none"


def calibration_text(report: RoundReport) -> str:
    return report.calibrated_band or f"cannot tell, as {printable(report.calibration_reason or '')}"


def quality_text(report: RoundReport) -> str:
    if report.accuracy is not None:
        return f"Public accuracy {report.accuracy:.2f}."
    return "" if report.loss is None else f"Public loss {report.loss:.3g}."


def names_text(group: tuple[str, ...]) -> str:
    if WITHHELD in group:
        return plural(len(group), "client")
    shown = group if len(group) == _MOST_MEMBERS + 1 else group[:_MOST_MEMBERS]
    more = f" and {len(group) - len(shown):,} more" if len(group) > len(shown) else ""
    return ", ".join(map(show_name, shown)) + more


def explain(term: str) -> str:
    is_code = term in (*AlertKind, *Status)
    return f"{term if is_code else term[0].upper() + term[1:]}: {TERMS[term]}."
