"""Gather the evidence of a recorded federation, as the monitor gathers a live one's."""

from dataclasses import dataclass, replace

import numpy as np

from benchmarks.validation.bands.recording import RecordedRound, Recording, recorded_targets
from benchmarks.validation.bands.truth import Truth, truth_of
from flwr_nmi.backend.tasks import TASKS, Scale
from flwr_nmi.findings.heterogeneity import evidence
from flwr_nmi.findings.heterogeneity.evidence import RoundEvidence, Source
from flwr_nmi.measuring.comparison import score_outputs
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.outputs import Predictions, class_numbers
from flwr_nmi.metrics.profile import Profiler
from flwr_nmi.metrics.sketch import ChangeReader

_LARGEST_OUTPUT = 1e4  # beyond this, training has diverged
_MOST_ROUNDS = 40
# One classifier in so many is also read without classes, as one with thousands of them is.
_READ_WITHOUT_CLASSES = 4


@dataclass(frozen=True)
class ReplayedRound:
    """The round as the server would see it from each source."""

    evidence: dict[Source, RoundEvidence]
    truth: Truth


def replay(recording: Recording) -> list[ReplayedRound]:
    if recording.task not in TASKS:
        return []
    targets = recorded_targets(recording.design) if recording.design.has_labels else None
    rounds = []
    for recorded in recording.rounds[:_MOST_ROUNDS]:
        outputs = np.array([recorded.end, *recorded.replies.values()])
        if not np.abs(outputs).max() < _LARGEST_OUTPUT:
            break
        truth = truth_of(recording.design, recorded.number, recorded.counts)
        rounds.append(ReplayedRound(_evidence_of(recording, recorded, targets), truth))
    return rounds


def _evidence_of(
    recording: Recording, recorded: RecordedRound, targets: Floats | None
) -> dict[Source, RoundEvidence]:
    design = recording.design
    task = TASKS[recording.task]
    start = task.read(recorded.start, Scale.RAW)
    clients = {name: task.read(own, Scale.RAW) for name, own in recorded.replies.items()}
    scores = {
        name: replace(score_outputs(own, start), num_examples=recorded.sizes[name])
        for name, own in clients.items()
    }
    found = []
    is_classifier = task.name == "classification"
    if is_classifier and isinstance(start, Predictions):
        profiler = Profiler(start, None if targets is None else class_numbers(targets))
        profiles = {name: profiler(Predictions(own)) for name, own in recorded.replies.items()}
        for name, profile in profiles.items():
            scores[name] = replace(
                scores[name],
                unexplained_shift=profile.unexplained,
                entropy_change=profile.entropy_change,
            )
        found.append(evidence.evidence_of_classes(profiles, profiler, scores, design.stand_in))
    skill = None if targets is None else start.grade(targets).bias_corrected_skill
    model = evidence.StartingModel(task.name, len(start.values), skill)
    if not is_classifier or design.seed % _READ_WITHOUT_CLASSES == 0:
        reader = ChangeReader(start)
        changes = {name: reader(own) for name, own in clients.items()}
        found.append(evidence.evidence_of_outputs(changes, scores, model))
    aggregate = score_outputs(task.read(recorded.end, Scale.RAW), start)
    found.append(evidence.evidence_of_scores(scores, aggregate, model))
    return {each.source: each for each in found}
