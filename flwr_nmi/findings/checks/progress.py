"""What the checks on the run go by: has the model learned and, if not, is it still rising?

That is read from the public labels or, where those are missing or mislead, the clients' figures.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean

import numpy as np

from flwr_nmi.findings.checks.faults import Fault
from flwr_nmi.findings.checks.replies import ReplyChecks
from flwr_nmi.findings.quality import LEARNED
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.metrics.outputs import Grade
from flwr_nmi.records.figures import Figures, direction
from flwr_nmi.records.problems import Evidence
from flwr_nmi.runtime.text import words_in
from flwr_nmi.tracker import Tracker

_CHANCE = "chance gives"


@dataclass(frozen=True)
class Standing:
    """How good one round's model is, by a `figure`.

    `skill` is 0 for a guess and 1 at best. It is `None` where only a loss is known.
    """

    figure: Evidence
    has_learned: bool
    skill: float | None = None
    bias_corrected_skill: float = 0.0
    loss: float | None = None

    def __str__(self) -> str:
        figure = self.figure
        return f"{figure.name} is {figure.value:.3g}, where {figure.whose} {figure.expected:.3g}"


_RANKS_WELL = 0.4  # the skill, with its bias taken out, from which a model has learned all the same
ROUNDS_TO_STOP = 8  # without progress; their later half is set against the earlier
_IMPROVING_ROUNDS = 3  # in which the loss has fallen steadily: the model does not suffer
_SKILL_GAIN = 0.04  # between those halves, that is progress
_LOSS_GAIN = 0.003  # the share by which the loss falls between them, that is progress
_STEADY_LOSS_GAIN = 0.0003  # the same for a loss that falls in every round


@dataclass(frozen=True)
class Progress:
    """The last rounds' standings, the best skill of any, and the first loss."""

    recent: tuple[Standing, ...] = ()
    best_skill: float = 0.0
    first_loss: float | None = None

    def after(self, standing: Standing) -> "Progress":
        return Progress(
            (*self.recent, standing)[-ROUNDS_TO_STOP:],
            max(self.best_skill, standing.skill or 0.0),
            standing.loss if self.first_loss is None else self.first_loss,
        )

    @property
    def is_near_chance(self) -> bool:
        if not self.recent:
            return False
        return not self.recent[-1].has_learned and self.recent[-1].skill is not None

    @property
    def is_improving(self) -> bool:
        """Whether the loss has fallen in each of the last few rounds."""
        losses = [each.loss for each in self.recent[-_IMPROVING_ROUNDS - 1 :] if each.loss]
        falls = [later < earlier * (1 - _STEADY_LOSS_GAIN) for earlier, later in pairwise(losses)]
        return bool(falls) and all(falls)

    @property
    def has_stopped(self) -> bool:
        """Whether the model has been near chance for several rounds, and is getting no better."""
        recent = self.recent
        half = ROUNDS_TO_STOP // 2
        if len(recent) < ROUNDS_TO_STOP or recent[-1].skill is None:
            return False  # without a skill, where chance lies is not known
        for each in recent[half:]:
            if each.has_learned or each.bias_corrected_skill >= _RANKS_WELL:
                return False

        def gain(values: list[float]) -> float:
            return fmean(values[half:]) - fmean(values[:half])

        skills = [((each.skill or 0.0) + each.bias_corrected_skill) / 2 for each in recent]
        losses = [math.log(each.loss) if each.loss else 0.0 for each in recent]
        is_steady = all(later < earlier for earlier, later in pairwise(losses))
        needed = _STEADY_LOSS_GAIN if is_steady else _LOSS_GAIN
        return gain(skills) < _SKILL_GAIN and -gain(losses) < needed


