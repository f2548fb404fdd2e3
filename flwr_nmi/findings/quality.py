"""Watch the global model itself. If all clients go wrong together, none stands out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.metrics.arrays import Floats, Labels
from flwr_nmi.metrics.classes import ClassFigures
from flwr_nmi.metrics.outputs import Grade, Predictions, kappa
from flwr_nmi.records.figures import bounded
from flwr_nmi.records.problems import Check, Evidence
from flwr_nmi.records.reports import ENOUGH_SAMPLES, WeakClass
from flwr_nmi.runtime.text import show_class, show_name
from flwr_nmi.tracker import CERTAIN, Observation, Tracker

_MOST_ANSWERS = 2_048
_MOST_WEAK_CLASSES = 3


@dataclass(frozen=True)
class Peak:
    """The model's best grade, and its round."""

    round: int
    grade: Grade


@dataclass(frozen=True, eq=False)
class PredictedClasses:
    """A class for each public sample, and how sure the model was of it."""

    classes: Labels
    sureness: Floats


@dataclass(frozen=True)
class QualityMemory:
    """What the model is compared with: its `peak` grade, or else its `surest` answers."""

    peak: Peak | None = None
    surest: PredictedClasses | None = None
    latest: PredictedClasses | None = None


@dataclass(frozen=True)
class Quality:
    """The aggregate on the public labels, and any damage to it."""

    memory: QualityMemory
    observations: Sequence[Observation] = ()
    grade: Grade | None = None
    figures: Mapping[str, float] = field(default_factory=dict)
    classes: ClassFigures | None = None
    weak_classes: tuple[WeakClass, ...] = ()
    why_not_their_model: str | None = None

    @property
    def usable_grade(self) -> Grade | None:
        """The grade, unless the clients' model is another than ours."""
        return None if self.why_not_their_model else self.grade


def judge_model(
    memory: QualityMemory, now: Measurements, tracker: Tracker, is_early: bool
) -> Quality:
    """Grade the aggregate, and look for damage.

    While it `is_early`, a model may still be worse than a guess.
    """
    reader = now.output_reader
    output = now.aggregate.output
    number = now.scores.round
    grade = reader.grade(output)
    classes = reader.by_class(output)
    quality = Quality(
        memory,
        grade=grade,
        figures=bounded(reader.figures(output)),
        classes=classes,
        weak_classes=_weakest(classes, now.settings.class_names) if classes else (),
    )
    if layer := now.local_layer:
        reason = (
            f'the clients keep "{show_name(layer)}" to themselves, so this is not their model '
            "(if that layer is frozen, set its requires_grad to False)"
        )
        return replace(quality, memory=QualityMemory(), why_not_their_model=reason)
    found: list[Observation] = []
    if grade:
        start = None if memory.peak else reader.grade(now.start.output)
        memory, found = judge_by_labels(memory, tracker, number, grade, start, is_early)
    elif isinstance(outputs := reader.read(output), Predictions) and not now.settings.stand_in:
        memory, found = judge_by_answers(memory, tracker, number, outputs)
    return replace(quality, memory=memory, observations=found)


NEVER_FOUND = 0.1  # a recall below this: the model misses the class


def _weakest(figures: ClassFigures, names: Sequence[str]) -> tuple[WeakClass, ...]:
    recall = figures.recall.tolist()
    samples = figures.samples.tolist()
    # A guess among many classes finds few of each, so "never" is below that too.
    never = min(NEVER_FOUND, 1 / len(recall))
    known = (label for label in range(len(recall)) if samples[label])
    weakest = sorted((label for label in known if recall[label] < 1), key=recall.__getitem__)
    return tuple(
        WeakClass(
            show_class(label, names),
            recall[label],
            samples[label],
            show_class(other, names) if (other := int(figures.taken_for[label])) >= 0 else None,
            is_missed=recall[label] < never and samples[label] >= ENOUGH_SAMPLES,
        )
        for label in weakest[:_MOST_WEAK_CLASSES]
    )


