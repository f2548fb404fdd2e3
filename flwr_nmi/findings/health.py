"""The one verdict on a run: is it healthy and, if not, who needs attention since when?

It is judged from reports alone, so a log that holds no verdict gets the same one by replay.
Whatever makes a run need attention raises an alert once: here, unless a finding has raised it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from flwr_nmi.records.causes import Cause
from flwr_nmi.records.reports import (
    WITHHELD,
    Alert,
    AlertKind,
    Band,
    Evidence,
    Health,
    RoundReport,
    Status,
)
from flwr_nmi.runtime.text import plural, printable, sentence, show_name

_RECENT_ROUNDS = 5  # for how long an error reply or a shift of the federation needs attention
_MOST_NAMED = 3
_DIVERGED = (Status.NON_FINITE, Status.COLLAPSED)
_MANY_SILENT, _LONG_SILENT = 1 / 3, 3  # a share of the sampled clients, and turns in a row


@dataclass(frozen=True)
class Trouble:
    """An alert's kind or a status, the round it began in, and the rounds since it was last seen.

    A client that misses the odd turn `is_minor`.
    """

    kind: str
    since: int
    age: int = 0
    cause: Cause | None = None
    turns: int = 1
    is_minor: bool = False

    def __str__(self) -> str:
        return f"{self.kind}: {self.cause}" if self.cause else str(self.kind)


@dataclass(frozen=True)
class LowestRound:
    round: int
    nmi: float
    band: Band


@dataclass(frozen=True)
class HealthMemory:
    """What the rounds so far have left unresolved."""

    rounds: int = 0
    alerts: int = 0
    alerted: Mapping[str, Trouble] = field(default_factory=dict)
    broken: Mapping[str, Trouble] = field(default_factory=dict)
    broken_rounds: Trouble | None = None
    shift: Trouble | None = None
    lowest: LowestRound | None = None
    concerns: tuple[str, ...] = ()  # the keys of those that the last verdict had
    run_faults: Mapping[Cause, str] = field(default_factory=dict)  # each with its alert's words

    @property
    def troubles(self) -> dict[str, Trouble]:
        """The clients that need attention: the earliest first, and error replies last."""
        found = {n: t for n, t in {**self.broken, **self.alerted}.items() if not t.is_minor}
        order = sorted(found, key=lambda n: (found[n].kind == Status.FAILED, found[n].since, n))
        return {name: found[name] for name in order}


@dataclass(frozen=True)
class Concern:
    """A reason to need attention. It is new if its `key` is, and then its `alert` is raised."""

    key: str
    text: str
    alert: Alert | None = None
    is_of_a_client: bool = False


def judge_health(
    memory: HealthMemory, report: RoundReport, alerts_on: bool
) -> tuple[HealthMemory, RoundReport]:
    """The memory after this round, and the report with `health` and `health_reason`."""
    return revise_health(_remember(memory, report), report, alerts_on)


def revise_health(
    memory: HealthMemory, report: RoundReport, alerts_on: bool
) -> tuple[HealthMemory, RoundReport]:
    """The same for a round that `memory` holds already, and that has since been added to."""
    concerns, known = (
        [*_of_the_run(memory, report), *_of_clients(memory, report)],
        set(memory.concerns),
    )
    alerts = [
        c.alert for c in concerns if c.alert and c.key not in known and c.alert not in report.alerts
    ]
    memory = replace(
        memory, alerts=memory.alerts + len(alerts), concerns=tuple(c.key for c in concerns)
    )
    health, reason = _judge(memory, report, concerns, alerts_on)
    return memory, replace(
        report, alerts=(*report.alerts, *alerts), health=health, health_reason=reason
    )


def replay_health(rounds: Iterable[RoundReport]) -> HealthMemory:
    memory = HealthMemory()
    for report in rounds:
        memory = _remember(memory, report)
    return memory


def _judge(
    memory: HealthMemory, report: RoundReport, concerns: Sequence[Concern], alerts_on: bool
) -> tuple[Health, str]:
    missed = [
        f"the model all but never finds {weak}" for weak in report.weak_classes if weak.is_missed
    ]
    missed = [] if report.accuracy_reason or report.damage or report.run_faults else missed[:1]
    if concerns:
        of_clients = [concern.text for concern in concerns if concern.is_of_a_client]
        if len(of_clients) > _MOST_NAMED:
            of_clients[_MOST_NAMED:] = [plural(len(of_clients) - _MOST_NAMED, "more client")]
        of_the_run = [concern.text for concern in concerns if not concern.is_of_a_client]
        return Health.NEEDS_ATTENTION, "; ".join([*of_the_run, *of_clients, *missed])
    is_checkpoint = not report.counts and report.loss is not None and not report.accuracy_reason
    if not (report.is_measured or is_checkpoint):
        return Health.CANNOT_TELL, f"round {report.round} was not scored"
    if report.status is Status.NOT_MEASURABLE and Status.OK in report.counts and report.reason:
        return Health.CANNOT_TELL, f"in round {report.round}, {report.reason}"
    if not alerts_on:
        return Health.CANNOT_TELL, "alerts were off (sensitivity=0)"
    if report.unjudged or missed:
        return Health.CANNOT_TELL, "; ".join(filter(None, [report.unjudged, *missed]))
    if is_checkpoint:
        return Health.HEALTHY, "the global model is sound; no client's weights were given"
    for site, why in report.served_worst.items():
        return (
            Health.HEALTHY,
            f"no client is at fault, but {show_name(site)} is served worst: {why}",
        )
    if silent := sum(score.is_silent for score in report.clients.values()):
        return Health.HEALTHY, f"no client stands out, but {silent:,} did not reply"
    if skew := _notable_skew(memory, report):
        return Health.HEALTHY, f"no client stands out, but {skew}"
    if memory.alerts:
        return Health.HEALTHY, f"nothing is open, after {plural(memory.alerts, 'earlier alert')}"
    return Health.HEALTHY, f"no alerts in {plural(memory.rounds, 'round')}"


def _of_the_run(memory: HealthMemory, report: RoundReport) -> Iterator[Concern]:
    """What follows from a named fault raises no alert of its own."""

    def fault(key: str, text: str, evidence: Evidence, detail: str | None = None) -> Concern:
        message = sentence(f"{text}: {detail}" if detail else text)
        return Concern(key, text, Alert(AlertKind.RUN_FAULT, None, message, evidence=(evidence,)))

    if report.end and report.has_died:
        text = f"the run died of {report.end.reason}"
        yield fault(f"died {report.end.time}", text, Evidence("uncaught exceptions", 1, 0))
    for cause, message in memory.run_faults.items():
        yield Concern(cause, f"{message[:1].lower()}{message[1:].removesuffix('.')}")
    followers = []
    if (broken := memory.broken_rounds) and not report.has_died:
        text = f"rounds are {broken.kind} since round {broken.since}"
        evidence = Evidence(f"{broken.kind} rounds in a row", broken.turns, 0)
        followers.append(fault(f"rounds {broken.kind}", text, evidence, report.reason))
    if report.damage:
        evidence = report.damage_evidence or Evidence("damaged models", 1, 0)
        followers.append(fault("damage", report.damage, evidence))
    yield from (replace(each, alert=None) if memory.run_faults else each for each in followers)
    if memory.run_faults:
        return
    norms = [score.update_norm for score in report.clients.values() if score.is_measured]
    if set(norms) == {0} and not report.unjudged:
        yield fault(
            "unchanged",
            "no client changed the model",
            Evidence("clients that trained", 0, len(norms)),
        )
    if memory.shift:
        yield Concern("shift", f"most clients shifted in round {memory.shift.since}")


def _of_clients(memory: HealthMemory, report: RoundReport) -> Iterator[Concern]:
    for name, trouble in memory.troubles.items():
        text, alert = f"{show_name(name)} since round {trouble.since} ({trouble})", None
        if (score := report.clients.get(name)) and name not in memory.alerted:
            what = f"{show_name(name)} reads {trouble.kind} since round {trouble.since}"
            cause = Cause.DIVERGED if trouble.kind in _DIVERGED else None
            message = f"{what}: {printable(score.reason or '')}"
            evidence = Evidence(f"{trouble.kind} turns in a row", trouble.turns, 0)
            alert = Alert(AlertKind.CLIENT_FAILED, name, message, cause, evidence=(evidence,))
        yield Concern(f"{trouble.kind} {name}", text, alert, is_of_a_client=True)
    for name, since in () if memory.run_faults else report.underserved.items():
        who, why = (None, None) if name == WITHHELD else (name, report.served_worst.get(name))
        text = f"the model fails {show_name(who or 'an unnamed client')} since round {since}"
        text += f": {why}" if why else ""
        evidence = Evidence("sites whose own figure has collapsed", len(report.underserved), 0)
        alert = Alert(AlertKind.CLIENT_UNDERSERVED, who, sentence(text), evidence=(evidence,))
        yield Concern(f"underserved {name}", text, alert, is_of_a_client=True)
    if not report.clients:  # per_client=False
        for status in (status for status in Status if status.is_fault and status in report.counts):
            text = f"{plural(report.counts[status], 'client')} {status}"
            message = f"{text} in round {report.round} (per_client=False withholds the rest)."
            evidence = Evidence(f"{status} clients", report.counts[status], 0)
            yield Concern(
                status, text, Alert(AlertKind.CLIENT_FAILED, None, message, evidence=(evidence,))
            )
        if WITHHELD in report.ongoing:
            yield Concern(WITHHELD, f"an unnamed client since round {report.ongoing[WITHHELD]}")


def _notable_skew(memory: HealthMemory, report: RoundReport) -> str | None:
    """Heterogeneity to mention in a healthy verdict: groups, the skew, or else the worst drift."""
    if report.groups:
        return f"the clients fall into {len(report.groups)} groups"
    if difference := report.data_difference:
        return f"the sites' {difference.words} seem to differ"
    if skew := report.skew_band or report.calibrated_band:
        return f"the label skew is {skew}" if skew.level >= Band.MODERATE.level else None
    if memory.lowest and memory.lowest.band.level >= Band.MODERATE.level:
        return f"drift was {memory.lowest.band} in round {memory.lowest.round}"
    return None


def _remember(memory: HealthMemory, report: RoundReport) -> HealthMemory:
    shift = _while_recent(memory.shift)
    if any(alert.kind is AlertKind.FEDERATION_SHIFTED for alert in report.alerts):
        shift = Trouble(AlertKind.FEDERATION_SHIFTED, report.round)
    lowest = memory.lowest
    if report.nmi is not None and report.band and (lowest is None or report.nmi < lowest.nmi):
        lowest = LowestRound(report.round, report.nmi, report.band)
    news = {a.cause: a.message for a in report.alerts if a.kind is AlertKind.RUN_FAULT and a.cause}
    told = {**memory.run_faults, **news}
    return HealthMemory(
        rounds=memory.rounds + 1,
        alerts=memory.alerts + len(report.alerts),
        alerted=_still_alerted(memory.alerted, report),
        broken=_still_broken(memory.broken, report, _follow_on(memory, report)),
        broken_rounds=_fault(memory.broken_rounds, report.status, report.round),
        shift=shift,
        lowest=lowest,
        concerns=memory.concerns,
        run_faults={
            cause: told.get(cause) or f"the run is at fault ({cause})"
            for cause in report.run_faults
        },
    )


def _follow_on(memory: HealthMemory, report: RoundReport) -> bool:
    """Whether NaN or a dead network at a client only follows from what went wrong before."""
    was_broken = memory.broken_rounds is not None and memory.broken_rounds.kind in _DIVERGED
    was_broken |= any(trouble.cause is Cause.DIVERGED for trouble in memory.alerted.values())
    return bool(report.run_faults) or (was_broken and report.status in _DIVERGED)


def _still_alerted(before: Mapping[str, Trouble], report: RoundReport) -> Mapping[str, Trouble]:
    if not report.clients:
        return before
    news = {
        a.client: Trouble(a.kind, report.round, cause=a.cause)
        for a in report.alerts
        if a.is_of_drift
    }
    found = ((name, news.get(name) or before.get(name)) for name in report.ongoing)
    return {name: replace(t, since=report.ongoing[name]) for name, t in found if t}


def _still_broken(
    before: Mapping[str, Trouble], report: RoundReport, follow_on: bool
) -> dict[str, Trouble]:
    broken = {}
    for name, trouble in before.items():
        # An error reply expires: it may be under a node id, while the client now has a name.
        kept = _while_recent(trouble) if trouble.kind == Status.FAILED else trouble
        if kept and name not in report.clients and name not in report.departed:
            broken[name] = kept
    faulty = {name: score for name, score in report.clients.items() if score.status.is_fault}
    are_few = sum(s.is_silent for s in faulty.values()) < _MANY_SILENT * len(report.clients)
    for name, score in faulty.items():
        if follow_on and score.status in _DIVERGED and name not in before:
            continue
        if fault := _fault(before.get(name), score.status, report.round):
            is_minor = score.is_silent and are_few and fault.turns < _LONG_SILENT
            broken[name] = replace(fault, is_minor=is_minor)
    return broken


def _fault(before: Trouble | None, status: Status, number: int) -> Trouble | None:
    if not status.is_fault:
        return None
    if before and before.kind == status:
        return Trouble(status, before.since, turns=before.turns + 1)
    return Trouble(status, number)


def _while_recent(trouble: Trouble | None) -> Trouble | None:
    if trouble is None or trouble.age + 1 >= _RECENT_ROUNDS:
        return None
    return replace(trouble, age=trouble.age + 1)
