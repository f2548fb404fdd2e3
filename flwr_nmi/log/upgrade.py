"""Migrate a round of an older log format to today's. Every such migration is here."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any

from flwr_nmi.log.format import UPDATE
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import Alert, AlertKind, Check, Problem
from flwr_nmi.records.reports import WITHHELD, RoundReport
from flwr_nmi.records.serialization import from_data
from flwr_nmi.records.statuses import Status
from flwr_nmi.records.verdict import RunTotals, by_urgency, status_message, with_verdict
from flwr_nmi.runtime.text import sentence, show_name

# The rules by which those releases judged: for how many rounds an error reply or a shift needed
# attention, and the share of the clients and the rounds from which silence did.
_RECENT_ROUNDS = 5
_MANY_SILENT = 1 / 3
_LONG_SILENT = 3
_ROUNDS_BEFORE_ALERTS = 2  # that the first release needed as a client's past

_OLD_BAND = (
    "this is the old kind of band, which an earlier release read off the features' NMI alone; "
    "it understates heterogeneity"
)

# Those releases gave these, which cannot be told reliably. Their words move into the sentences.
WITHDRAWN_CAUSES = ("label-noise", "class-mix", "training")
_WITHDRAWN_DIFFERENCES = ("labelling", "inputs-or-labelling")

Line = dict[str, Any]
OpenProblems = Mapping[tuple[str | None, str], Problem]  # the round before's, by client and check


class OldRounds:
    """Adds the lines of format 1 or 2 to `rounds`, as rounds of today's format."""

    def __init__(self, rounds: list[RoundReport], settings: Mapping[str, Any]) -> None:
        self._rounds = rounds
        self._alerts_on = settings.get("sensitivity") != 0
        self._last_line: Line = {}
        self._totals_before_it = RunTotals()

    def add(self, line: Line) -> None:
        """Add a round, or an update of the last. Raise `ValueError` for anything else."""
        if UPDATE in line:
            self._last_line |= line
            self._rounds[-1] = self._migrated(self._rounds[:-1])
            return
        self._last_line = line
        if self._rounds:
            self._totals_before_it = self._totals_before_it.after(self._rounds[-1])
        self._rounds.append(self._migrated(self._rounds))

    def _migrated(self, earlier: list[RoundReport]) -> RoundReport:
        report = _from_version_2(self._last_line, earlier)
        report = replace(report, not_recorded=_what_it_lacks(report))
        if report.health is None:
            report = with_missing_verdict(report, self._totals_before_it, self._alerts_on)
        return report


def _what_it_lacks(report: RoundReport) -> str | None:
    if report.time is not None:
        return None
    first = "accuracy, label skew, groups, causes, " if report.health is None else ""
    return (
        f"an earlier release wrote it, so it holds no {first}times, figures by class or by client, "
        "evidence, or checks on the run itself"
    )


def with_missing_verdict(report: RoundReport, before: RunTotals, alerts_on: bool) -> RoundReport:
    """Judge a round of the first release, which logged its alerts and no verdict."""
    if report.round > _ROUNDS_BEFORE_ALERTS:
        report = replace(report, open_alerts=len(report.ongoing))
    return with_verdict(report, before.after(report), alerts_on)


def _from_version_2(line: Line, earlier: list[RoundReport]) -> RoundReport:
    """Read a round of format 2, or of format 1, which only has fewer fields.

    `earlier` are the rounds before it. Raises `ValueError` for anything but a round.
    """
    changes: Line = {}
    for key in ("alerts", "problems"):
        if isinstance(listed := line.get(key), list):
            changes[key] = [_as_todays_finding(finding) for finding in listed]
    remarks = []
    if isinstance(differences := line.get("differences"), dict):
        kept = dict(differences)
        changes["differences"] = kept
        for kind in _WITHDRAWN_DIFFERENCES:
            if kind in kept:
                remarks.append(f'it gave the difference "{kind}", as {kept.pop(kind)}')
    report = _with_old_band(from_data(RoundReport, line | changes), line, remarks)
    return report if "problems" in line else with_listed_problems(report, earlier)


def _as_todays_finding(finding: Any) -> Any:
    """Migrate an alert or a problem. What is neither is left for the check of types to refuse."""
    if not isinstance(finding, dict):
        return finding
    finding = {"client": None} | finding  # an alert of the run had no client
    if (cause := finding.get("cause")) in WITHDRAWN_CAUSES:
        message = f'{finding.get("message")} The cause was given as "{cause}".'
        return finding | {"cause": None, "message": message}
    return finding


def _with_old_band(report: RoundReport, line: Line, remarks: list[str]) -> RoundReport:
    """Keep the band that was recorded, say what kind it is, and keep what calibration said."""
    reasons = [_OLD_BAND if report.band else "no NMI was measured", *remarks]
    if calibrated := line.get("calibrated_band"):
        reasons.append(f"its calibration read {calibrated}")
    if doubt := line.get("calibration_reason"):
        reasons.append(f"its calibration had no verdict, as {doubt}")
    return replace(report, band_reason="; ".join(reasons), band_is_of_features=True)


