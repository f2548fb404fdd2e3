"""What a check finds, and how that is followed until it is raised, and until it ends."""

from dataclasses import dataclass, replace

from flwr_nmi.records.causes import Cause
from flwr_nmi.records.reports import Evidence

_CLEAN_TURNS = 2  # in a row, for an open fault to end


@dataclass(frozen=True)
class Fault:
    """`text` says what is wrong, with its figure. It is raised once it shows `turns` times running.

    With `is_harmful`, the client's reply spoils the average.
    """

    cause: Cause
    text: str
    evidence: tuple[Evidence, ...]
    turns: int = 1
    is_harmful: bool = False


@dataclass(frozen=True)
class Streak:
    """A fault as it last showed, and the round in which it first did."""

    fault: Fault
    since: int
    turns: int = 1
    clean_turns: int = 0
    is_open: bool = False


def extend(streak: Streak | None, fault: Fault | None, number: int) -> Streak | None:
    """The streak after a check has given `fault` in round `number`."""
    if fault is None:
        if streak and streak.is_open and streak.clean_turns + 1 < min(_CLEAN_TURNS, streak.turns):
            return replace(streak, clean_turns=streak.clean_turns + 1)
        return None
    if streak is None or streak.fault.cause is not fault.cause:
        if streak and streak.is_open and fault.turns > 1:  # a hint does not displace a finding
            return extend(streak, None, number)
        return Streak(fault, number, is_open=fault.turns <= 1)
    turns = streak.turns + 1
    return Streak(fault, streak.since, turns, is_open=streak.is_open or turns >= fault.turns)


def is_news(before: Streak | None, after: Streak | None) -> bool:
    """Whether `after` is open with a cause that has not been told."""
    was_told = before and after and before.is_open and before.fault.cause is after.fault.cause
    return bool(after and after.is_open and not was_told)