def by_labels(grade: Grade, classes: int | None, is_multilabel: bool = False) -> Standing:
    """Judge by the public labels. `classes` is how many a sample, pixel or token is one of."""
    figure = Evidence("its public loss", grade.loss, grade.guess, whose="predicting the mean gives")
    if is_multilabel:
        figure = Evidence("its correlation with the public labels", grade.skill, 0, whose=_CHANCE)
    elif grade.accuracy is not None:
        figure = Evidence("its accuracy", grade.accuracy, grade.guess, whose=_CHANCE)
    has_learned = grade.skill >= (LEARNED if is_multilabel else _needed_skill(classes))
    return Standing(figure, has_learned, grade.skill, grade.bias_corrected_skill, grade.loss)


_LOSS_OF_A_LEARNER = 0.85  # of a uniform guess's loss, or of the first that was reported


def by_clients(means: Figures, classes: int | None, first_loss: float | None) -> Standing | None:
    """Judge by the clients' mean accuracy, or else their mean loss."""
    to_lower = {name: value for name, value in means.items() if direction(name) < 0}
    losses = [value for name, value in to_lower.items() if "loss" in words_in(name)]
    loss = next((value for value in losses if value > 0), None)
    if classes and (accuracy := accuracy_in(means)) is not None:
        skill = (accuracy - 1 / classes) / (1 - 1 / classes)
        figure = Evidence("the clients' mean accuracy", accuracy, 1 / classes, whose=_CHANCE)
        return Standing(figure, skill >= _needed_skill(classes), skill, skill, loss)
    if loss is None:
        return None
    first = first_loss or loss
    at_chance = max(math.log(classes), first) if classes else first
    figure = Evidence("the clients' mean loss", loss, first, whose="at first it was")
    has_learned = loss < _LOSS_OF_A_LEARNER * at_chance
    # A loss may be summed over rows, so it shows chance only where it is that of a uniform guess.
    is_a_guess = classes and math.isclose(loss, math.log(classes), rel_tol=1 - _LOSS_OF_A_LEARNER)
    return Standing(figure, has_learned, 0.0 if is_a_guess else None, 0.0, loss)


def accuracy_in(means: Figures) -> float | None:
    """Return the accuracy among these figures as a share, even if it is given in percent."""
    found = (value for name, value in means.items() if words_in(name) & {"accuracy", "acc"})
    return next((value / 100 if value > 1 else value for value in found if 0 <= value <= 100), None)


_LEARNED_OF_MANY = 0.04  # the least skill that counts as learned, with many classes or none


def _needed_skill(classes: int | None) -> float:
    """Return the skill from which a model has learned.

    For regression it is a share of the variance, which is the square of the correlation needed.
    """
    if classes is None:
        return _LEARNED_OF_MANY
    return max(_LEARNED_OF_MANY, min(LEARNED, 4 / (classes - 1)))


_TRAILING = 0.05  # in skill, behind the clients' mean outputs: the aggregate suffers


@dataclass(frozen=True)
class RunView:
    """A round, with what is known of the run so far."""

    now: Measurements
    tracker: Tracker
    progress: Progress
    grade: Grade | None  # the aggregate's, if there are labels and we hold the whole model
    evaluations: tuple[Figures, ...]  # the clients' mean figures, at first and most recently
    replies: ReplyChecks
    rescaling: Fault | None  # what the last trial of other input scales showed

    @property
    def is_going_badly(self) -> bool:
        is_broken = self.now.scores.status.is_fault and self.now.aggregate.problem is not None
        return is_broken or self.progress.is_near_chance or self.tracker.is_damaged

    @cached_property
    def trails_the_clients(self) -> bool:
        """Whether the aggregate is worse than the mean of the clients' outputs.

        That mean stands in for their averaged weights, and takes no further pass.
        """
        now = self.now
        if now.updates is None or now.aggregate.output is None or self.grade is None:
            return False
        outputs = [now.clients[name].outputs for name in now.updates.names]
        if any(each is None for each in outputs):
            return False
        together = now.output_reader.grade(np.tensordot(now.updates.shares, np.array(outputs), 1))
        return together is not None and together.skill > self.grade.skill + _TRAILING
