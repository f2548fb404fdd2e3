"""Take the best evidence of heterogeneity that a round's measurements hold."""

from collections.abc import Container, Iterable, Mapping
from typing import TypeVar

from flwr_nmi.findings.heterogeneity import evidence
from flwr_nmi.findings.heterogeneity.evidence import RoundEvidence
from flwr_nmi.measuring.comparison import score_outputs
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import Problem

Item = TypeVar("Item")

_NO_PREDICTIONS = "the model makes no predictions, and its features do not show the clients' data"
_NO_START = "it needs the starting model's outputs; pass previous_weights"
_TOO_FEW = "it takes two sound clients in a round"


def broken_clients(problems: Iterable[Problem]) -> set[str]:
    """Return the clients whose models show a fault of theirs, and not their data.

    A client that only stands apart, or has other labels or inputs, is part of the heterogeneity.
    """
    return {
        problem.client
        for problem in problems
        if problem.client and problem.cause not in (None, Cause.RELABELLED, Cause.OTHER_INPUTS)
    }


def gather_evidence(now: Measurements, left_out: Container[str]) -> RoundEvidence | str:
    """Return the round's evidence, or else why it has none."""
    reader = now.output_reader
    report = now.scores
    if reader.readout is None:
        return _NO_PREDICTIONS
    if now.local_layer:
        return now.profiles.why_none
    if not report.is_measured:
        return "no client was measured"
    if report.status.is_fault:
        return f"the round is {report.status}"
    if now.start.output is None:
        return _NO_START if now.start.weights is None else "the starting model is broken"

    def sound(found: Mapping[str, Item | None]) -> dict[str, Item]:
        return {name: each for name, each in found.items() if each and name not in left_out}

    profiles = sound({name: client.profile for name, client in now.clients.items()})
    if len(profiles) >= 2 and now.reference and (start := now.reference.profiler):
        return evidence.evidence_of_classes(profiles, start, report.clients, now.settings.stand_in)
    changes = sound({name: client.change for name, client in now.clients.items()})
    sent = sound({name: report.clients[name] for name in report.self_scored})
    scores = {name: score for name, score in sent.items() if score.prediction_nmi is not None}
    before = reader.read(now.start.output)
    if before is None or max(len(changes), len(scores)) < 2:
        return _TOO_FEW
    grade = reader.grade(now.start.output)
    skill = grade.bias_corrected_skill if grade else None
    model = evidence.StartingModel(reader.task, len(before.values), skill)
    if len(changes) >= 2:
        return evidence.evidence_of_outputs(changes, report.clients, model)
    if (after := reader.read(now.aggregate.output)) is None:
        return "the round has no sound aggregate to set the clients' own scores against"
    return evidence.evidence_of_scores(scores, score_outputs(after, before), model)
