"""Choose whose replies are kept from the strategy."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Real

from flwr_nmi.measuring.replies import Replies
from flwr_nmi.records.reports import ClientScore, RoundReport
from flwr_nmi.records.statuses import Status
from flwr_nmi.runtime.text import plural

_ROUNDING = 1e-9  # so that 0.3 of 10 replies is 3, and not 2.999


@dataclass(frozen=True)
class Quarantine:
    """Leave harmful clients out of the aggregate until they recover.

    Parameters
    ----------
    max_share : float above 0, up to 1
        The most that is left out of a round's replies. At least one reply is always kept.

    Raises
    ------
    ValueError
        If `max_share` is out of range.
    """

    max_share: float = 0.5

    def __post_init__(self) -> None:
        share = self.max_share
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 < share <= 1:
            raise ValueError(f"max_share must be above 0 and at most 1; got {share!r}")


@dataclass(frozen=True)
class QuarantineChoice:
    """Who is left out. If a harmful client had to stay in, `reason` says why."""

    left_out: tuple[str, ...] = ()
    reason: str | None = None


def find_broken(
    clients: Mapping[str, ClientScore], replies: Replies
) -> tuple[list[str], str | None]:
    """Return the clients whose weights would spoil the aggregate, and why any such stay in.

    What is wrong with most replies is the monitor's misreading of the app, and no client's fault. A
    score that a client made with another set-up says nothing of its weights.
    """
    count = len(replies.offered)
    statuses = {name: score.status for name, score in clients.items()}
    non_finite = [name for name, status in statuses.items() if status is Status.NON_FINITE]
    unread = [name for name in replies.weights if statuses.get(name) is Status.INCOMPATIBLE]
    if count and len(non_finite) + len(unread) == count:
        return [], "nobody was left out for broken weights, as no reply reads as sound"
    if 2 * len(unread) > count:
        reason = f"{len(unread):,} of {count:,} replies cannot be read, so they stayed in"
        return non_finite, reason
    return non_finite + unread, None


def select_left_out(
    harmful: Mapping[str, float],
    replied: Collection[str],
    max_share: float,
    fewest: int,
    without_examples: Collection[str] = (),
) -> QuarantineChoice:
    """Choose the worst of those who `replied`, as far as `max_share` and `fewest` allow.

    `fewest` is how many replies must be kept. Ties go by the order of `replied`, which does not
    depend on whether names are withheld.
    """
    worst_first = [name for name in replied if name in harmful]
    worst_first.sort(key=lambda name: -harmful[name])
    by_share = math.floor(max_share * len(replied) + _ROUNDING)
    most = max(min(by_share, len(replied) - fewest), 0)
    left_out = worst_first[:most]
    limit = f"max_share={max_share:g}" if most == by_share else f"the strategy needs {fewest:,}"
    with_examples = set(replied) - set(without_examples)
    if with_examples and with_examples <= set(left_out):  # an average would divide by zero
        left_out.remove(next(name for name in reversed(left_out) if name in with_examples))
        limit = "the others have no examples"
    if len(left_out) == len(worst_first):
        return QuarantineChoice(tuple(left_out))
    kept_in = plural(len(worst_first) - len(left_out), "harmful client")
    allowed = f"of {len(replied):,} replies, {len(left_out):,} may be left out"
    return QuarantineChoice(tuple(left_out), f"{kept_in} stayed in: {allowed} ({limit})")


def record_choice(
    held: Collection[str], choice: QuarantineChoice, replied: Collection[str], report: RoundReport
) -> tuple[tuple[str, ...], RoundReport]:
    """Return who is in quarantine after this round, and the report with who left and came."""
    left_out = set(choice.left_out)
    returned = tuple(name for name in held if name in replied and name not in left_out)
    report = replace(
        report,
        quarantine_is_on=True,
        quarantined=tuple(sorted(left_out)),
        returned=tuple(sorted(returned)),
        quarantine_reason=choice.reason,
    )
    return report.held_after(held), report
