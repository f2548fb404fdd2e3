"""What follows from a round's open problems: the fields that list them, and the verdict."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from flwr_nmi.records.bands import Band
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import AlertKind, Check, Problem
from flwr_nmi.records.reports import WITHHELD, RoundReport
from flwr_nmi.records.statuses import Health, Status
from flwr_nmi.runtime.text import plural, printable, show_name, show_names

_MOST_NAMED = 3
_OF_A_STATUS = {
    Status.FAILED: "failed",
    Status.NON_FINITE: "sent NaN or infinity",
    Status.INCOMPATIBLE: "sent weights that do not fit",
    Status.COLLAPSED: "sent a dead model",
}
_OF_A_ROUND = {
    Status.FAILED: "Rounds have failed",
    Status.NON_FINITE: "Rounds have ended in NaN or infinity",
    Status.INCOMPATIBLE: "The weights have not fitted the model",
    Status.COLLAPSED: "The model has given the same for every sample",
}
_OF_A_CAUSE: dict[Cause | None, str] = {
    Cause.RELABELLED: "had labels that seem swapped",
    Cause.INPUTS: "had inputs that seem broken",
    Cause.OTHER_INPUTS: "had inputs of another kind",
    Cause.STALLED: "not trained",
    Cause.WRONG_START: "trained from the wrong model",
    Cause.EXAMPLE_COUNT: "reported an odd number of examples",
    Cause.DIVERGED: "diverged",
}


def with_problems(
    report: RoundReport, problems: tuple[Problem, ...], clients_are_judged: bool
) -> RoundReport:
    """Return the report with `problems`, and with every field that restates them."""
    confirmed = [problem for problem in problems if problem.confirmed]
    ongoing = _earliest(each for each in confirmed if each.is_of_drift)
    underserved = _earliest(each for each in confirmed if each.kind is AlertKind.CLIENT_UNDERSERVED)
    run_faults = {
        each.cause: each.since for each in confirmed if each.client is None and each.cause
    }
    damage = next((each for each in confirmed if each.check == Check.DAMAGE), None)
    count = len(ongoing) + bool(run_faults)
    return replace(
        report,
        problems=problems,
        ongoing=ongoing,
        run_faults=run_faults,
        underserved=underserved,
        damage=_as_clause(damage.message) if damage else None,
        damage_evidence=next(iter(damage.evidence), None) if damage else None,
        open_alerts=count if count or clients_are_judged else None,
    )


def by_urgency(problems: Iterable[Problem]) -> tuple[Problem, ...]:
    """Sort problems so that the most pressing come first."""

    def urgency(problem: Problem) -> tuple[bool, int, int, str]:
        return not problem.confirmed, _rank(problem), problem.since, problem.client or ""

    return tuple(sorted(problems, key=urgency))


def _rank(problem: Problem) -> int:
    """Rank a root cause before what may follow from it, and a client's error reply last."""
    if problem.client is not None:
        return 6 if problem.status is Status.FAILED else 5
    if problem.cause:
        return 2 if problem.cause is Cause.NOT_LEARNING else 1
    if problem.check == Check.END:
        return 0
    return 4 if problem.check == Check.SHIFT else 3


def _earliest(problems: Iterable[Problem]) -> dict[str, int]:
    """Return the round in which each client's first problem began."""
    found: dict[str, int] = {}
    for problem in problems:
        found.setdefault(problem.client or "", problem.since)
    return found


@dataclass(frozen=True)
class RunTotals:
    """The rounds so far, their alerts, and whether any had an NMI."""

    rounds: int = 0
    alerts: int = 0
    has_nmi: bool = False

    def after(self, report: RoundReport) -> "RunTotals":
        has_nmi = self.has_nmi or report.nmi is not None
        return RunTotals(self.rounds + 1, self.alerts + len(report.alerts), has_nmi)


def with_verdict(report: RoundReport, totals: RunTotals, alerts_on: bool) -> RoundReport:
    """Return the report with its health.

    The verdict reads the report alone, so it can name no client that was withheld.
    """
    health, reason = _judge(report, totals, alerts_on)
    return replace(report, health=health, health_reason=reason)


