"""Checks on each client's reply: its count, its statistics, its size and where it started from."""

from collections.abc import Iterator

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.findings.checks.fault import Fault
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.weight_samples import cosine, norm
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.reports import Evidence

Found = Iterator[tuple[str, Fault]]

_TINY = 1e-30


def count_is_impossible(now: Measurements) -> Found:
    for name, claim in now.replies.impossible_counts.items():
        text = f"it reports {claim:g} examples, which spoils a weighted average"
        evidence = (Evidence("replies whose num-examples is no count", 1, 0),)
        yield name, Fault(Cause.EXAMPLE_COUNT, text, evidence, is_harmful=True)


def inputs_are_far_larger(now: Measurements) -> Found:
    """The first BatchNorm layer's variance is a site's own measure of its inputs' scale.

    A site that takes few steps keeps much of the starting model's, so it must exceed that too.
    """
    updates = now.updates
    if updates is None or len(updates.names) < 2 or not len(updates.start_sample.variances):
        return
    variances = {name: float(np.median(s.variances)) for name, s in updates.samples.items()}
    start, ordered = float(np.median(updates.start_sample.variances)), sorted(variances.values())
    usual = max(ordered[(len(ordered) - 2) // 2], _TINY)
    for name, variance in variances.items():
        if variance > max(th.FAR_LARGER * usual, start):
            text = (
                "its inputs seem to be on another scale, as the variance in its first BatchNorm "
                f"layer is {variance / usual:,.0f} times its peers'"
            )
            evidence = (Evidence("variance in the first BatchNorm layer", variance, usual),)
            yield name, Fault(Cause.INPUTS, text, evidence, is_harmful=True)


def started_from_a_new_model(now: Measurements) -> Found:
    """Training turns the weights a little. A new model is unrelated to them, and not far larger."""
    if (updates := now.updates) is None or np.count_nonzero(updates.start) < th.ENOUGH_TO_COMPARE:
        return
    for name, reply in zip(updates.names, updates.replies, strict=True):
        alike, is_large = (
            cosine(reply, updates.start),
            norm(reply) > th.BLOWN_UP * norm(updates.start),
        )
        if alike < th.UNRELATED and reply.any() and not is_large:
            text = (
                "training seems to start from a new model, as the weights sent back have a "
                f"cosine of {alike:z.2f} with the global ones"
            )
            evidence = (Evidence("cosine with the global weights", alike, 1),)
            yield name, Fault(Cause.WRONG_START, text, evidence, is_harmful=True)


def weights_blow_up(now: Measurements) -> Found:
    if (updates := now.updates) is None or np.count_nonzero(updates.start) < th.ENOUGH_TO_COMPARE:
        return
    for name, reply in zip(updates.names, updates.replies, strict=True):
        if (growth := norm(reply) / norm(updates.start)) > th.BLOWN_UP:
            text = f"local training blows up, and makes the weights {growth:.3g} times as large"
            evidence = (Evidence("growth of the weights in one round", growth, 1),)
            yield name, Fault(Cause.DIVERGED, text, evidence, is_harmful=True)


def started_from_its_own_model(now: Measurements) -> Found:
    """Under skew a sound client also returns to where it was, but it does not drift away."""
    updates, last_start = now.updates, now.recent.last_start
    if updates is None or last_start is None:
        return
    if norm(updates.start - last_start) < th.SERVER_MOVED * norm(updates.mean_change):
        return  # from the same start, it would return to the very same place
    for row, name in enumerate(updates.names):
        last, distance = now.recent.replies.get(name), updates.norms[row]
        if last and distance > last.distance * (th.DRIFTING_AWAY if last.rises < th.RISES else 1):
            stayed, usual = _vote(updates.changes[row : row + 1], last.values - updates.start)
            if stayed[0] - usual[0] > th.LEAD_OF_ITS_OWN:
                yield name, _wrong_start("the client's own last model", stayed[0], usual[0], 3)


def started_from_an_old_model(now: Measurements) -> Found:
    if (updates := now.updates) is None:
        return
    for old in now.recent.starts.values():  # which one cannot be told: they lie along one path
        stayed, usual = _vote(updates.changes, old - updates.start)
        for row in np.flatnonzero(stayed - usual > th.LEAD_OF_AN_OLD_MODEL):
            yield (
                updates.names[row],
                _wrong_start("an older global model", stayed[row], usual[row], 2),
            )


def _vote(changes: Floats, to_candidate: Floats) -> tuple[Floats, Floats]:
    """For each client: the shares of weights that lie at the candidate, and at the global model.

    Training leaves many weights almost where they began. Those vote at which the two differ most.
    """
    if np.count_nonzero(to_candidate) < th.ENOUGH_TO_COMPARE:
        return np.zeros(len(changes)), np.zeros(len(changes))
    count = min(th.VOTERS, int(np.count_nonzero(to_candidate)) // 2)
    voters = np.argpartition(np.abs(to_candidate), -count)[-count:]
    places = changes[:, voters] / to_candidate[voters]
    return (np.abs(places - 1) < th.AT_A_MODEL).mean(axis=1), (np.abs(places) < th.AT_A_MODEL).mean(
        axis=1
    )


def _wrong_start(model: str, stayed: float, usual: float, turns: int) -> Fault:
    text = (
        f"training seems to start from {model}, as {stayed:.0%} of the weights that tell the two "
        f"apart lie at that model and {usual:.0%} at the global one"
    )
    evidence = (Evidence(f"share of weights at {model}", stayed, usual),)
    return Fault(Cause.WRONG_START, text, evidence, turns)
