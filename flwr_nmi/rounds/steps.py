"""A round in two steps, so that quarantine and aggregation can happen between them.

`assess` measures the clients and judges them. `commit` takes the aggregate, and gives the next
state and the report. Neither changes the state that it is given, and no model is run twice.
"""

from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace

from flwr_nmi.findings.behaviour.detector import BEHAVIOUR, BehaviourDetector
from flwr_nmi.findings.failures import observe_end
from flwr_nmi.findings.registry import FINDINGS
from flwr_nmi.measuring.global_models import GlobalModel, remember
from flwr_nmi.measuring.measurements import Measurements, Profiles, SampledUpdates
from flwr_nmi.measuring.replies import Replies
from flwr_nmi.measuring.scorer import Scorer
from flwr_nmi.records.figures import Figures
from flwr_nmi.records.reports import WITHHELD, RoundReport, RunEnd, Status
from flwr_nmi.records.verdict import with_verdict
from flwr_nmi.rounds.privacy import withhold_clients
from flwr_nmi.rounds.quarantine import QuarantineChoice, record_choice
from flwr_nmi.rounds.scheduling import Turns, pick_clients
from flwr_nmi.rounds.state import MonitorState
from flwr_nmi.rounds.summary import summarize
from flwr_nmi.settings import Settings
from flwr_nmi.tracker import Observation, Track, Tracker


@dataclass(frozen=True)
class Assessment:
    """The clients' scores and alerts in `report`, and what `commit` needs to finish the round."""

    report: RoundReport
    measurements: Measurements
    turns: Turns
    start_stood_in: bool  # for a broken aggregate, as the model to compare the clients with


def assess(
    scorer: Scorer,
    state: MonitorState,
    start: GlobalModel,
    replies: Replies,
    aggregate: GlobalModel | None = None,
    also: Container[str | None] = (),
) -> Assessment:
    """Score and judge the clients: those whose turn it is under `max_clients`, and `also` these.

    Before aggregation there is no `aggregate`, and they are compared with the starting model.
    """
    settings = scorer.settings
    against = aggregate if aggregate and settings.reference == "aggregated" else start
    if replies.self_scored and not replies.weights:  # they compared with what they received
        against = start

    turns, names = pick_clients(state.turns, replies.weights, settings.max_clients)
    names = list(dict.fromkeys([*names, *(name for name in replies.weights if name in also)]))
    fetches = [replies.weights[name] for name in names]
    measured, reference = scorer.score_payloads(fetches, start, against, state.watches_outputs)
    clients = dict(zip(names, measured, strict=True))
    scores = {**replies.reported, **{name: client.score for name, client in clients.items()}}

    start_stood_in = reference is not None and against is not start and against.problem is not None
    report = RoundReport(
        replies.round,
        Status.OK,
        reference="previous" if against is start or start_stood_in else "aggregated",
        clients={name: replies.with_claims(name, scores[name]) for name in sorted(scores)},
        self_scored=replies.self_scored,
        watches_outputs=bool(reference and reference.watches_outputs),
    )
    now = Measurements(scorer, state.memories, replies, clients, start, reference=reference)
    now = replace(now, recent=state.recent, updates=_sample_updates(now), tracker=state.tracker)
    now, report = _run_findings(now, report, before_aggregation=True)
    return Assessment(report, now, turns, start_stood_in)


def commit(
    scorer: Scorer,
    state: MonitorState,
    assessment: Assessment,
    aggregate: GlobalModel,
    choice: QuarantineChoice | None = None,
    end: RunEnd | None = None,
) -> tuple[MonitorState, RoundReport]:
    """The next state, and the round's report. `choice` is what quarantine did, if it is on.

    `end` is given if the run died in aggregation.
    """
    left_out, report = choice.left_out if choice else (), assessment.report
    now = replace(assessment.measurements, aggregate=aggregate, left_out=left_out)
    start, reference = now.start, now.reference
    global_nmi = scorer.global_nmi(start, aggregate, reference, state.last_global)
    needs_start = scorer.backend.reads_deltas or report.reference == "previous"
    problem = aggregate.problem or (start.problem if needs_start else None)
    # Scores against another model than usual would make the round's mean jump.
    apart = report.clients if assessment.start_stood_in else report.scored_apart
    report = summarize(report, problem, apart)
    # Without a starting model, a layer that no client changed would give a global NMI of 1.
    if start.snapshot or not report.clients or report.status is not Status.NOT_MEASURABLE:
        report = replace(report, global_nmi=global_nmi)

    is_clustered = reference is not None and reference.model is aggregate.snapshot
    clustering = reference.clustering if reference and is_clustered else None
    last_global = remember(state.last_global, start, aggregate, clustering)
    recent = state.recent.after(report.round, now.updates, now.aggregate_sample)
    if left_out and now.updates:
        now = replace(now, updates=now.updates.without(left_out))
    state = replace(state, turns=assessment.turns, last_global=last_global, recent=recent)
    return _finish(state, now, replace(report, end=end), choice, now.replies.offered, bool(problem))


def miss(
    scorer: Scorer, state: MonitorState, report: RoundReport, choice: QuarantineChoice | None = None
) -> tuple[MonitorState, RoundReport]:
    """Finish a round in which nothing was measured. Open problems stay open."""
    now = Measurements(scorer, state.memories, Replies(report.round), tracker=state.tracker)
    now, report = _run_findings(now, report, before_aggregation=True)
    replied = choice.left_out if choice else ()
    return _finish(state, now, report, choice, replied, global_is_broken=True)


