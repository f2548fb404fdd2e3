"""Watch the global model itself. If all clients go wrong together, none stands out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.findings.finding import Finding, Observed
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.metrics.arrays import Floats, Labels
from flwr_nmi.metrics.classes import ClassFigures
from flwr_nmi.metrics.outputs import Grade, Predictions, kappa
from flwr_nmi.records.figures import bounded
from flwr_nmi.records.reports import Check, Evidence, RoundReport, WeakClass
from flwr_nmi.runtime.text import show_class, show_name
from flwr_nmi.tracker import CERTAIN, Observation, Tracker

_MOST_ANSWERS = 2_048
_MOST_WEAK_CLASSES = 3


@dataclass(frozen=True)
class Peak:
    round: int
    grade: Grade


@dataclass(frozen=True, eq=False)
class PredictedClasses:
    """A class for each public sample, and how sure the model was of it."""

    classes: Labels
    sureness: Floats


@dataclass(frozen=True)
class QualityMemory:
    """What the model is compared with: its `peak` grade or, without labels, its `surest` answers.

    `lopsided_rounds` counts the rounds in a row in which a bias toward some classes ruined it.
    """

    peak: Peak | None = None
    lopsided_rounds: int = 0
    surest: PredictedClasses | None = None
    latest: PredictedClasses | None = None


def judge_model(
    memory: QualityMemory, now: Measurements, report: RoundReport
) -> Observed[QualityMemory]:
    """Add the accuracy, the loss, the figures by class and any damage."""
    backend, output = now.scorer.backend, now.aggregate.output
    grade, report = backend.grade(output), replace(report, figures=bounded(backend.figures(output)))
    if figures := backend.by_class(output):
        report = _with_class_figures(report, figures, now.settings.class_names)
    if layer := now.local_layer:
        reason = (
            f'the clients keep "{show_name(layer)}" to themselves, so this is not their model '
            "(if that layer is frozen, set its requires_grad to False)"
        )
        accuracy, loss = (grade.accuracy, grade.loss) if grade else (None, None)
        report = replace(report, accuracy=accuracy, loss=loss, accuracy_reason=reason)
        return QualityMemory(), report, []
    if grade:
        start = None if memory.peak else backend.grade(now.start.output)
        return judge_by_labels(memory, now.tracker, report, grade, start)
    if isinstance(outputs := backend.read(output), Predictions) and not now.settings.stand_in:
        return judge_by_answers(memory, now.tracker, report, outputs)
    return memory, report, []


def _with_class_figures(
    report: RoundReport, figures: ClassFigures, names: Sequence[str]
) -> RoundReport:
    recall, samples = figures.recall.tolist(), figures.samples.tolist()
    # A guess among many classes finds few of each, so "never" is below that too.
    never = min(th.NEVER_FOUND, 1 / len(recall))
    known = (label for label in range(len(recall)) if samples[label])
    weakest = sorted((label for label in known if recall[label] < 1), key=recall.__getitem__)
    weak_classes = (
        WeakClass(
            show_class(label, names),
            recall[label],
            samples[label],
            show_class(other, names) if (other := int(figures.taken_for[label])) >= 0 else None,
            is_missed=recall[label] < never and samples[label] >= th.ENOUGH_SAMPLES,
        )
        for label in weakest[:_MOST_WEAK_CLASSES]
    )
    return replace(
        report,
        balanced_accuracy=figures.balanced_accuracy,
        recall=tuple(None if math.isnan(value) else value for value in recall),
        class_samples=tuple(samples),
        auc=figures.auc,
        is_unbalanced=figures.is_unbalanced,
        weak_classes=tuple(weak_classes),
    )


def judge_by_labels(
    memory: QualityMemory, tracker: Tracker, report: RoundReport, grade: Grade, start: Grade | None
) -> Observed[QualityMemory]:
    """`start` is the starting model's grade: a trained one can be ruined in the first round."""
    peak = memory.peak or Peak(report.round - 1, start or grade)
    if grade.fair_skill + grade.skill > peak.grade.fair_skill + peak.grade.skill:
        peak = Peak(report.round, grade)
    best, was_damaged = peak.grade, tracker.get(None, Check.DAMAGE) is not None
    has_learned = min(best.skill, best.fair_skill) >= th.LEARNED
    is_lopsided = has_learned and grade.skill < th.LOPSIDED * best.skill
    lopsided_rounds = memory.lopsided_rounds + 1 if is_lopsided else 0
    needed = th.REPAIRED if was_damaged else th.RUINED
    has_fallen = has_learned and grade.fair_skill < needed * best.fair_skill

    damage = None
    if has_fallen or lopsided_rounds >= th.LOPSIDED_ROUNDS or (was_damaged and is_lopsided):
        damage = f"{_figure(grade)}, against {_figure(best, named=False)} {_when(peak.round)}"
        if (grade.accuracy or 0) > (best.accuracy or 1) - th.GUESSING:  # as with a rare class
            now, then = (f"{min(each.skill, each.fair_skill):.2f}" for each in (grade, best))
            damage = f"its skill (0 is a guess) is {now}, against {then} {_when(peak.round)}"
    elif max(grade.fair_skill, grade.skill) < -th.GUESSING and (was_damaged or not report.unjudged):
        damage = f"{_figure(grade)}, which is worse than guessing"
    evidence = Evidence("skill", min(grade.skill, grade.fair_skill), max(best.skill, 0))
    memory = replace(memory, peak=peak, lopsided_rounds=lopsided_rounds)
    report = replace(report, accuracy=grade.accuracy, loss=grade.loss)
    return memory, report, [_observe_damage(tracker, report.round, damage, evidence)]