LEARNED = 0.2  # the skill from which a model has learned, and so has something to lose
_RUINED = 0.45  # of its best skill, or of its agreement with its surest answers: it is damaged
_REPAIRED = 0.7  # of the same: it is repaired
GUESSING = 0.05  # a skill within this of 0 is a guess's


def judge_by_labels(
    memory: QualityMemory,
    tracker: Tracker,
    number: int,
    grade: Grade,
    start: Grade | None,
    is_early: bool,
) -> tuple[QualityMemory, list[Observation]]:
    """Look for damage, as a fall from the model's peak or to below a guess.

    `start` is the starting model's grade: a trained one can be ruined in the first round.
    """
    peak = memory.peak or Peak(number - 1, start or grade)
    if sum(grade.skills) > sum(peak.grade.skills):
        peak = Peak(number, grade)
    best = peak.grade
    needed = _REPAIRED if tracker.is_damaged else _RUINED
    has_learned = min(best.skills) >= LEARNED
    has_fallen = has_learned and grade.bias_corrected_skill < needed * best.bias_corrected_skill

    damage = None
    if has_fallen:
        damage = f"{_figure(grade)}, against {_figure(best, named=False)} {_when(peak.round)}"
        if (grade.accuracy or 0) > (best.accuracy or 1) - GUESSING:  # as with a rare class
            damage = (
                f"its skill (0 is a guess) is {min(grade.skills):.2f}, "
                f"against {min(best.skills):.2f} {_when(peak.round)}"
            )
    elif max(grade.skills) < -GUESSING and (tracker.is_damaged or not is_early):
        damage = f"{_figure(grade)}, which is worse than guessing"
    evidence = Evidence("skill", min(grade.skills), max(best.skill, 0), whose="at best it was")
    memory = replace(memory, peak=peak)
    return memory, [_observe_damage(tracker, number, damage, evidence)]


_SURE = 0.5  # of the way from a guess to certainty: the model is sure of an answer
_FEWEST_SURE = 0.1  # of the public data, for its sure answers to stand in for labels


def judge_by_answers(
    memory: QualityMemory, tracker: Tracker, number: int, outputs: Predictions
) -> tuple[QualityMemory, list[Observation]]:
    """Look for damage without labels, for which the model's surest answers stand in."""
    now = _answers(outputs)
    surest = memory.surest
    found = []
    is_sure = surest.sureness > _SURE if surest else np.zeros(1, bool)
    if surest and is_sure.mean() >= _FEWEST_SURE and np.ptp(surest.classes[is_sure]):
        then = surest.classes[is_sure]
        kept = now.classes[is_sure]
        changed = Evidence("share of its sure answers that changed", (kept != then).mean(), 0)
        damage = None
        if kappa(kept, then) < (_REPAIRED if tracker.is_damaged else _RUINED):
            damage = f"it has changed {changed.value:.0%} of the answers that it was sure of"
        found.append(_observe_damage(tracker, number, damage, changed))
    if memory.latest and not any(seen.level for seen in found):
        surest = _surest(surest, memory.latest, now)
    return replace(memory, surest=surest, latest=now), found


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
    """Return each sample's surest answer so far, of those given in two rounds running."""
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
    message = f"The model has been damaged since round {since}: {damage}."
    found = Observation(None, Check.DAMAGE, CERTAIN, message=message, evidence=(evidence,))
    return replace(found, turns_to_close=1)


def _figure(grade: Grade, named: bool = True) -> str:
    if grade.accuracy is None:
        return f"its loss is {grade.loss:.3g}" if named else f"{grade.loss:.3g}"
    return f"its accuracy is {grade.accuracy:.2f}" if named else f"{grade.accuracy:.2f}"


def _when(number: int) -> str:
    return f"in round {number}" if number > 0 else "at the start"
