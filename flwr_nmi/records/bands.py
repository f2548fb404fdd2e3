"""The five bands of heterogeneity."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise

from flwr_nmi.records.ranges import RoundNumber

THRESHOLDS = (0.8, 0.6, 0.4, 0.2)


class Band(StrEnum):
    """How heterogeneous the clients' data is, or how far one client's lies from the rest."""

    IID = "iid"
    LOW = "low"
    MODERATE = "moderate"
    HIGH = "high"
    EXTREME = "extreme"

    @property
    def level(self) -> int:
        """0 for IID to 4 for extreme."""
        return list(Band).index(self)

    @property
    def split_name(self) -> str:
        """The split of the labels that gives this band."""
        return "random" if SKEWS[self] is None else f"Dirichlet {SKEWS[self]:g}"


# The Dirichlet concentration of the label split that each band of skew is named after.
SKEWS = {Band.IID: None, Band.LOW: 5.0, Band.MODERATE: 1.0, Band.HIGH: 0.3, Band.EXTREME: 0.1}


def check_thresholds(thresholds: Sequence[float]) -> tuple[float, ...]:
    """Return the lower bounds of iid, low, moderate and high, or raise `ValueError`."""
    try:
        bounds = tuple(float(bound) for bound in thresholds)
    except (TypeError, ValueError):
        bounds = ()
    falling = all(upper > lower for upper, lower in pairwise(bounds))
    if not (len(bounds) == len(THRESHOLDS) and falling and bounds[0] <= 1 and bounds[-1] >= 0):
        raise ValueError(
            f"thresholds must be four falling numbers in [0, 1], like {THRESHOLDS}; "
            f"got {thresholds!r}"
        )
    return bounds


def band(nmi: float, thresholds: Sequence[float] = THRESHOLDS) -> Band:
    """Read an NMI off the published table. A report's `band` rests on more than this.

    Parameters
    ----------
    nmi : float in [0, 1]
    thresholds : four falling numbers in [0, 1]
        The lower bounds of iid, low, moderate and high.

    Returns
    -------
    Band

    Raises
    ------
    ValueError
        If either is out of range.

    Examples
    --------
    >>> band(0.8), band(0.55)
    (<Band.IID: 'iid'>, <Band.MODERATE: 'moderate'>)
    """
    if not 0 <= nmi <= 1:
        raise ValueError(f"nmi must be a number in [0, 1] and not NaN; got {nmi!r}")
    return list(Band)[sum(nmi < bound for bound in check_thresholds(thresholds))]


@dataclass(frozen=True)
class BandChange:
    """The federation's band has gone from `before` to `after` in round `since`, and stayed so."""

    before: Band
    after: Band
    since: RoundNumber

    def __str__(self) -> str:
        verb = "rose" if self.after.level > self.before.level else "fell"
        return (
            f"Heterogeneity {verb} from {self.before} to {self.after} in round {self.since}, "
            "and has stayed there."
        )
