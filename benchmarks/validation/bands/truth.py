"""What is true of a federation's clients."""

from dataclasses import dataclass

import numpy as np

from benchmarks.validation.bands import splits
from benchmarks.validation.bands.design import Design
from benchmarks.validation.bands.splits import Counts
from flwr_nmi import Band
from flwr_nmi.findings.heterogeneity.scale import SkewScale

_NAMED = dict(zip((splits.RANDOM, *splits.ALPHAS), Band, strict=True))


@dataclass(frozen=True)
class Truth:
    """`band` is the label split's: the one that is named after it, or else that of its skew.

    `other_share` is the mean total variation that other inputs or labelling rules give.
    """

    skew: float
    band: Band
    other_share: float
    scale: SkewScale


def truth_of(design: Design, number: int, counts: Counts) -> Truth:
    sizes = counts.sum(axis=1, keepdims=True)
    skew = float(np.abs(counts / sizes - counts.sum(axis=0) / sizes.sum()).sum(axis=1).mean()) / 2
    scale = SkewScale(counts.shape[1], design.clients, float(np.exp(np.log(sizes).mean())))
    if number < design.onset:
        return Truth(skew, Band.IID, 0.0, scale)
    band = _NAMED.get(design.split) or scale.band(skew)
    return Truth(skew, band, _other_share(design, counts.shape[1]), scale)


def _other_share(design: Design, classes: int) -> float:
    """A client shares its inputs and its labelling rule with its own group alone."""
    if design.difference is None:
        return 0.0
    groups = np.array([design.group_of(client) for client in range(design.clients)])
    if design.difference == "inverted inputs":
        groups %= 2
    share = float(np.mean(groups[:, None] != groups))
    if design.difference == "swapped labels":
        share *= splits.swapped_classes(classes) / classes
    return share
