"""A round in two steps, so that something can happen between them.

`assess` measures and judges the clients. `commit` takes the aggregate, and gives the next state
and the report. Neither changes the state that it is given, and no model is run twice.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from flwr_nmi.conclusions import add_costs, describe_data, judge_model
from flwr_nmi.findings.alerts.detector import AlertDetector, AlertMemory
from flwr_nmi.findings.calibration.calibrator import Calibrator
from flwr_nmi.findings.health import judge_health
from flwr_nmi.findings.summary import summarize, with_size, without_clients
from flwr_nmi.measuring.comparison import Measurement, Profiles
from flwr_nmi.measuring.global_models import GlobalModel, remember
from flwr_nmi.measuring.reference import Reference
from flwr_nmi.measuring.rotation import Turns, pick_clients
from flwr_nmi.measuring.scorer import Scorer
from flwr_nmi.quarantine import Choice, record_choice
from flwr_nmi.records import WITHHELD, RoundReport, Status, UnscorableError
from flwr_nmi.replies import Replies
from flwr_nmi.settings import Settings
from flwr_nmi.state import MonitorState


@dataclass(frozen=True)
class Assessment:
    """The clients' scores and alerts in `report`, and what `commit` needs to finish the round."""

    report: RoundReport
    replies: Replies
    profiles: Profiles
    start: GlobalModel
    reference: Reference | None
    is_stand_in: bool  # the starting model took the place of a broken aggregate
    turns: Turns
    alerts: AlertMemory


def assess(
    scorer: Scorer,
    state: MonitorState,
    start: GlobalModel,
    replies: Replies,
    aggregate: GlobalModel | None = None,
    also: Container[str] = (),
) -> Assessment:
    """Score and judge the clients: those whose turn it is under `max_clients`, and `also` these.

    Before aggregation there is no `aggregate`, and they are compared with the starting model.
    """
    settings = scorer.settings
    against = aggregate if aggregate and settings.reference == "aggregated" else start
    self_scored = sorted(name for name, score in replies.reported.items() if score.is_measured)
    if self_scored and not replies.weights:  # a client can only compare with what it received
        against = start

    turns, names = pick_clients(state.turns, replies.weights, settings.max_clients)
    names = list(dict.fromkeys([*names, *(name for name in replies.weights if name in also)]))
    fetches = [replies.weights[name] for name in names]
    measurements, reference = scorer.score_payloads(fetches, start, against)
    measured = dict(zip(names, measurements, strict=True))
    found = {**replies.reported, **{name: each.score for name, each in measured.items()}}
    clients = {name: with_size(found[name], replies.num_examples[name]) for name in sorted(found)}

    is_stand_in = reference is not None and against is not start and against.problem is not None
    report = RoundReport(
        replies.round,
        Status.OK,
        reference="previous" if against is start or is_stand_in else "aggregated",
        clients=clients,
        self_scored=tuple(self_scored),
    )
    profiles = _profiles(scorer, measured, reference, are_self_scored=bool(self_scored))
    detector = _detector(settings, state)
    try:
        report = detector.review(report, profiles)
    except Exception as error:
        report = replace(report, unjudged=scorer.guard.handle("check for alerts", error))
    return Assessment(
        report, replies, profiles, start, reference, is_stand_in, turns, detector.memory
    )


