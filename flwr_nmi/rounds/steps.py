"""A round in two steps, so that quarantine and aggregation can happen between them.

`assess` measures the clients and judges them. `commit` takes the aggregate, and gives the next
state and the report. Neither changes the state that it is given, and no model is run twice.
"""

from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace

from flwr_nmi.findings.behaviour.circumstances import Circumstances
from flwr_nmi.findings.behaviour.detector import judge_behaviour
from flwr_nmi.findings.failures import observe_end
from flwr_nmi.findings.judging import ClientFindings, judge_clients, judge_evaluation, judge_round
from flwr_nmi.measuring.global_models import GlobalModel, remember
from flwr_nmi.measuring.measurements import Measurements, Profiles
from flwr_nmi.measuring.replies import Replies
from flwr_nmi.measuring.scorer import Scorer
from flwr_nmi.measuring.updates import SampledUpdates
from flwr_nmi.records.figures import Figures
from flwr_nmi.records.reports import WITHHELD, RoundReport, RunEnd
from flwr_nmi.records.statuses import Status
from flwr_nmi.records.verdict import with_verdict
from flwr_nmi.rounds.assembly import assemble, with_news
from flwr_nmi.rounds.privacy import withhold_clients
from flwr_nmi.rounds.quarantine import QuarantineChoice, record_choice
from flwr_nmi.rounds.scheduling import Turns, pick_clients
from flwr_nmi.rounds.state import MonitorState
from flwr_nmi.rounds.summary import summarize
from flwr_nmi.settings import Settings
from flwr_nmi.tracker import Observation, Track, Tracker


@dataclass(frozen=True)
class Assessment:
    """The clients' scores, what was found of them, and what `commit` needs to finish the round."""

    measurements: Measurements
    findings: ClientFindings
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
    now = Measurements(
        scorer, report, replies, clients, start, reference=reference, recent=state.recent
    )
    now = replace(now, updates=_sample_updates(now))
    findings = judge_clients(state.memories, state.tracker, now)
    return Assessment(now, findings, turns, start_stood_in)


def commit(
    scorer: Scorer,
    state: MonitorState,
    assessment: Assessment,
    aggregate: GlobalModel,
    choice: QuarantineChoice | None = None,
    end: RunEnd | None = None,
) -> tuple[MonitorState, RoundReport]:
    """Return the next state, and the round's report. `choice` is what quarantine did, if it is on.

    `end` is given if the run died in aggregation.
    """
    left_out = choice.left_out if choice else ()
    report = assessment.measurements.scores
    now = replace(assessment.measurements, aggregate=aggregate, left_out=left_out)
    start = now.start
    reference = now.reference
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
    now = replace(now, scores=replace(report, end=end))
    return _finish(state, now, assessment.findings, choice, now.replies.offered, bool(problem))


def commit_unmeasured_round(
    scorer: Scorer, state: MonitorState, report: RoundReport, choice: QuarantineChoice | None = None
) -> tuple[MonitorState, RoundReport]:
    """Finish a round in which nothing was measured. Open problems stay open."""
    now = Measurements(scorer, report, Replies(report.round))
    findings = judge_clients(state.memories, state.tracker, now)
    replied = choice.left_out if choice else ()
    return _finish(state, now, findings, choice, replied, global_is_broken=True)


def add_evaluations(
    scorer: Scorer, state: MonitorState, report: RoundReport, evaluations: Mapping[str, Figures]
) -> tuple[MonitorState, RoundReport]:
    """Add the clients' evaluation of its model to the last round, and judge it again."""
    report = replace(report, evaluations=evaluations)
    memories, observations = judge_evaluation(state.memories, state.tracker, report, scorer.guard)
    report = replace(report, served_worst=memories.evaluations.served_worst)
    return _revise(scorer.settings, replace(state, memories=memories), report, observations)


def add_end(
    settings: Settings, state: MonitorState, report: RoundReport, end: RunEnd
) -> tuple[MonitorState, RoundReport]:
    """Add the run's end to its last round, and judge that again."""
    report = replace(report, end=end)
    return _revise(settings, state, report, observe_end(report))


def replay(scorer: Scorer, state: MonitorState, rounds: Sequence[RoundReport]) -> MonitorState:
    """Return the state after logged rounds, as far as a log tells it. It has the log's problems."""
    settings = scorer.settings
    circumstances = Circumstances(settings.sensitivity)
    for report in rounds:
        past = state.memories.behaviour
        behaviour = judge_behaviour(past, report, Profiles(), state.tracker, circumstances)
        state = replace(state, memories=replace(state.memories, behaviour=behaviour.memory))
        if report.evaluations:
            state, _ = add_evaluations(scorer, state, report, report.evaluations)
        held = tuple(name for name in report.held_after(state.quarantined) if name != WITHHELD)
        named = (problem for problem in report.problems if problem.client != WITHHELD)
        tracks = tuple(
            Track.of(problem, is_harmful=problem.is_of_drift and problem.client in held)
            for problem in named
        )
        state = _count_round(replace(state, tracker=Tracker(tracks), quarantined=held), report)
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
    clients: ClientFindings,
    choice: QuarantineChoice | None,
    replied: Collection[str],
    global_is_broken: bool,
) -> tuple[MonitorState, RoundReport]:
    """Make the findings that need the aggregate, and return the next state and the report."""
    now = replace(now, scores=replace(now.scores, restarted=state.numbering.is_restart))
    found = judge_round(clients, now)
    report = assemble(now.scores, found)
    if now.start.weights:
        with now.scorer.guard("run the starting model last"):
            now.scorer.backend.hand_back(now.start.weights)
    held = state.quarantined
    if choice:
        held, report = record_choice(held, choice, replied, report)
    if not now.settings.per_client:
        report = withhold_clients(report, global_is_broken)
    state = replace(state, memories=found.memories, tracker=found.tracker, quarantined=held)
    state = _count_round(state, report)
    return state, with_verdict(report, state.totals, alerts_on=now.settings.sensitivity > 0)


def _count_round(state: MonitorState, report: RoundReport) -> MonitorState:
    if report.watches_outputs:
        state = replace(state, last_global=replace(state.last_global, watches_outputs=True))
    numbering = state.numbering.after(report.round)
    return replace(state, totals=state.totals.after(report), numbering=numbering)


def _revise(
    settings: Settings, state: MonitorState, report: RoundReport, observations: list[Observation]
) -> tuple[MonitorState, RoundReport]:
    """Judge a round again that has been logged, and since been added to."""
    tracker, news = state.tracker.update(report.round, observations, settings.per_client)
    revised = with_news(report, tracker, news, clients_are_judged=report.open_alerts is not None)
    if not settings.per_client:
        revised = withhold_clients(revised, global_is_broken=True)  # its reason is withheld already
    new_alerts = len(revised.alerts) - len(report.alerts)
    totals = replace(state.totals, alerts=state.totals.alerts + new_alerts)
    state = replace(state, tracker=tracker, totals=totals)
    return state, with_verdict(revised, totals, alerts_on=settings.sensitivity > 0)
