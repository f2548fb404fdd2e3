"""Run the checks on the whole run, and name the root cause once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from flwr_nmi import thresholds as th
from flwr_nmi.findings.checks import progress, public_data, server, training
from flwr_nmi.findings.checks.clients import CLIENT_CHECKS
from flwr_nmi.findings.checks.fault import Fault, Streak, extend, is_news
from flwr_nmi.findings.checks.progress import Progress, Standing
from flwr_nmi.findings.checks.view import RunView
from flwr_nmi.findings.finding import Finding
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.metrics.outputs import Grade
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.reports import Alert, AlertKind, RoundReport, Status
from flwr_nmi.records.site_figures import SiteFigures, site_means

# In order, as an earlier fault can cause a later one. These read the weights, and prove a fault.
DIRECT_CHECKS = (
    server.variance_is_negative,
    server.model_is_not_updated,
    server.aggregate_is_not_sent,
    server.weights_are_scaled,
    server.step_goes_backwards,
    server.statistics_do_not_follow,
    server.step_drowns_the_updates,
    training.most_clients_share_a_fault,
    training.nobody_trains,
    training.replies_are_identical,
    training.weights_are_rounded,
    training.training_breaks_the_model,
)
# These read the outcome, which one site's data can spoil as well.
OUTCOME_CHECKS = (
    public_data.inputs_are_on_another_scale,
    public_data.labels_are_in_another_order,
    public_data.sites_do_far_better,
)

_WEIGHT_CHECKS = "aggregation, wrong-start, identical-replies and growing weights"


@dataclass(frozen=True)
class RunMemory:
    """`evaluations` and `rescaling` are as in a `RunView`."""

    rounds: int = 0
    progress: Progress = field(default_factory=Progress)
    streak: Streak | None = None
    evaluations: tuple[SiteFigures, ...] = ()
    rescaling: Fault | None = None


def check_run(
    memory: RunMemory, now: Measurements, report: RoundReport
) -> tuple[RunMemory, RoundReport]:
    if not now.settings.sensitivity:
        return RunMemory(), report
    before, clients = memory.streak, CLIENT_CHECKS.memory_in(now.memories)
    grade = None if report.accuracy_reason else now.scorer.backend.grade(now.aggregate.output)
    if standing := _standing(memory, now, report, grade):
        memory = replace(memory, rounds=memory.rounds + 1, progress=memory.progress.after(standing))
    run = RunView(
        now, report, memory.progress, grade, memory.evaluations, clients.common, memory.rescaling
    )
    if standing and _is_time_to_rescale(memory, run):
        memory = replace(memory, rescaling=public_data.try_other_scales(run))
        run = replace(run, rescaling=memory.rescaling)

    streak = _follow(before, run, [] if clients.harmful else [*_faults(run)])
    if before and before.is_open and not streak:  # the model gets time to learn anew
        memory = replace(memory, progress=replace(memory.progress, recent=()))
    report = replace(report, unchecked=_why_unchecked(now))
    if standing and not standing.has_learned and not (report.damage or report.unjudged):
        how = "nothing" if (standing.skill or 0) < 0.05 else "little"
        may_be_quoted = grade or now.settings.per_client  # a mean may be of a single site
        why = f": {standing}" if may_be_quoted else ", by the sites' own figures"
        report = replace(report, unjudged=f"the model has learned {how} yet{why}")
    if streak and streak.is_open:
        report = _with_fault(report, streak, is_news(before, streak), keep=clients.open)
    return replace(memory, streak=streak), report


def _standing(
    memory: RunMemory, now: Measurements, report: RoundReport, grade: Grade | None
) -> Standing | None:
    backend = now.scorer.backend
    if grade:
        is_multilabel = grade.accuracy is not None and backend.choices is None
        return progress.by_labels(grade, backend.choices, is_multilabel)
    if now.aggregate.problem or not report.is_measured:
        return None
    trained = site_means(report)
    means = {**(trained.means if trained else {})}
    means = {**memory.evaluations[-1]} if memory.evaluations else means
    return progress.by_sites(means, backend.choices, memory.progress.first_loss)


def _is_time_to_rescale(memory: RunMemory, run: RunView) -> bool:
    if run.grade is None or memory.rounds < th.FIRST_RESCALING or memory.rounds.bit_count() > 1:
        return False
    classes = run.now.scorer.backend.choices
    is_worse_than_a_guess = classes is not None and run.grade.loss > math.log(classes)
    is_explained = memory.streak is not None and memory.streak.fault.cause is not Cause.PUBLIC_DATA
    is_bad = run.progress.is_near_chance or is_worse_than_a_guess
    return memory.rescaling is not None or (
        is_bad and not (is_explained and run.now.run_is_at_fault)
    )


def _faults(run: RunView) -> Iterator[Fault]:
    checks = [*DIRECT_CHECKS, *(() if run.report.ongoing else OUTCOME_CHECKS)]
    yield from (fault for check in (*checks, training.loss_runs_away) if (fault := check(run)))
    if run.progress.has_stopped and not (run.report.ongoing or run.report.damage):
        yield _not_learning(run)


def _follow(before: Streak | None, run: RunView, faults: list[Fault]) -> Streak | None:
    """The earliest fault is the root cause. What shows while the model is bad follows from it."""
    first, problem = next(iter(faults), None), run.now.aggregate.problem
    if before is None:
        return extend(None, first, run.report.round)
    same = next((fault for fault in faults if fault.cause is before.fault.cause), None)
    is_certain = first is not None and first.turns == 1
    if before.fault.cause is not Cause.NOT_LEARNING and not same:
        has_died = bool(problem and problem.status is Status.COLLAPSED)
        if has_died or (first and is_certain and first.cause is Cause.DIVERGED):
            return replace(before, is_open=True)  # no further round could confirm it
        if before.is_open and (
            problem or not run.report.is_measured or (first and run.is_going_badly)
        ):
            return before
    is_settled = before.is_open and before.fault.cause is not Cause.NOT_LEARNING
    return extend(
        before, first if is_certain and not is_settled else same or first, run.report.round
    )


def _not_learning(run: RunView) -> Fault:
    standing = run.progress.recent[-1]
    ruled_out = "the server's step, the clients' starting models, stalls and divergence"
    if run.grade:
        ruled_out = f"{ruled_out}, or in the public data's scale and label order"
    looked = "" if _why_unchecked(run.now) else f"; no fault shows in {ruled_out}"
    text = f"the model has made no progress for {th.ROUNDS_TO_STOP} rounds, as {standing}{looked}"
    return Fault(Cause.NOT_LEARNING, text, (standing.figure,))


def _why_unchecked(now: Measurements) -> str | None:
    if now.replies.reported and not now.replies.weights and now.replies.offered:
        why = "the server sees no client's weights, as under secure aggregation"
        return f"{_WEIGHT_CHECKS} cannot be checked, since {why}"
    if now.replies.weights and len(now.clients) < len(now.replies.weights):
        return "aggregation cannot be checked, since max_clients leaves some replies unread"
    return None


def _with_fault(
    report: RoundReport, streak: Streak, is_new: bool, keep: dict[str, Streak]
) -> RoundReport:
    """Alerts that blame a site's data are withdrawn. Those in `keep` rest on checks."""
    fault = streak.fault
    message = f"The run is at fault since round {streak.since} ({fault.cause}): {fault.text}."
    alerts = [Alert(AlertKind.RUN_FAULT, None, message, fault.cause, evidence=fault.evidence)]
    ongoing = {name: since for name, since in report.ongoing.items() if name in keep}
    return replace(
        report,
        alerts=(*alerts * is_new, *(alert for alert in report.alerts if alert.client in keep)),
        ongoing=ongoing,
        open_alerts=len(ongoing) + 1,
        run_faults={fault.cause: streak.since},
    )


def _note_evaluation(memory: RunMemory, report: RoundReport) -> tuple[RunMemory, RoundReport]:
    if (means := site_means(report)) and not means.are_from_training:
        memory = replace(memory, evaluations=(*memory.evaluations[:1], means.means))
    return memory, report


RUN_CHECKS = Finding(
    "run_checks",
    "check the run",
    RunMemory,
    check_run,
    decides_health=True,
    after_evaluation=_note_evaluation,
)
