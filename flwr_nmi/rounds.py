"""A round in two steps, so that something can happen between them.

`assess` measures and judges the clients. `commit` takes the aggregate, and gives the next state
and the report. Neither changes the state that it is given, and no model is run twice.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from flwr_nmi.findings.alerts.detector import AlertDetector, AlertMemory
from flwr_nmi.findings.calibration.calibrator import Calibrator
from flwr_nmi.findings.health import judge_health
from flwr_nmi.findings.summary import summarize, with_size, without_clients
from flwr_nmi.measuring.global_models import GlobalModel, remember
from flwr_nmi.measuring.reference import Reference
from flwr_nmi.measuring.rotation import Turns, pick_clients
from flwr_nmi.measuring.scorer import Scorer
from flwr_nmi.records import ClientScore, RoundReport, Status, UnscorableError
from flwr_nmi.state import MonitorState
from flwr_nmi.weights.reader import Weights


@dataclass(frozen=True)
class Replies:
    """What came back in one round: weights to score, and outcomes that are already settled."""

    round: int
    weights: Mapping[str, Weights]
    reported: Mapping[str, ClientScore]
    num_examples: Mapping[str, float | None]


@dataclass(frozen=True)
class Assessment:
    """The clients' scores and alerts in `report`, and what `commit` needs to finish the round."""

    report: RoundReport
    start: GlobalModel
    reference: Reference | None
    turns: Turns
    alerts: AlertMemory


def assess(
    scorer: Scorer,
    state: MonitorState,
    start: GlobalModel,
    replies: Replies,
    aggregate: GlobalModel | None = None,
) -> Assessment:
    """Score and judge the clients.

    Before aggregation there is no `aggregate`, and they are compared with the starting model.
    """
    settings = scorer.settings
    # A client can only compare with the model it received, so then everyone does.
    self_scored = any(score.nmi is not None for score in replies.reported.values())
    against = start
    if aggregate and settings.reference == "aggregated" and not self_scored:
        against = aggregate

    turns, names = pick_clients(state.turns, replies.weights, settings.max_clients)
    fetches = [partial(replies.weights.__getitem__, name) for name in names]
    scores, reference = scorer.score_payloads(fetches, start, against)
    found = {**replies.reported, **dict(zip(names, scores, strict=True))}
    clients = {
        str(name): with_size(found[name], replies.num_examples.get(name))
        for name in sorted(found, key=str)
    }

    compared_with = "previous" if against is start else "aggregated"
    report = RoundReport(replies.round, Status.OK, reference=compared_with, clients=clients)
    detector = AlertDetector(settings.sensitivity, settings.per_client, memory=state.alerts)
    with scorer.guard("check for alerts"):
        report = detector.review(report)
    return Assessment(report, start, reference, turns, detector.memory)


def commit(
    scorer: Scorer,
    state: MonitorState,
    assessment: Assessment,
    aggregate: GlobalModel,
    calibrator: Calibrator | None = None,
) -> tuple[MonitorState, RoundReport]:
    """The next state, and the round's report."""
    settings, assessed = scorer.settings, assessment.report
    start, reference = assessment.start, assessment.reference
    global_nmi = scorer.global_nmi(start, aggregate, reference, state.last_global)
    problem = _find_problem(assessment, aggregate, scorer.reader.reads_deltas)
    report = replace(
        summarize(assessed.round, assessed.clients, problem, settings.thresholds),
        reference=assessed.reference,
        global_nmi=global_nmi,
        alerts=assessed.alerts,
        ongoing=assessed.ongoing,
    )
    if start.snapshot is None and report.status is Status.NOT_MEASURABLE:
        report = replace(report, global_nmi=None)  # a layer that no client changed shows nothing

    calibration = state.calibration
    if calibrator:
        calibration, report = calibrator.calibrate(calibration, report, start, aggregate, reference)
    if not settings.per_client:
        report = without_clients(report, global_is_broken=problem is not None)

    is_clustered = reference is not None and reference.model is aggregate.snapshot
    clustering = reference.clustering if reference and is_clustered else None
    state = replace(
        state,
        turns=assessment.turns,
        last_global=remember(state.last_global, start, aggregate, clustering),
        alerts=assessment.alerts,
        calibration=calibration,
    )
    return conclude(scorer, state, report)


def conclude(
    scorer: Scorer, state: MonitorState, report: RoundReport
) -> tuple[MonitorState, RoundReport]:
    """Give the verdict. A round that could not be measured at all gets one too."""
    health, report = judge_health(state.health, report, alerts_on=scorer.settings.sensitivity > 0)
    return replace(state, health=health), report


def _find_problem(
    assessment: Assessment, aggregate: GlobalModel, reads_deltas: bool
) -> UnscorableError | None:
    """What is wrong with a global model that the round depends on."""
    needs_start = reads_deltas or assessment.report.reference == "previous"
    return aggregate.problem or (assessment.start.problem if needs_start else None)
