"""Checks on the size of each client's weights and statistics."""

from collections.abc import Iterator

import numpy as np

from flwr_nmi.findings.checks.faults import Fault, Found
from flwr_nmi.findings.differences import UNEQUAL_VARIANCES
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.measuring.updates import ENOUGH_TO_COMPARE
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.weight_samples import norm
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import Evidence

_TINY = 1e-30

_FAR_LARGER = 20.0  # times its peers' BatchNorm variance; a sound client stays under 5


def inputs_are_far_larger(now: Measurements) -> Found:
    """Find a client whose inputs are on a far larger scale than its peers'.

    The first BatchNorm layer's variance is a client's own measure of its inputs' scale.

    A client that takes few steps keeps much of the starting model's, so it must exceed that too.
    For the same reason its peers catch up once it is averaged in, which does not clear it. Larger
    weights raise the variance too, so their growth is taken out.
    """
    updates = now.updates
    if updates is None or len(updates.names) < 2 or not len(updates.start_sample.variances):
        return
    variances = {}
    for name, sample in updates.samples.items():
        growth = max(norm(sample.first_matrix) / (norm(updates.start_sample.first_matrix) or 1), 1)
        variances[name] = float(np.median(sample.variances)) / growth**2
    start = float(np.median(updates.start_sample.variances))
    ordered = sorted(variances.values())
    usual = max(ordered[(len(ordered) - 2) // 2], _TINY)
    for name, variance in variances.items():
        if variance <= max(UNEQUAL_VARIANCES * usual, start):
            yield name, None
        elif variance > _FAR_LARGER * usual:
            text = (
                "its inputs seem to be on another scale, as the variance in its first BatchNorm "
                f"layer is {variance / usual:,.0f} times its peers'"
            )
            evidence = Evidence(
                "variance in the first BatchNorm layer", variance, usual, whose="its peers have"
            )
            yield name, Fault(Cause.INPUTS, text, (evidence,), is_harmful=True)


_BLOWN_UP = 10.0  # times the norm of the starting weights: local training has blown up


def weights_blow_up(now: Measurements) -> Found:
    """Find a client whose training makes the weights many times as large."""
    for name, start, reply in trained_weights(now):
        if (growth := norm(reply) / norm(start)) <= _BLOWN_UP:
            yield name, None
            continue
        text = f"local training blows up, and makes the weights {growth:.3g} times as large"
        evidence = (Evidence("growth of the weights in one round", growth, 1),)
        yield name, Fault(Cause.DIVERGED, text, evidence, is_harmful=True)


def only_statistics_move(now: Measurements) -> Found:
    """Find a stalled client of a `FunctionModel`, which its update norm may not show.

    A function's update norm counts any statistics among its arrays, which move untrained.
    """
    updates = now.updates
    if not (updates and now.scorer.backend.is_opaque) or len(updates.start) < ENOUGH_TO_COMPARE:
        return
    most_train = 2 * np.count_nonzero(updates.norms) > len(updates.names)
    for name, moved in zip(updates.names, updates.norms, strict=True):
        if moved:
            yield name, None
        elif most_train and now.clients[name].score.update_norm:
            text = "it has stopped training, as none of its weight matrices has moved"
            yield name, Fault(Cause.STALLED, text, (Evidence("weight matrices that moved", 0, 1),))


def trained_weights(now: Measurements) -> Iterator[tuple[str, Floats, Floats]]:
    """Yield each client's name, start and reply.

    Weights that start from 0 have no size to go by.
    """
    updates = now.updates
    if updates is None:
        return
    counted = updates.is_trained & (updates.start != 0)
    start = updates.start[counted]
    if len(start) >= ENOUGH_TO_COMPARE:
        for name, sample in updates.samples.items():
            yield name, start, sample.values[counted].astype(np.float64)
