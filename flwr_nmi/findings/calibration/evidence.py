"""Say which level's simulated clients the real ones resemble, over all the evidence so far.

The constants were chosen on the validation study's tuning seeds.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance

import numpy as np

from flwr_nmi.records import Band, ClientScore

_OUTPUT_SHARE = 0.75  # label skew shows more clearly in the outputs than in the clusters
_STANDARD_ERRORS = 3.0
_LEEWAY = 0.4  # of a level, around the band that is named
_LEAST_GAP = math.log(1.25)


@dataclass(frozen=True)
class Evidence:
    """One calibration round."""

    clients: tuple[ClientScore, ...]
    simulated: Mapping[Band, tuple[ClientScore, ...]]


@dataclass(frozen=True)
class CalibratedBand:
    """A band, or the reason why there is none. `level` is the same, unrounded: 0 to 4."""

    band: Band | None
    reason: str | None = None
    level: float | None = None


def judge(evidence: Sequence[Evidence]) -> CalibratedBand:
    """Each level's offset from the federation is averaged over rounds; the smallest wins."""
    offsets: dict[Band, list[float]] = {level: [] for level in Band}
    gap_variances = []
    for one in evidence:
        everyone = [*one.clients, *(s for scores in one.simulated.values() for s in scores)]
        use_outputs = all(s.output_shift is not None for s in everyone if s.nmi is not None)
        real = _drifts(one.clients, use_outputs)
        levels = {level: _drifts(one.simulated[level], use_outputs) for level in Band}
        if real and all(len(drifts) >= 2 for drifts in levels.values()):
            for level, drifts in levels.items():
                offsets[level].append(math.log(fmean(drifts) / fmean(real)))
            noise = fmean(variance(map(math.log, drifts)) for drifts in levels.values())
            gap_variances.append(noise / len(levels[Band.IID]) + noise / len(levels[Band.EXTREME]))
    if not gap_variances:
        return CalibratedBand(None, "too few simulated clients could be scored")

    offset = {level: fmean(values) for level, values in offsets.items()}
    gap = offset[Band.EXTREME] - offset[Band.IID]
    error = math.sqrt(sum(gap_variances)) / len(gap_variances)
    if gap < max(_STANDARD_ERRORS * error, _LEAST_GAP):
        return CalibratedBand(
            None, "the IID and the extreme simulated clients cannot be told apart"
        )
    nearest = min(Band, key=lambda level: abs(offset[level]))
    if abs(offset[nearest]) > gap:
        return CalibratedBand(
            None, "the clients are unlike every simulated one; does train_fn match theirs?"
        )
    rising = sorted(offset.values())  # noise may have put two neighbours out of order
    between = float(np.interp(0.0, rising, range(len(Band)))) - nearest.level
    return CalibratedBand(nearest, level=nearest.level + min(max(between, -_LEEWAY), _LEEWAY))


def _drifts(scores: Sequence[ClientScore], use_outputs: bool) -> list[float]:
    share = _OUTPUT_SHARE if use_outputs else 0.0
    return [
        (1.01 - score.nmi) ** (1 - share) * ((score.output_shift or 0.0) + 1e-3) ** share
        for score in scores
        if score.nmi is not None
    ]
