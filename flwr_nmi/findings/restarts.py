"""Tell when a run has resumed, and its model has not."""

import hashlib
from dataclasses import dataclass, replace

from flwr_nmi.measuring.global_models import GlobalModel
from flwr_nmi.measuring.measurements import Measurements


@dataclass(frozen=True)
class ModelMarks:
    """Checksums of the run's `first` starting model, and of the `last` aggregate, from `round`.

    Some apps change the model between two rounds. The mark of the last aggregate then says nothing.
    """

    first: str | None = None
    last: str | None = None
    round: int = 0
    app_changes_the_model: bool = False


@dataclass(frozen=True)
class Restart:
    """The new marks, and whether a resumed run's model has begun anew."""

    marks: ModelMarks
    model_was_reset: bool = False


def find_reset(marks: ModelMarks, now: Measurements) -> Restart:
    """Set the round's starting model against the run's first, and the last aggregate."""
    start = _mark(now, now.start)
    if start is None:
        return Restart(marks)
    number = now.scores.round
    has_jumped = number == marks.round + 1 and marks.last not in (None, start)
    was_reset = False
    if now.scores.restarted:
        is_the_first = start == marks.first != marks.last
        was_reset = is_the_first or (has_jumped and not marks.app_changes_the_model)
    elif has_jumped:
        marks = replace(marks, app_changes_the_model=True)
    marks = replace(marks, first=marks.first or start, last=_mark(now, now.aggregate), round=number)
    return Restart(marks, was_reset)


def _mark(now: Measurements, model: GlobalModel) -> str | None:
    if model.weights is None:
        return None
    sample = now.scorer.backend.sample(model.weights)
    return hashlib.sha256(sample.values.tobytes()).hexdigest()[:16]