def commit(
    scorer: Scorer,
    state: MonitorState,
    assessment: Assessment,
    aggregate: GlobalModel,
    calibrator: Calibrator | None = None,
    choice: Choice | None = None,
) -> tuple[MonitorState, RoundReport]:
    """The next state, and the round's report. `choice` is what quarantine did, if it is on."""
    settings, assessed = scorer.settings, assessment.report
    start, reference = assessment.start, assessment.reference
    global_nmi = scorer.global_nmi(start, aggregate, reference, state.last_global)
    problem = _find_problem(assessment, aggregate, scorer.reader.reads_deltas)
    # Scores against another model than usual would make the round's mean jump.
    apart = assessed.clients if assessment.is_stand_in else assessed.scored_apart
    report = summarize(
        replace(assessed, global_nmi=global_nmi), problem, settings.thresholds, apart
    )
    if start.snapshot is None and report.status is Status.NOT_MEASURABLE:
        report = replace(report, global_nmi=None)  # a layer that no client changed shows nothing

    if calibrator:
        memory, report = calibrator.calibrate(
            state.calibration, report, start, aggregate, reference
        )
        state = replace(state, calibration=memory)
    state = replace(state, turns=assessment.turns, alerts=assessment.alerts)
    state, report = describe_data(scorer, state, report, assessment.profiles)
    state, report = judge_model(scorer, state, report, start, aggregate)
    report = add_costs(scorer, report, assessment.replies, start, aggregate)
    if choice:
        held, report = record_choice(state.quarantined, choice, assessment.replies.offered, report)
        state = replace(state, quarantined=held)
    if not settings.per_client:
        report = without_clients(report, global_is_broken=problem is not None)

    is_clustered = reference is not None and reference.model is aggregate.snapshot
    clustering = reference.clustering if reference and is_clustered else None
    state = replace(state, last_global=remember(state.last_global, start, aggregate, clustering))
    return conclude(scorer, state, report)


def conclude(
    scorer: Scorer, state: MonitorState, report: RoundReport
) -> tuple[MonitorState, RoundReport]:
    """Give the verdict. A round that could not be measured at all gets one too."""
    health, report = judge_health(state.health, report, alerts_on=scorer.settings.sensitivity > 0)
    report = replace(report, restarted=state.numbering.is_restart)
    return replace(state, health=health, numbering=state.numbering.after(report.round)), report


def miss(
    scorer: Scorer, state: MonitorState, report: RoundReport, choice: Choice | None = None
) -> tuple[MonitorState, RoundReport]:
    """Finish a round in which nothing was measured. Open alerts stay open."""
    settings = scorer.settings
    report = _detector(settings, state).review(replace(report, damage=state.quality.damage))
    state, report = describe_data(scorer, state, report, Profiles())
    if choice:
        held, report = record_choice(state.quarantined, choice, choice.left_out, report)
        state = replace(state, quarantined=held)
    if not settings.per_client:
        report = without_clients(report, global_is_broken=True)
    return conclude(scorer, state, report)


def replay(scorer: Scorer, state: MonitorState, rounds: Sequence[RoundReport]) -> MonitorState:
    """The state after logged rounds, as far as a log tells it."""
    detector = AlertDetector(scorer.settings.sensitivity, memory=state.alerts)
    for report in rounds:
        detector.recall(report)
        state, _ = conclude(scorer, state, report)
        named = (name for name in report.held_after(state.quarantined) if name != WITHHELD)
        # A log does not show how many unscored rounds followed, so it is taken that all did.
        numbering = replace(state.numbering, last=report.round + scorer.settings.every - 1)
        state = replace(state, quarantined=tuple(named), numbering=numbering)
    return replace(state, alerts=detector.memory)


def _profiles(
    scorer: Scorer,
    measured: Mapping[str, Measurement],
    reference: Reference | None,
    are_self_scored: bool,
) -> Profiles:
    found = {name: each.profile for name, each in measured.items() if each.profile}
    if found and reference and reference.profiler:
        return Profiles(found, reference.profiler.prior)
    if reason := scorer.runner.why_no_profile:
        return Profiles(why_none=reason)
    if are_self_scored:
        return Profiles(why_none="clients that score themselves send nothing of their labels")
    if reference and not reference.profiler:
        return Profiles(why_none="it needs the starting model's outputs; pass previous_weights")
    return Profiles()


def _detector(settings: Settings, state: MonitorState) -> AlertDetector:
    return AlertDetector(
        settings.sensitivity, settings.per_client, settings.class_names, state.alerts
    )


def _find_problem(
    assessment: Assessment, aggregate: GlobalModel, reads_deltas: bool
) -> UnscorableError | None:
    """What is wrong with a global model that the round depends on."""
    needs_start = reads_deltas or assessment.report.reference == "previous"
    return aggregate.problem or (assessment.start.problem if needs_start else None)