def _judge(report: RoundReport, totals: RunTotals, alerts_on: bool) -> tuple[Health, str]:
    missed = _missed_class(report)
    if confirmed := [problem for problem in report.problems if problem.confirmed]:
        return Health.NEEDS_ATTENTION, "; ".join([*in_short(confirmed), *missed])
    is_checkpoint = not report.counts and report.loss is not None and not report.accuracy_reason
    if not (report.is_measured or is_checkpoint):
        return Health.CANNOT_TELL, f"round {report.round} was not scored"
    if report.status is Status.NOT_MEASURABLE and Status.OK in report.counts and report.reason:
        return Health.CANNOT_TELL, f"in round {report.round}, {report.reason}"
    if not alerts_on:
        return Health.CANNOT_TELL, "alerts were off (sensitivity=0)"
    doubts = []
    if report.problems:
        doubts.append(f"{'; '.join(in_short(report.problems))}, but no fault is proven")
    if report.unjudged:
        doubts.append(report.unjudged)
    if doubts or missed:
        return Health.CANNOT_TELL, "; ".join([*doubts, *missed])
    if is_checkpoint:
        return Health.HEALTHY, "the global model is sound; no client's weights were given"
    return Health.HEALTHY, "; ".join(filter(None, [_why_healthy(report, totals), report.unchecked]))


def _missed_class(report: RoundReport) -> list[str]:
    """Name the first class that the model misses, unless a greater fault explains that."""
    if report.accuracy_reason or report.damage or report.run_faults:
        return []
    missed = [weak for weak in report.weak_classes if weak.is_missed]
    return [f"the model all but never finds {weak}" for weak in missed[:1]]


def in_short(problems: Sequence[Problem]) -> list[str]:
    """Return the run's own problems, and then the first few clients', with like ones said once."""
    first: dict[str, Problem] = {}
    for problem in problems:
        if problem.client is not None:
            first.setdefault(problem.client, problem)
    alike: dict[str, list[str]] = {}
    for client, problem in first.items():
        who = "an unnamed client" if client == WITHHELD else client
        alike.setdefault(f"{trouble_in_words(problem)} since round {problem.since}", []).append(who)
    said = []
    for trouble, names in list(alike.items())[:_MOST_NAMED]:
        said.append(f"{show_names(names)} {'has' if len(names) == 1 else 'have'} {trouble}")
    if unsaid := sum(map(len, list(alike.values())[_MOST_NAMED:])):
        said.append(plural(unsaid, "more client"))
    of_the_run = [_as_clause(problem.message) for problem in problems if problem.client is None]
    return of_the_run + said


def trouble_in_words(problem: Problem) -> str:
    """Return what follows "c1 has" or "c1 and c2 have"."""
    if problem.status:
        return _OF_A_STATUS.get(problem.status, "not been scored")
    if problem.kind is AlertKind.CLIENT_UNDERSERVED:
        return "been served badly"
    if not problem.confirmed:
        return "behaved unusually"
    return _OF_A_CAUSE.get(problem.cause, "made the model worse")


def status_message(client: str | None, status: Status, since: int, reason: str | None) -> str:
    """Say since when a client, or with `None` the run, has had a status."""
    what = _OF_A_ROUND.get(status, "Rounds have not been scored")
    if client is not None:
        what = f"{show_name(client)} has {_OF_A_STATUS.get(status, 'not been scored')}"
    why = f": {printable(reason).removesuffix('.')}" if reason else ""
    return f"{what} since round {since}{why}."


def _as_clause(message: str) -> str:
    return f"{message[:1].lower()}{message[1:].removesuffix('.')}"


def _why_healthy(report: RoundReport, totals: RunTotals) -> str:
    if report.served_worst:
        name, why = next(iter(report.served_worst.items()))
        return f"no client is at fault, but {show_name(name)} is served worst: {why}"
    if silent := sum(score.is_silent for score in report.clients.values()):
        return f"no client stands out, but {silent:,} did not reply"
    if heterogeneity := _heterogeneity(report):
        return f"no client stands out, but {heterogeneity}"
    if totals.alerts:
        return f"nothing is open, after {plural(totals.alerts, 'earlier alert')}"
    return f"no alerts in {plural(totals.rounds, 'round')}"


def _heterogeneity(report: RoundReport) -> str | None:
    if report.groups:
        return f"the clients fall into {len(report.groups)} groups"
    if difference := report.data_difference:
        return f"the clients' {difference} seem to differ"
    if report.band and report.band.level >= Band.MODERATE.level:
        return f"heterogeneity is {report.band}"
    return None