def add_evaluations(
    scorer: Scorer, state: MonitorState, report: RoundReport, evaluations: Mapping[str, Figures]
) -> tuple[MonitorState, RoundReport]:
    """Add the clients' evaluation of its model to the last round, and judge it again."""
    memories, report = dict(state.memories), replace(report, evaluations=evaluations)
    observations: list[Observation] = []
    for finding in FINDINGS:
        if finding.after_evaluation:
            with scorer.guard(finding.task):
                memory = finding.memory_in(memories)
                memory, report, found = finding.after_evaluation(memory, state.tracker, report)
                memories[finding.name] = memory
                observations += found
    return _revise(scorer.settings, replace(state, memories=memories), report, observations)


def add_end(
    settings: Settings, state: MonitorState, report: RoundReport, end: RunEnd
) -> tuple[MonitorState, RoundReport]:
    report = replace(report, end=end)
    return _revise(settings, state, report, observe_end(report))


def replay(scorer: Scorer, state: MonitorState, rounds: Sequence[RoundReport]) -> MonitorState:
    """The state after logged rounds, as far as a log tells it. It has the log's problems."""
    settings = scorer.settings
    for report in rounds:
        detector = BehaviourDetector(state.tracker, settings.sensitivity)
        behaviour, _, _ = detector.observe(BEHAVIOUR.memory_in(state.memories), report, Profiles())
        state = replace(state, memories={**state.memories, BEHAVIOUR.name: behaviour})
        if report.evaluations:
            state, _ = add_evaluations(scorer, state, report, report.evaluations)
        held = tuple(name for name in report.held_after(state.quarantined) if name != WITHHELD)
        named = (problem for problem in report.problems if problem.client != WITHHELD)
        tracker = Tracker(tuple(Track.of(p, p.is_of_drift and p.client in held) for p in named))
        state = _count_round(replace(state, tracker=tracker, quarantined=held), report)
        # A log does not show how many unscored rounds followed, so it is taken that all did.
        numbering = replace(state.numbering, last=report.round + settings.every - 1)
        state = replace(state, numbering=numbering)
    return state


def _sample_updates(now: Measurements) -> SampledUpdates | None:
    samples = {name: client.sample for name, client in now.clients.items() if client.sample}
    if not (samples and now.start.weights):
        return None
    start = now.scorer.backend.sample(now.start.weights)
    return SampledUpdates(start, samples, now.replies.averaging_sizes)


def _finish(
    state: MonitorState,
    now: Measurements,
    report: RoundReport,
    choice: QuarantineChoice | None,
    replied: Collection[str],
    global_is_broken: bool,
) -> tuple[MonitorState, RoundReport]:
    report = replace(report, restarted=state.numbering.is_restart)
    now, report = _run_findings(now, report, before_aggregation=False)
    held = state.quarantined
    if choice:
        held, report = record_choice(held, choice, replied, report)
    run_first = tuple(sorted(report.alerts, key=lambda alert: alert.client is not None))
    report = replace(report, alerts=run_first)
    if not now.settings.per_client:
        report = withhold_clients(report, global_is_broken)
    state = replace(state, memories=now.memories, tracker=now.tracker, quarantined=held)
    state = _count_round(state, report)
    return state, with_verdict(report, state.totals, alerts_on=now.settings.sensitivity > 0)


def _run_findings(
    now: Measurements, report: RoundReport, before_aggregation: bool
) -> tuple[Measurements, RoundReport]:
    """Each is guarded by itself, so that one which fails costs no other."""
    tracker, report = now.tracker.update(report, ())
    for finding in FINDINGS:
        if finding.before_aggregation is before_aggregation:
            try:
                memory = finding.memory_in(now.memories)
                memory, report, *observed = finding.find(memory, now, report)
                for observations in filter(None, observed):
                    tracker, report = tracker.update(report, observations, now.settings.per_client)
                now = replace(now, memories={**now.memories, finding.name: memory}, tracker=tracker)
            except Exception as error:
                reason = now.scorer.guard.handle(finding.task, error)
                report = replace(report, unjudged=reason) if finding.decides_health else report
    return now, report


def _count_round(state: MonitorState, report: RoundReport) -> MonitorState:
    if report.watches_outputs:
        state = replace(state, last_global=replace(state.last_global, watches_outputs=True))
    numbering = state.numbering.after(report.round)
    return replace(state, totals=state.totals.after(report), numbering=numbering)


def _revise(
    settings: Settings, state: MonitorState, report: RoundReport, observations: list[Observation]
) -> tuple[MonitorState, RoundReport]:
    """Judge a round again that has been logged, and since been added to."""
    tracker, revised = state.tracker.update(report, observations, settings.per_client)
    if not settings.per_client:
        revised = withhold_clients(revised, global_is_broken=True)  # its reason is withheld already
    new_alerts = len(revised.alerts) - len(report.alerts)
    totals = replace(state.totals, alerts=state.totals.alerts + new_alerts)
    state = replace(state, tracker=tracker, totals=totals)
    return state, with_verdict(revised, totals, alerts_on=settings.sensitivity > 0)
