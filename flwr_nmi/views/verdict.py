"""Is the federation healthy, which client is not, and since when?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from flwr_nmi.records import AlertKind, Band, RoundReport, Status
from flwr_nmi.text import plural, printable, show_name, show_nmi
from flwr_nmi.views.clients import Story, all_alerts
from flwr_nmi.views.console import calibration_text

_RECENT_ROUNDS = 5
_MOST_NAMED = 3

Tone = Literal["good", "bad", "unknown"]


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    details: list[str]


def give_verdict(rounds: Sequence[RoundReport], stories: Sequence[Story]) -> Verdict:
    if not rounds:
        return Verdict("unknown", "No round has finished yet.", [])
    last = rounds[-1]
    details = _readings(last)
    if findings := _findings(rounds, stories):
        return Verdict("bad", f"Needs attention: {'; '.join(findings)}.", details)
    if last.band is None:
        return Verdict("unknown", f"Cannot tell: round {last.round} was not scored.", details)
    if last.calibrated_band and last.calibrated_band.level >= Band.MODERATE.level:
        return Verdict("unknown", f"No client stands out; skew is {last.calibrated_band}.", details)
    if last.band.level >= Band.MODERATE.level:
        return Verdict("unknown", f"No client stands out; drift is {last.band}.", details)
    earlier = len(all_alerts(rounds))
    if earlier:
        return Verdict("good", f"Healthy now, after {plural(earlier, 'earlier alert')}.", details)
    return Verdict("good", f"Healthy: no alerts in {plural(len(rounds), 'round')}.", details)


def _findings(rounds: Sequence[RoundReport], stories: Sequence[Story]) -> list[str]:
    last, findings = rounds[-1], []
    if last.status not in (Status.OK, Status.NOT_MEASURABLE):
        sound = [i for i, report in enumerate(rounds) if report.status is not last.status]
        since = rounds[sound[-1] + 1 if sound else 0].round
        findings.append(f"rounds are {last.status} since round {since}")
    troubled = [story for story in stories if story.trouble]
    findings += [
        f"{show_name(story.name)} since round {story.since} ({story.trouble})"
        for story in troubled[:_MOST_NAMED]
    ]
    if len(troubled) > _MOST_NAMED:
        findings.append(plural(len(troubled) - _MOST_NAMED, "more client"))
    if not last.clients:  # per_client=False
        broken = {
            s: n for s, n in last.counts.items() if s not in (Status.OK, Status.NOT_MEASURABLE)
        }
        findings += [f"{plural(n, 'client')} {printable(s)}" for s, n in broken.items()]
    nameless = {a.kind: n for n, a in all_alerts(rounds[-_RECENT_ROUNDS:]) if a.client is None}
    for kind, number in nameless.items():
        what = "most clients shifted" if kind is AlertKind.FEDERATION_SHIFTED else kind
        findings.append(f"{what} in round {number}")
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
