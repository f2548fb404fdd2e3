"""Tell when the band has changed, and has stayed changed."""

from dataclasses import dataclass, replace

from flwr_nmi.findings.heterogeneity.reading import Reading
from flwr_nmi.records.bands import BandChange

_ROUNDS_TO_SETTLE = 4  # in one band, from which a move away from it is a change
_ROUNDS_TO_TELL = 3  # in the new band, before the change is told


@dataclass(frozen=True)
class Course:
    """How the band has gone so far.

    The band's latest stretch began with `first`. `settled` is what a change would be from.
    """

    first: Reading | None = None
    rounds: int = 0
    settled: Reading | None = None


def follow_band(course: Course, reading: Reading) -> tuple[Course, BandChange | None]:
    """Add a reading to the course, and return any change that has now lasted.

    A change is told once. Another is told only after the band has settled anew.
    """
    if course.first is None or course.first.band is not reading.band:
        return Course(reading, 1, course.settled), None
    first = course.first
    course = replace(course, rounds=course.rounds + 1)
    settled = course.settled
    if settled is None:
        has_settled = course.rounds >= _ROUNDS_TO_SETTLE
        return replace(course, settled=reading if has_settled else None), None
    if course.rounds >= _ROUNDS_TO_TELL and _is_a_change(settled, reading):
        return replace(course, settled=None), BandChange(settled.band, reading.band, first.round)
    return course, None


def _is_a_change(before: Reading, after: Reading) -> bool:
    """Return whether two readings show different data.

    An estimate that only strays over the bound between two bands is no change in the data.
    """
    then = before.estimate
    now = after.estimate
    have_parted = now.low > then.high or now.high < then.low
    others_changed = before.others_differ is not after.others_differ
    return before.band is not after.band and (have_parted or others_changed)
