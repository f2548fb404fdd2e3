"""Findings in words, the same in every view."""

from flwr_nmi.records import AT_LEAST, SKEWS, WITHHELD, RoundReport
from flwr_nmi.text import plural, printable, show_name

NOT_RECORDED = "not recorded in this log"

_MOST_MEMBERS = 3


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
