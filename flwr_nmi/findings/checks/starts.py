"""Checks on which model each client's training began from."""

import numpy as np

from flwr_nmi.findings.checks.faults import Fault, Found
from flwr_nmi.findings.checks.weights import trained_weights
from flwr_nmi.measuring.measurements import HARD_TRAINING, Measurements
from flwr_nmi.measuring.updates import AT_A_MODEL, ENOUGH_TO_COMPARE, NO_UPDATE
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.weight_samples import cosine, norm
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import Evidence

_SHRUNK = 0.1  # of the first model's weights: smaller ones have decayed, and are no new model
_UNRELATED = 0.12  # a cosine with the global weights: a new model's lies within this of 0


def started_from_a_new_model(now: Measurements) -> Found:
    """Find a client that trains a newly initialised model.

    Training turns the weights a little. A new model is unrelated, and of a usual size.
    """
    for name, start, reply in trained_weights(now):
        first = next(iter(now.recent.starts.values()), start)
        if abs(alike := cosine(reply, start)) >= _UNRELATED:
            yield name, None
        elif _SHRUNK * first.std() < reply.std() <= HARD_TRAINING * start.std():
            text = (
                "training seems to start from a new model, as the weights sent back have a "
                f"cosine of {alike:z.2f} with the global ones"
            )
            evidence = (Evidence("cosine with the global weights", alike, 1),)
            yield name, Fault(Cause.WRONG_START, text, evidence, is_harmful=True)


_SERVER_MOVED = 0.5  # of the clients' mean update, for this round's start to be a new one

_IGNORES_THE_GLOBAL_MODEL = Fault(
    Cause.WRONG_START,
    "training throws the global weights away, as the very same weights came back from another "
    "starting model (in scikit-learn, set warm_start=True)",
    (Evidence("share of weights that are as in its last reply", 1, 0),),
)


def started_from_its_own_model(now: Measurements) -> Found:
    """Find a client that goes on from its own last reply, and not from the global model."""
    updates = now.updates
    last_start = now.recent.last_start
    if updates is None or last_start is None:
        return
    if norm(updates.start - last_start) < _SERVER_MOVED * norm(updates.mean_change):
        return  # from the same start as before, a sound client returns to the very same place
    for name, change in zip(updates.names, updates.changes, strict=True):
        last = now.recent.replies.get(name)
        if last is None or name not in updates.with_varied_steps:
            continue
        if np.array_equal(last, updates.samples[name].values):
            yield name, _IGNORES_THE_GLOBAL_MODEL
        else:
            yield name, _started_from("the client's own last model", last, updates.start, change)


def started_from_an_old_model(now: Measurements) -> Found:
    """Find a client that trains from an earlier global model.

    Only a few are kept, so a client whose weights lie further back than any is not cleared.
    """
    if (updates := now.updates) is None or not now.recent.starts:
        return
    olds = np.array(list(now.recent.starts.values()))
    gaps = olds - updates.start
    near = (AT_A_MODEL * np.abs(gaps)).astype(np.float32)
    are_past_halfway = (updates.changes @ gaps.T > (gaps**2).sum(axis=1) / 2).all(axis=1)
    for name, change, is_far in zip(updates.names, updates.changes, are_past_halfway, strict=True):
        if name in updates.with_varied_steps:
            likeliest = (np.abs(updates.samples[name].values - olds) < near).sum(axis=1).argmax()
            fault = _started_from("an older global model", olds[likeliest], updates.start, change)
            if fault or not is_far:
                yield name, fault


_LEAD_OF_ANOTHER_START = 0.05  # the share of the weights at it, less that at the global model


def _started_from(what: str, other: Floats, start: Floats, change: Floats) -> Fault | None:
    """Return a fault if training began at `other`, and not at `start`.

    Training leaves some weights all but exactly where they began, which shows where that was. But
    a fit that converges ends near its last result from any start, with all its weights. So a weight
    counts as being at a model only if it lies far nearer to it than most weights do.
    """
    gaps = other - start
    differ = np.abs(gaps) > NO_UPDATE * np.abs(start)
    if np.count_nonzero(differ) < ENOUGH_TO_COMPARE:
        return None
    along = change[differ] / gaps[differ]  # 0 at the global model, and 1 at the other
    from_other = np.abs(along - 1)
    most = 3 * len(along) // 4
    near = AT_A_MODEL * min(np.partition(from_other, most)[most], 1)
    usual = np.count_nonzero(np.abs(along) <= near) / len(along)
    stayed = np.count_nonzero(from_other <= near) / len(along)
    if stayed - usual <= _LEAD_OF_ANOTHER_START:
        return None
    text = (
        f"training seems to start from {what}, as {stayed:.0%} of the weights that tell the two "
        f"apart lie at that model and {usual:.0%} at the global one"
    )
    evidence = (
        Evidence(
            f"share of weights at {what}", stayed, usual, whose="the share at the global model is"
        ),
    )
    return Fault(Cause.WRONG_START, text, evidence, turns=2)
