"""Measure a recorded round as the monitor measures a live one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.validation.recording import Array, RecordedRound
from benchmarks.validation.trials import Trial
from flwr_nmi import ClientScore, RoundReport, Status
from flwr_nmi.backend.payloads.weights import Update
from flwr_nmi.measuring.comparison import Comparison, OutputPair
from flwr_nmi.measuring.measurements import Profiles
from flwr_nmi.metrics.outputs import Predictions
from flwr_nmi.metrics.pairs import PairGrader
from flwr_nmi.metrics.profile import Profiler
from flwr_nmi.records.statuses import UnscorableError
from flwr_nmi.rounds.summary import summarize


@dataclass(frozen=True)
class Measured:
    """A round before any finding. `end` holds the aggregate's logits."""

    report: RoundReport
    profiles: Profiles
    start: Array
    end: Array


@dataclass(frozen=True)
class Run:
    """A trial, with the measurements of its rounds."""

    trial: Trial
    healthy: list[Measured]


def measure_run(trial: Trial) -> Run:
    healthy = [measure(trial, recorded) for recorded in trial.healthy]
    return Run(replace(trial, healthy=[]), healthy)


def without_labels(rounds: Sequence[Measured]) -> list[Measured]:
    return [replace(each, profiles=replace(each.profiles, pairs={})) for each in rounds]


def measure(trial: Trial, recorded: RecordedRound) -> Measured:
    start = Predictions(recorded.start)
    scores = {}
    profiles = {}
    profiler = Profiler(start)
    pairs = {}
    grader = PairGrader(start, np.arange(len(trial.labels)), trial.labels)
    for name, client in recorded.clients.items():
        size = int(trial.counts[name].sum())
        score = ClientScore(
            Status(client.status), nmi=client.nmi, cka=client.cka, num_examples=size
        )
        if np.isfinite(client.outputs).all():
            outputs = Predictions(client.outputs)
            profiles[name] = profiler(outputs)
            if own := grader(outputs):
                pairs[name] = own
            layers = client.moved.reshape(-1, 2).tolist()
            weights = [weight for weight, bias in layers if weight or bias]
            update = Update(float(np.linalg.norm(client.moved)), weights)
            comparison = Comparison(None, update, OutputPair(outputs, start), profiles[name])
            score = replace(score, **comparison.signals())  # type: ignore[arg-type]
        scores[name] = score
    status = Status(recorded.status)
    problem = None if status is Status.OK else UnscorableError(status, "as recorded")
    report = RoundReport(recorded.number, status, reference="aggregated", clients=scores)
    report = summarize(report, problem)
    found = Profiles(profiles, profiler.prior, pairs=pairs)
    return Measured(report, found, recorded.start, recorded.end)