def with_listed_problems(report: RoundReport, earlier: list[RoundReport]) -> RoundReport:
    """Give a round without `problems` those that its other fields list."""
    clients = dict(report.clients)
    for name, score in clients.items():
        if score.status is Status.FAILED and (score.reason or "").startswith("no reply"):
            clients[name] = replace(score, is_silent=True)
    is_lower_bound = (report.skew_reason or "").startswith("at least")
    report = replace(report, clients=clients, skew_is_lower_bound=is_lower_bound)
    before = {(problem.client, problem.check): problem for problem in _last_problems(earlier)}
    found = [*_listed(report, before), *_failures(report, earlier), *_of_the_run(report, before)]
    shifts = (alert for alert in report.alerts if alert.kind is AlertKind.FEDERATION_SHIFTED)
    shift = before.get((None, Check.SHIFT))
    if alert := next(shifts, None):
        found.append(_problem(alert, Check.SHIFT, shift.since if shift else report.round, report))
    elif shift and _is_recent(shift.as_of, earlier):
        found.append(shift)
    return replace(report, problems=by_urgency(found))


def _last_problems(rounds: list[RoundReport]) -> tuple[Problem, ...]:
    return rounds[-1].problems if rounds else ()


def _problem(alert: Alert, check: str, since: int, report: RoundReport, **more: Any) -> Problem:
    said = {each.name: getattr(alert, each.name) for each in fields(alert) if each.name != "cost"}
    return Problem(since=since, confirmed=True, check=check, as_of=report.round, **said | more)


def _listed(report: RoundReport, before: OpenProblems) -> Iterator[Problem]:
    """Yield those that the round lists, each in the words of its latest alert."""
    alerts = {(alert.client, _check_of(alert)): alert for alert in report.alerts}
    listed: list[tuple[str | None, Cause | None, AlertKind, int]] = []
    for cause, since in report.run_faults.items():
        listed.append((None, cause, AlertKind.RUN_FAULT, since))
    for name, since in report.ongoing.items():
        listed.append((name, None, AlertKind.CLIENT_CHANGED, since))
    for name, since in report.underserved.items():
        listed.append((name, None, AlertKind.CLIENT_UNDERSERVED, since))
    for client, own_cause, kind, since in listed:
        who = "The run" if client is None else show_name(client)
        if client == WITHHELD:
            who = "A client"
        bare = Alert(kind, client, f"{who} is at fault.", own_cause)
        key = client, _check_of(bare) or ""
        if key in alerts:
            yield _problem(alerts[key], key[1], since, report)
        elif key in before and before[key].since == since:
            yield before[key]
        else:
            yield replace(_problem(bare, key[1], since, report), as_of=since)


def _check_of(alert: Alert) -> str | None:
    if alert.kind is AlertKind.CLIENT_UNDERSERVED:
        return Check.EVALUATION
    if alert.is_of_drift:
        return Check.BEHAVIOUR
    return alert.cause if alert.client is None else None


def _failures(report: RoundReport, earlier: list[RoundReport]) -> Iterator[Problem]:
    def failure(name: str, status: Status, since: int, reason: str | None = None) -> Problem:
        alert = Alert(AlertKind.CLIENT_FAILED, name, status_message(name, status, since, reason))
        check = Check.REPLY if status is Status.FAILED else Check.WEIGHTS
        return _problem(alert, check, since, report, status=status)

    before = {each.client: each for each in _last_problems(earlier) if each.client and each.status}
    for name, problem in before.items():
        has_expired = problem.status is Status.FAILED and not _is_recent(problem.as_of, earlier)
        if not (has_expired or name in report.clients or name in (*report.departed, WITHHELD)):
            yield problem
    faulty = {name: score for name, score in report.clients.items() if score.status.is_fault}
    are_few = sum(score.is_silent for score in faulty.values()) < _MANY_SILENT * len(report.clients)
    for name, score in faulty.items():
        recent = (past for past in (*earlier[1 - _LONG_SILENT :], report) if name in past.clients)
        rounds = [past.round for past in recent if past.clients[name].status is score.status]
        if name in before and before[name].status is score.status:
            yield failure(name, score.status, before[name].since, score.reason)
        elif not (score.is_silent and are_few and len(rounds) < _LONG_SILENT):
            yield failure(name, score.status, rounds[0 if score.is_silent else -1], score.reason)
    if not report.clients:  # per_client=False leaves only the counts
        for status in Status:
            if status.is_fault and status in report.counts:
                yield failure(WITHHELD, status, report.round)


def _of_the_run(report: RoundReport, before: OpenProblems) -> Iterator[Problem]:
    def problem(check: str, text: str, status: Status | None = None, **more: Any) -> Problem:
        last = before.get((None, check))
        since = last.since if last and last.status is status else report.round
        message = status_message(None, status, since, text) if status else sentence(text)
        alert = Alert(AlertKind.RUN_FAULT, None, message)
        return _problem(alert, check, since, report, status=status, **more)

    if report.end and report.has_died:
        yield problem(Check.END, f"the run died of {report.end.reason}")
    elif report.status.is_fault:
        yield problem(Check.ROUND, report.reason or "", report.status)
    if report.damage:
        evidence = (report.damage_evidence,) if report.damage_evidence else ()
        yield problem(Check.DAMAGE, report.damage, evidence=evidence)
    if report.is_unchanged and not (report.unjudged or report.run_faults):
        yield problem(Cause.STALLED, "no client changed the model")


def _is_recent(number: int, earlier: list[RoundReport]) -> bool:
    return any(report.round == number for report in earlier[1 - _RECENT_ROUNDS :])
