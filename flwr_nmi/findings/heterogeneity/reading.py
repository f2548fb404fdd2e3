"""From each round's estimate to a band that neither flaps nor fades, or to none."""

import math
from dataclasses import astuple, dataclass, replace

import numpy as np

from flwr_nmi.findings.heterogeneity.evidence import Source
from flwr_nmi.findings.heterogeneity.network import Estimate
from flwr_nmi.findings.heterogeneity.scale import (
    SkewScale,
    combined_distance,
    from_log_odds,
    to_log_odds,
)
from flwr_nmi.records.bands import Band

_INERTIA = 2.5  # the weight of the estimate so far, against a new one that is as precise
_MARGIN = 0.1  # in log odds: how far past a bound the estimate must be for the band to change
_OTHERS_DIFFER = 1.0  # the log odds from which inputs or labelling rules count as different
_OTHERS_STILL_DIFFER = 0.0  # those down to which they still do
_OTHERS_SURELY_DIFFER = 4.0  # and those from which their whole distance counts
_REACH = 0.88  # the share of an interval's width that is looked at: its ends are unlikely
_MOST_BANDS = 3  # that this may touch, for there to be a band
_CALIBRATION_WIDTH = 1.5  # of the interval that calibration alone would give, in log odds


@dataclass(frozen=True)
class Reading:
    """A band, as of `round`. Without other differences, it is the `skew_band`."""

    round: int
    band: Band
    skew_band: Band
    others_differ: bool
    source: Source
    estimate: Estimate
    scale: SkewScale


def blend(past: Estimate | None, latest: Estimate) -> Estimate:
    """Return the latest estimate if it is sharper, or rules the past one out. Else blend the two.

    Clients move a converged model little. Those rounds give wide intervals, and so change little.
    """
    if past is None or latest.width <= past.width or not latest.holds(past.middle):
        return latest
    share = past.width**2 / (past.width**2 + _INERTIA * latest.width**2)
    pairs = zip(astuple(past), astuple(latest), strict=True)
    return Estimate(*(old + share * (new - old) for old, new in pairs))


def sharpen(estimate: Estimate, calibrated_distance: float) -> Estimate:
    """Take calibration as a second, independent estimate of the same distance."""
    share = estimate.width**2 / (estimate.width**2 + _CALIBRATION_WIDTH**2)
    middle = estimate.middle + share * (to_log_odds(calibrated_distance) - estimate.middle)
    narrowing = math.sqrt(1 - share)
    low = middle - narrowing * (estimate.middle - estimate.low)
    high = middle + narrowing * (estimate.high - estimate.middle)
    return replace(estimate, low=low, middle=middle, high=high)


def read_band(
    number: int, source: Source, estimate: Estimate, scale: SkewScale, past: Reading | None
) -> Reading | None:
    """Read the band off an estimate, or return `None` if that is too unsure to name one."""
    needed = _OTHERS_STILL_DIFFER if past and past.others_differ else _OTHERS_DIFFER
    others_differ = estimate.other_odds > needed
    other_share = counted_other_share(estimate)
    skew_band = _steady_band(estimate.middle, scale, past.skew_band if past else None)
    band = skew_band
    if others_differ:
        distance = combined_distance(from_log_odds(estimate.middle), other_share)
        band = _steady_band(to_log_odds(distance), scale, past.band if past else None)
        band = max(band, skew_band, Band.LOW, key=lambda each: each.level)
    ends = (
        estimate.middle + _REACH * (end - estimate.middle) for end in (estimate.low, estimate.high)
    )
    lowest, highest = (
        scale.band(combined_distance(from_log_odds(end), other_share)) for end in ends
    )
    if highest.level - lowest.level >= _MOST_BANDS:
        return None
    if band is Band.IID and highest.level > Band.LOW.level:
        return None  # iid says that all is well, so a lack of evidence must never read as that
    return Reading(number, band, skew_band, others_differ, source, estimate, scale)


def counted_other_share(estimate: Estimate) -> float:
    """Return as much of the other differences' distance as their odds bear out.

    So a doubtful difference moves the band by one, and only a sure one by more.
    """
    weight = np.interp(estimate.other_odds, [_OTHERS_DIFFER, _OTHERS_SURELY_DIFFER], [0, 1])
    return float(weight) * estimate.other_share


def _steady_band(log_odds: float, scale: SkewScale, before: Band | None) -> Band:
    """Return the estimate's band, or the one `before` if the estimate is barely past it."""
    lowest = scale.band(from_log_odds(log_odds - _MARGIN))
    highest = scale.band(from_log_odds(log_odds + _MARGIN))
    if before and lowest.level <= before.level <= highest.level:
        return before
    return scale.band(from_log_odds(log_odds))
