"""Checks on the clients' training as a whole."""

import math
from itertools import pairwise

import numpy as np

from flwr_nmi.findings.checks.faults import Fault
from flwr_nmi.findings.checks.progress import RunView
from flwr_nmi.metrics.weight_samples import norm
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import Evidence
from flwr_nmi.records.statuses import Status
from flwr_nmi.runtime.text import show_name

_UNCHANGED = 1e-6  # an update, over the weights: nobody trains
_ALL_BUT_UNCHANGED = 2e-4  # the same, while the model does badly


def nobody_trains(run: RunView) -> Fault | None:
    """Find a round in which no client changed the model."""
    now = run.now
    scores = now.scores.clients.values()
    norms = [score.update_norm for score in scores if score.update_norm is not None]
    if not norms or now.start.weights is None or now.start.problem:
        return None
    if not (run.is_going_badly or max(norms) < _UNCHANGED):  # spares a sound run the norm below
        return None
    change = max(norms) / max(now.start.weights.norm(), 1e-300)
    if change > (_ALL_BUT_UNCHANGED if run.is_going_badly else _UNCHANGED):
        return None
    text = "no client changed the model"
    if change:
        text += f" by more than {change:.1g} of its size"
    evidence = Evidence("largest update / weights", change, 0.01)
    return Fault(Cause.STALLED, text, (evidence,), turns=3)


_MOSTLY_STILL = 0.6  # the share of the weights that move less than one step of that rounding


def weights_are_rounded(run: RunView) -> Fault | None:
    """Find weights that are rounded so coarsely that training is lost.

    Steps smaller than the grid's are lost. A model that learns on a coarse grid is no fault.
    """
    updates = run.now.updates
    if not (updates and run.is_going_badly and updates.are_rounded):
        return None
    grid = updates.grid
    count = len(updates.start)
    steps = np.abs(updates.changes) / max(float(np.ptp(grid)), 1e-300) * len(grid)
    if (steps < 1).mean() > _MOSTLY_STILL:
        text = (
            f"the weights seem to be rounded so coarsely that training is lost, as {count:,} "
            f"of them take {len(grid):,} values"
        )
        evidence = (Evidence("distinct values in a sample of weights", len(grid), count),)
        return Fault(Cause.STALLED, text, evidence, turns=4)
    return None


_SAME_UPDATE = 1e-3  # the distance between two updates, over their length


def replies_are_identical(run: RunView) -> Fault | None:
    """Find clients that send the same update.

    Equal updates are equally long, so only neighbours in length need comparing.
    """
    if (updates := run.now.updates) is None or updates.are_rounded:
        return None
    order = [row for row in np.argsort(updates.norms) if updates.norms[row] > 0]
    twins: dict[str, None] = {}
    for a, b in pairwise(order):
        if norm(updates.changes[a] - updates.changes[b]) < _SAME_UPDATE * updates.norms[a]:
            twins |= dict.fromkeys((updates.names[a], updates.names[b]))
    if not twins:
        return None
    first, second = map(show_name, list(twins)[:2])
    text = (
        f"{len(twins):,} of {len(updates.names):,} clients send the same update as another, "
        f"such as {first} and {second}"
    )
    evidence = (Evidence("clients whose update is another's", len(twins), 0),)
    return Fault(Cause.IDENTICAL_REPLIES, text, evidence, turns=2)


def training_breaks_the_model(run: RunView) -> Fault | None:
    """Find a round in which most clients turn a sound model into NaN, or into a constant one.

    Once the weights have begun to blow up, one such client is enough.
    """
    clients = run.now.clients
    start = run.now.start
    outcomes = {Status.NON_FINITE: "ends in NaN", Status.COLLAPSED: "kills the network"}
    for status, what in outcomes.items():
        broken = [name for name, client in clients.items() if client.score.status is status]
        are_enough = 2 * len(broken) > len(clients) or (broken and run.now.start_has_leapt)
        if are_enough and start.snapshot and not start.problem:
            text = f"local training {what} at {len(broken):,} of {len(clients):,} clients"
            return Fault(Cause.DIVERGED, text, (Evidence(f"{status} clients", len(broken), 0),))
    return None


_RUNAWAY_LOSS = 5.0  # times the loss of a uniform guess
_GROWING = 1.03  # the factor by which the weights grow in a round, while the loss runs away


def loss_runs_away(run: RunView) -> Fault | None:
    """Find a loss far above a guess's, while the weights keep growing.

    Adam's steps are bounded, so under it the outputs explode long before the weights do.
    """
    updates = run.now.updates
    if not (updates and run.grade and run.is_going_badly):
        return None
    if classes := run.now.output_reader.choices:
        guess = math.log(classes)
    elif run.grade.accuracy is None:
        guess = run.grade.guess
    else:
        return None
    if not (start := updates.start[updates.is_trained]).any():
        return None
    replies = start + updates.changes[:, updates.is_trained]
    growths = np.linalg.norm(replies, axis=1) / norm(start)
    if run.grade.loss < _RUNAWAY_LOSS * guess or np.median(growths) < _GROWING:
        return None
    text = (
        f"the weights grow with every round, most at {show_name(updates.names[growths.argmax()])}, "
        f"and the public loss is {run.grade.loss:.3g}, where a guess has {guess:.2g}"
    )
    growth = Evidence("growth of the weights in one round", float(np.median(growths)), 1)
    loss = Evidence("public loss", run.grade.loss, guess, whose="a guess has")
    return Fault(Cause.DIVERGED, text, (loss, growth), turns=4)
