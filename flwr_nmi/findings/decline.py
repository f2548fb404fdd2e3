"""Tell when the global model has got worse and stayed so, or has lost a class that it knew."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flwr_nmi.findings.quality import LEARNED, NEVER_FOUND
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.classes import ClassFigures
from flwr_nmi.metrics.outputs import Grade
from flwr_nmi.records.problems import Check, Evidence
from flwr_nmi.records.reports import ENOUGH_SAMPLES
from flwr_nmi.runtime.text import show_class
from flwr_nmi.tracker import CERTAIN, Observation, Tracker

_LASTING_ROUNDS = 5  # in a row: under skew, a sound model swings for fewer
_LEAST_FALL = 0.15  # in skill
_AT_BEST = "at best it was"
_KNOWN = 0.5  # the recall and the precision from which the model knows a class


@dataclass(frozen=True, eq=False)
class Achievements:
    """The model's latest figures, and the best that it has held for two rounds running."""

    latest: Grade | None = None
    best: Grade | None = None
    best_round: int = 0
    recall: Floats | None = None
    best_recall: Floats | None = None


@dataclass(frozen=True)
class Decline:
    """The new memory, and what was observed of a fall."""

    memory: Achievements
    observations: Sequence[Observation] = ()


def find_decline(
    past: Achievements,
    grade: Grade,
    classes: ClassFigures | None,
    class_names: Sequence[str],
    tracker: Tracker,
    number: int,
) -> Decline:
    """Set the model against its best so far, as a whole and class by class."""
    memory = _with_round(past, grade, classes, number)
    found = _fall(memory, grade) or _lost_classes(memory, classes, class_names)
    if found is None:
        return Decline(memory, [Observation(None, Check.DECLINE)])
    text, evidence = found
    since = tracker.since(None, Check.DECLINE, number)
    seen = Observation(
        None,
        Check.DECLINE,
        CERTAIN,
        message=f"The model has been worse since round {since}: {text}.",
        evidence=(evidence,),
        turns_to_open=_LASTING_ROUNDS,
    )
    # Damage is the greater news of the same fall.
    is_told = tracker.is_damaged and tracker.get(None, Check.DECLINE) is None
    return Decline(memory, [] if is_told else [seen])


def _with_round(
    past: Achievements, grade: Grade, classes: ClassFigures | None, number: int
) -> Achievements:
    best = past.best
    best_round = past.best_round
    if past.latest:
        held = min(past.latest, grade, key=lambda each: each.skill)
        if best is None or held.skill > best.skill:
            best = held
            best_round = number if held is grade else number - 1
    recall = None
    if classes:
        # A young model also finds a class by answering it for nearly everything.
        recall = np.where(classes.precision >= _KNOWN, classes.recall, 0)
        recall = np.nan_to_num(recall).astype(np.float16)
    best_recall = past.best_recall
    if recall is not None and past.recall is not None:
        held_recall = np.minimum(past.recall, recall)
        best_recall = held_recall if best_recall is None else np.maximum(best_recall, held_recall)
    return Achievements(grade, best, best_round, recall, best_recall)


def _fall(memory: Achievements, grade: Grade) -> tuple[str, Evidence] | None:
    best = memory.best
    if best is None or best.skill < LEARNED or grade.skill > best.skill - _LEAST_FALL:
        return None
    if grade.accuracy is None or best.accuracy is None:
        figure = Evidence("its loss", grade.loss, best.loss, whose=_AT_BEST)
    elif grade.accuracy < best.accuracy - _LEAST_FALL / 2:
        figure = Evidence("its accuracy", grade.accuracy, best.accuracy, whose=_AT_BEST)
    else:  # the accuracy hides the loss of a rare class
        figure = Evidence("its skill (0 is a guess)", grade.skill, best.skill, whose=_AT_BEST)
    then = f"{figure.expected:.2g} in round {memory.best_round}"
    return f"{figure.name} is {figure.value:.2g}, against {then}", figure


def _lost_classes(
    memory: Achievements, classes: ClassFigures | None, names: Sequence[str]
) -> tuple[str, Evidence] | None:
    if classes is None or memory.best_recall is None:
        return None
    is_lost = (classes.recall < NEVER_FOUND) & (memory.best_recall >= _KNOWN)
    lost = np.flatnonzero(is_lost & (classes.samples >= ENOUGH_SAMPLES)).tolist()
    if not lost:
        return None
    name = show_class(lost[0], names)
    now = float(classes.recall[lost[0]])
    then = float(memory.best_recall[lost[0]])
    text = f"it finds {now:.0%} of {name}, of which it once found {then:.0%}"
    if len(lost) > 1:
        text += f"; {len(lost):,} classes are lost in all"
    return text, Evidence(f"recall of {name}", now, then, whose=_AT_BEST)
