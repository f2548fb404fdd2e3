"""Checks on whether the model is sound, and it is our public data that misleads."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from flwr_nmi.findings.checks.faults import Fault
from flwr_nmi.findings.checks.progress import RunView, accuracy_in
from flwr_nmi.metrics.outputs import Grade, class_numbers, kappa
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import Evidence
from flwr_nmi.runtime.text import show_class

_MENDED_GAIN = 0.12  # in skill over the best so far, once the public data is rescaled or relabelled
_MENDED_SKILL = 0.6  # that the model must then reach


def could_be_mended(grade: Grade) -> bool:
    """Return whether the model is so poor that any mending which is named would be gain enough."""
    return grade.skill < _MENDED_SKILL - _MENDED_GAIN


def try_other_scales(run: RunView) -> Fault | None:
    """Find out whether the model would be good on public inputs of another scale.

    That takes up to six passes. A larger scale also hides a bias, so the gain is counted from the
    bias-corrected skill.
    """
    grade = run.grade
    weights = run.now.aggregate.weights
    if grade is None or weights is None:
        return None
    grades = run.now.scorer.backend.grade_rescaled(weights)
    best_so_far = max(run.progress.best_skill, grade.bias_corrected_skill)
    needed = max(best_so_far + _MENDED_GAIN, _MENDED_SKILL)
    scaling = max(grades, key=lambda name: grades[name].skill, default=None)
    if scaling is None or grades[scaling].skill < needed:
        return None
    name = "accuracy"
    ours = grade.accuracy
    theirs = grades[scaling].accuracy
    if ours is None or theirs is None:
        name = "loss"
        ours = grade.loss
        theirs = grades[scaling].loss
    elif theirs < ours + _MENDED_GAIN:  # on a rare class, a shift of the bias passes for skill
        return None
    text = (
        f"the public inputs seem to be on another scale than the clients', as the {name} goes "
        f"from {ours:.3g} to {theirs:.3g} once they are {scaling}"
    )
    return Fault(
        Cause.PUBLIC_DATA,
        text,
        (Evidence(f"public {name}", ours, theirs, whose="rescaled, it is"),),
    )


def labels_are_in_another_order(run: RunView) -> Fault | None:
    """Find out whether the model would be good if the public classes were numbered anew.

    A model that once matched the public labels shows that they are in the right order.
    """
    reader = run.now.output_reader
    output = run.now.aggregate.output
    needed = max(run.progress.best_skill + _MENDED_GAIN, _MENDED_SKILL)
    if run.grade is None or reader.truth is None or reader.why_no_profile or needed > 1:
        return None
    if (outputs := reader.labelled(output)) is None:
        return None
    truth = class_numbers(reader.truth.labels)
    answers = outputs.values.argmax(axis=0)
    confusion = np.zeros((len(outputs.values),) * 2)
    np.add.at(confusion, (answers, truth), 1)
    _, renamed = linear_sum_assignment(confusion, maximize=True)
    # A common class that is taken for a rare one gains in accuracy too, but not in mean recall.
    recalls = confusion / np.maximum(confusion.sum(axis=0), 1)
    gains = recalls[np.arange(len(renamed)), renamed] - recalls.diagonal()
    if kappa(renamed[answers], truth) < needed or gains.mean() < _MENDED_GAIN:
        return None
    ours = float((answers == truth).mean())
    theirs = float((renamed[answers] == truth).mean())
    np.fill_diagonal(confusion, 0)
    said, true = (
        show_class(int(label), run.now.settings.class_names)
        for label in np.unravel_index(confusion.argmax(), confusion.shape)
    )
    text = (
        f"the public labels seem to be in another order than the clients', as the accuracy goes "
        f"from {ours:.2f} to {theirs:.2f} once they are matched ({true} is answered as {said})"
    )
    return Fault(
        Cause.PUBLIC_DATA,
        text,
        (Evidence("public accuracy", ours, theirs, whose="with matched labels it is"),),
        turns=3,
    )


_CLIENTS_AHEAD = 0.3  # by which the clients' own accuracy exceeds the public one
_CLIENTS_ROSE = 0.15  # by which their accuracy has risen since their first evaluation


def clients_do_far_better(run: RunView) -> Fault | None:
    """Find a model that is near chance on the public data, and good at the clients.

    Their figure must have risen: always saying "no" also scores well where "yes" is rare.
    """
    ours = run.grade.accuracy if run.grade else None
    if ours is None or not run.evaluations or not run.progress.is_near_chance:
        return None
    first = accuracy_in(run.evaluations[0])
    theirs = accuracy_in(run.evaluations[-1])
    if first is None or theirs is None:
        return None
    if theirs < max(ours + _CLIENTS_AHEAD, first + _CLIENTS_ROSE):
        return None
    text = (
        f"the public data seems to differ from the clients', as the model's accuracy is {ours:.2f} "
        f"on it and {theirs:.2f} at the clients"
    )
    return Fault(
        Cause.PUBLIC_DATA,
        text,
        (Evidence("public accuracy", ours, theirs, whose="the clients have"),),
        turns=3,
    )