def judge_by_answers(
    memory: QualityMemory, tracker: Tracker, report: RoundReport, outputs: Predictions
) -> Observed[QualityMemory]:
    """Without labels, the answers that the model was surest of stand in for them."""
    now, surest, found = _answers(outputs), memory.surest, []
    is_sure = surest.sureness > th.SURE if surest else np.zeros(1, bool)
    if surest and is_sure.mean() >= th.FEWEST_SURE and np.ptp(surest.classes[is_sure]):
        then, kept = surest.classes[is_sure], now.classes[is_sure]
        changed = Evidence("share of its sure answers that changed", (kept != then).mean(), 0)
        damage = None
        if kappa(kept, then) < (th.REPAIRED if tracker.get(None, Check.DAMAGE) else th.RUINED):
            damage = f"it has changed {changed.value:.0%} of the answers that it was sure of"
        found.append(_observe_damage(tracker, report.round, damage, changed))
    if memory.latest and not any(seen.level for seen in found):
        surest = _surest(surest, memory.latest, now)
    return replace(memory, surest=surest, latest=now), report, found


def _answers(outputs: Predictions) -> PredictedClasses:
    guess = 1 / len(outputs.shares)
    shares = outputs.rebalanced(np.full(len(outputs.shares), guess))
    shares = shares[:, :: (shares.shape[1] - 1) // _MOST_ANSWERS + 1]
    sureness = (shares.max(axis=0) - guess) / (1 - guess)
    classes = shares.argmax(axis=0).astype(np.min_scalar_type(len(shares)))
    return PredictedClasses(classes, sureness.astype(np.float16))


def _surest(
    surest: PredictedClasses | None, before: PredictedClasses, now: PredictedClasses
) -> PredictedClasses:
    """An answer counts only once the model has given it in two rounds running."""
    held = np.minimum(before.sureness, now.sureness) * (before.classes == now.classes)
    if surest is None:
        return PredictedClasses(now.classes, held)
    classes = np.where(held > surest.sureness, now.classes, surest.classes)
    return PredictedClasses(classes, np.maximum(held, surest.sureness))


def _observe_damage(
    tracker: Tracker, number: int, damage: str | None, evidence: Evidence
) -> Observation:
    if damage is None:
        return Observation(None, Check.DAMAGE)
    since = tracker.since(None, Check.DAMAGE, number)
    message = f"The model is damaged since round {since}: {damage}."
    found = Observation(None, Check.DAMAGE, CERTAIN, message=message, evidence=(evidence,))
    return replace(found, turns_to_close=1)


def _figure(grade: Grade, named: bool = True) -> str:
    if grade.accuracy is None:
        return f"{'its loss is ' * named}{grade.loss:.3g}"
    return f"{'its accuracy is ' * named}{grade.accuracy:.2f}"


def _when(number: int) -> str:
    return f"in round {number}" if number > 0 else "at the start"


QUALITY = Finding(
    "quality", "judge the global model", QualityMemory, judge_model, decides_health=True
)
