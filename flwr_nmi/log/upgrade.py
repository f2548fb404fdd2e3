"""Give a round from an earlier release the fields that it lacks, above all its problems."""

from collections.abc import Iterator
from dataclasses import replace

from flwr_nmi.records.causes import Cause
from flwr_nmi.records.reports import WITHHELD, Alert, AlertKind, Check, Problem, RoundReport, Status
from flwr_nmi.records.verdict import by_urgency
from flwr_nmi.runtime.text import printable, sentence, show_name

# The rules by which those releases judged: for how many rounds an error reply or a shift needed
# attention, and the share of the clients and the rounds from which silence did.
_RECENT_ROUNDS, _MANY_SILENT, _LONG_SILENT = 5, 1 / 3, 3


def upgraded(report: RoundReport, earlier: list[RoundReport]) -> RoundReport:
    """`earlier` are the rounds before it, upgraded. What it did hold stays as it is."""
    silent = {
        name: replace(score, is_silent=True)
        for name, score in report.clients.items()
        if score.status is Status.FAILED and (score.reason or "").startswith("no reply")
    }
    is_lower_bound = (report.skew_reason or "").startswith("at least")
    report = replace(
        report, clients={**report.clients, **silent}, skew_is_lower_bound=is_lower_bound
    )
    before = {(p.client, p.check): p for last in earlier[-1:] for p in last.problems}
    found = [*_listed(report, before), *_failures(report, earlier), *_of_the_run(report, earlier)]
    return replace(report, problems=by_urgency(found))


def _listed(
    report: RoundReport, before: dict[tuple[str | None, str], Problem]
) -> Iterator[Problem]:
    """Those that the round lists, each in the words of its latest alert."""
    alerts = {(alert.client, _check_of(alert)): alert for alert in report.alerts}
    listed: list[tuple[str | None, str, int, AlertKind, Cause | None]] = [
        *((None, cause, n, AlertKind.RUN_FAULT, cause) for cause, n in report.run_faults.items()),
        *(
            (c, Check.BEHAVIOUR, n, AlertKind.CLIENT_CHANGED, None)
            for c, n in report.ongoing.items()
        ),
        *(
            (c, Check.EVALUATION, n, AlertKind.CLIENT_UNDERSERVED, None)
            for c, n in report.underserved.items()
        ),
    ]
    for client, check, since, kind, cause in listed:
        if alert := alerts.get((client, check)):
            yield Problem(
                client,
                alert.kind,
                alert.cause,
                since,
                True,
                alert.message,
                alert.evidence,
                check,
                report.round,
                alert.classes,
            )
        elif (problem := before.get((client, check))) and problem.since == since:
            yield problem
        else:
            who = (
                "The run"
                if client is None
                else "A client"
                if client == WITHHELD
                else show_name(client)
            )
            yield Problem(client, kind, cause, since, True, f"{who} is at fault.", (), check, since)


def _check_of(alert: Alert) -> str | None:
    if alert.kind is AlertKind.CLIENT_UNDERSERVED:
        return Check.EVALUATION
    return Check.BEHAVIOUR if alert.is_of_drift else alert.cause if alert.client is None else None


def _failures(report: RoundReport, earlier: list[RoundReport]) -> Iterator[Problem]:
    before = {p.client: p for last in earlier[-1:] for p in last.problems if p.client and p.status}
    for name, problem in before.items():
        has_expired = problem.status is Status.FAILED and not _is_recent(problem.as_of, earlier)
        if not (
            has_expired or name in report.clients or name in report.departed or name == WITHHELD
        ):
            yield problem
    faulty = {name: score for name, score in report.clients.items() if score.status.is_fault}
    are_few = sum(score.is_silent for score in faulty.values()) < _MANY_SILENT * len(report.clients)
    for name, score in faulty.items():
        rounds = [report.round]
        for past in earlier[-1:-_LONG_SILENT:-1]:
            if name in past.clients and past.clients[name].status is score.status:
                rounds.append(past.round)
        was_open = name in before and before[name].status is score.status
        if was_open or not (score.is_silent and are_few and len(rounds) < _LONG_SILENT):
            since = (
                before[name].since if was_open else rounds[-1] if score.is_silent else report.round
            )
            yield _failure(name, score.status, since, report.round, score.reason)
    for status in Status if not report.clients else ():  # per_client=False
        if status.is_fault and status in report.counts:
            yield _failure(WITHHELD, status, report.round, report.round, None)


def _failure(name: str, status: Status, since: int, number: int, reason: str | None) -> Problem:
    why = f": {printable(reason).removesuffix('.')}" if reason else ""
    message = f"{show_name(name)} reads {status} since round {since}{why}."
    check = Check.REPLY if status is Status.FAILED else Check.WEIGHTS
    return Problem(
        name, AlertKind.CLIENT_FAILED, None, since, True, message, (), check, number, (), status
    )


def _of_the_run(report: RoundReport, earlier: list[RoundReport]) -> Iterator[Problem]:
    before = {p.check: p for last in earlier[-1:] for p in last.problems if p.client is None}

    def problem(check: str, text: str, status: Status | None = None) -> Problem:
        since = (
            before[check].since
            if check in before and before[check].status is status
            else report.round
        )
        message = sentence(
            text if status is None else f"rounds are {status} since round {since}{text}"
        )
        return Problem(
            None,
            AlertKind.RUN_FAULT,
            None,
            since,
            True,
            message,
            (),
            check,
            report.round,
            (),
            status,
        )

    if report.end and report.has_died:
        yield problem(Check.END, f"the run died of {report.end.reason}")
    elif report.status.is_fault:
        yield problem(Check.ROUND, f": {report.reason}" * bool(report.reason), report.status)
    if report.damage:
        evidence = (report.damage_evidence,) if report.damage_evidence else ()
        yield replace(problem(Check.DAMAGE, report.damage), evidence=evidence)
    if {s.update_norm for s in report.clients.values() if s.is_measured} == {0} and not (
        report.unjudged or report.run_faults
    ):
        yield problem(Cause.STALLED, "no client changed the model")
    shifts = [alert for alert in report.alerts if alert.kind is AlertKind.FEDERATION_SHIFTED]
    if shifts:
        yield replace(
            problem(Check.SHIFT, shifts[0].message),
            kind=shifts[0].kind,
            evidence=shifts[0].evidence,
        )
    elif (shift := before.get(Check.SHIFT)) and _is_recent(shift.as_of, earlier):
        yield shift


def _is_recent(number: int, earlier: list[RoundReport]) -> bool:
    return any(report.round == number for report in earlier[1 - _RECENT_ROUNDS :])
