"""Replay a run, and each faulty branch of it, through the alerts and the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from benchmarks.validation.federation import Setup
from benchmarks.validation.recording import Array
from benchmarks.validation.replay import (
    Measured,
    Run,
    with_new_names,
    with_only,
    without_labels,
    without_profiles,
)
from benchmarks.validation.trials import Branch
from benchmarks.validation.watcher import Watcher
from flwr_nmi import Alert, RoundReport
from flwr_nmi.findings.quality import QualityMemory, judge_by_answers, judge_by_labels
from flwr_nmi.metrics.outputs import Predictions

FIRST_TURN = "flip on a first turn"


@dataclass(frozen=True)
class Variant:
    """The monitor as it is, or with less to go on."""

    sensitivity: float = 1.0
    has_profiles: bool = True
    signals: tuple[str, ...] | None = None
    has_labels: bool = True
    branches: tuple[str, ...] | None = None  # to replay only these

    def prepare(self, rounds: Sequence[Measured]) -> Sequence[Measured]:
        if self.signals:
            return with_only(rounds, self.signals)
        if not self.has_profiles:
            return without_profiles(rounds)
        return rounds if self.has_labels else without_labels(rounds)


@dataclass(frozen=True)
class Memory:
    watcher: Watcher = field(default_factory=Watcher)
    quality: QualityMemory = field(default_factory=QualityMemory)


@dataclass(frozen=True)
class Case:
    """A branch's reports. `skills` and `usual_skill` are the faulty and the healthy model's."""

    branch: Branch
    reports: list[RoundReport]
    skills: list[float]
    usual_skill: float

    @property
    def alerts(self) -> list[Alert]:
        """Those that name a culprit."""
        found = (alert for report in self.reports for alert in report.alerts)
        return [alert for alert in found if alert.client in self.branch.culprits]


@dataclass(frozen=True)
class Outcome:
    setup: Setup
    classes: int
    healthy: list[RoundReport]
    cases: dict[str, Case]

    @property
    def is_quiet(self) -> bool:
        return not any(report.alerts for report in self.healthy)


def replay(run: Run, variant: Variant) -> Outcome:
    labels = run.trial.labels[:, None].astype(np.float64)
    healthy, memories = _play(Memory(), run.healthy, labels, variant)
    branches = {name: (b, run.branches[name]) for name, b in run.trial.branches.items()}
    if variant.branches is not None:
        branches = {name: each for name, each in branches.items() if name in variant.branches}
    if "label flip" in branches:
        flip, rounds = branches["label flip"]
        stranger = replace(flip, culprits=[f"{flip.culprits[0]}@{rounds[0].report.round}"])
        branches[FIRST_TURN] = stranger, with_new_names(rounds[:1], only=flip.culprits)
    cases = {}
    for name, (branch, rounds) in branches.items():
        onset = rounds[0].report.round
        reports, _ = _play(memories[onset - 1], rounds, labels, variant)
        skills = [_skill(measured.end, labels) for measured in rounds]
        cases[name] = Case(branch, reports, skills, _skill(rounds[0].start, labels))
    return Outcome(run.trial.setup, run.classes, healthy, cases)


def _play(
    memory: Memory, rounds: Sequence[Measured], labels: Array, variant: Variant
) -> tuple[list[RoundReport], list[Memory]]:
    """The reports, and the memory before each round."""
    reports, memories = [], []
    for measured in variant.prepare(rounds):
        memories.append(memory)
        watcher, quality = replace(memory.watcher, sensitivity=variant.sensitivity), memory.quality
        report = watcher.review(measured.report, measured.profiles)
        if np.isfinite(measured.end).all():
            outputs, tracker = Predictions(measured.end), watcher.tracker
            if variant.has_labels:
                start = None if quality.peak else Predictions(measured.start).grade(labels)
                grade = outputs.grade(labels)
                quality, report, found = judge_by_labels(quality, tracker, report, grade, start)
            else:
                quality, report, found = judge_by_answers(quality, tracker, report, outputs)
            report = watcher.note(report, found)
        memory = Memory(watcher, quality)
        reports.append(report)
    return reports, memories


def _skill(logits: Array, labels: Array) -> float:
    return Predictions(logits).grade(labels).skill if np.isfinite(logits).all() else 0.0
