"""Is the federation healthy, which client is not, and since when?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from flwr_nmi.log.reader import Log
from flwr_nmi.records import WITHHELD, AlertKind, Band, RoundReport, Status
from flwr_nmi.text import plural, printable, show_name, show_nmi
from flwr_nmi.views.clients import RECENT_ROUNDS, ClientHistory, all_alerts
from flwr_nmi.views.console import calibration_text

_MOST_NAMED = 3

Tone = Literal["good", "bad", "unknown"]


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    details: list[str]


def give_verdict(log: Log, histories: Sequence[ClientHistory]) -> Verdict:
    rounds = log.rounds
    if not rounds:
        return Verdict("unknown", "No round has finished yet.", [])
    last = rounds[-1]
    details = _readings(last)
    if findings := _findings(rounds, histories):
        return Verdict("bad", f"Needs attention: {'; '.join(findings)}.", details)
    if last.band is None:
        return Verdict("unknown", f"Cannot tell: round {last.round} was not scored.", details)
    if log.settings.get("sensitivity") == 0:
        return Verdict("unknown", "Cannot tell: alerts were off (sensitivity=0).", details)
    if skew := _skew(rounds):
        return Verdict("unknown", f"No client stands out, but {skew}.", details)
    earlier = len(all_alerts(rounds))
    if earlier:
        return Verdict("good", f"Healthy now, after {plural(earlier, 'earlier alert')}.", details)
    return Verdict("good", f"Healthy: no alerts in {plural(len(rounds), 'round')}.", details)


def _skew(rounds: Sequence[RoundReport]) -> str | None:
    """Uncalibrated, the lowest round says the most: later ones rise whatever the skew."""
    if calibrated := rounds[-1].calibrated_band:
        return (
            f"the data's skew is {calibrated}" if calibrated.level >= Band.MODERATE.level else None
        )
    lowest = min((report for report in rounds if report.band), key=lambda report: report.nmi or 0)
    if lowest.band and lowest.band.level >= Band.MODERATE.level:
        return f"drift was {lowest.band} in round {lowest.round}"
    return None


def _findings(rounds: Sequence[RoundReport], histories: Sequence[ClientHistory]) -> list[str]:
    last, findings = rounds[-1], []
    if last.status.is_fault:
        sound = [i for i, report in enumerate(rounds) if report.status is not last.status]
        since = rounds[sound[-1] + 1 if sound else 0].round
        findings.append(f"rounds are {last.status} since round {since}")
    troubled = [history for history in histories if history.trouble]
    findings += [
        f"{show_name(history.name)} since round {history.since} ({history.trouble})"
        for history in troubled[:_MOST_NAMED]
    ]
    if len(troubled) > _MOST_NAMED:
        findings.append(plural(len(troubled) - _MOST_NAMED, "more client"))
    if not last.clients:  # per_client=False
        faults = (status for status in Status if status.is_fault and status in last.counts)
        findings += [f"{plural(last.counts[status], 'client')} {status}" for status in faults]
        if WITHHELD in last.ongoing:
            findings.append(f"an unnamed client since round {last.ongoing[WITHHELD]}")
    recent = all_alerts(rounds[-RECENT_ROUNDS:])
    shifts = [number for number, alert in recent if alert.kind is AlertKind.FEDERATION_SHIFTED]
    findings += [f"most clients shifted in round {number}" for number in shifts[-1:]]
    return findings


def _readings(last: RoundReport) -> list[str]:
    lines = []
    if last.nmi is not None:
        clients = plural(last.counts.get(Status.OK, 0), "client")
        lines.append(
            f"Round {last.round}: NMI {show_nmi(last.nmi)} over {clients}, band {last.band}."
        )
    if last.reason:
        lines.append(f"Round {last.round} is {last.status}: {printable(last.reason)}.")
    if last.calibrated_band or last.calibration_reason:
        lines.append(f"Calibrated band: {calibration_text(last)}.")
    elif last.nmi is not None:
        lines.append(
            "The band reads this round's drift, and rises toward iid as training converges."
        )
    return lines
