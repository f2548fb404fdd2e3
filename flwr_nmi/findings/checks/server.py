"""Checks on what the server made of the replies.

Sound strategies depart from the plain mean in many ways, so a departure that some of them
make on purpose counts only while the model is poor, and not improving.
"""

from dataclasses import dataclass

import numpy as np

from flwr_nmi.findings.checks.faults import Fault
from flwr_nmi.findings.checks.progress import RunView
from flwr_nmi.measuring.updates import NO_UPDATE
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.weight_samples import cosine, norm
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import Evidence
from flwr_nmi.runtime.text import show_name


@dataclass(frozen=True)
class ServerStep:
    """The server's step beside the clients' mean update, which plain averaging makes equal."""

    start: Floats
    step: Floats
    mean: Floats
    largest_update: float

    @property
    def ratio(self) -> float:
        return norm(self.step) / norm(self.mean)

    @property
    def cosine(self) -> float:
        return cosine(self.step, self.mean)

    @property
    def is_beyond_the_clients(self) -> bool:
        """Whether the step lies further out than a median of the replies, or any one, could."""
        return norm(self.step - self.mean) > self.largest_update

    def fault(self, what: str, turns: int) -> Fault:
        text = f"{what}, as its step is {self.ratio:.3g} times the clients' mean update"
        if self.step.any():
            text += f", at a cosine of {self.cosine:z.2f}"
        text += ", where plain averaging gives 1"
        ratio = Evidence("server step / mean update", self.ratio, 1)
        direction = Evidence("cosine of the server's step and the mean update", self.cosine, 1)
        evidence = (ratio, direction) if self.step.any() else (ratio,)
        return Fault(Cause.AGGREGATION, text, evidence, turns)


def variance_is_negative(run: RunView) -> Fault | None:
    """Find a BatchNorm variance below 0, as a server optimizer or noise can make."""
    weights = run.now.aggregate.weights
    norms = run.now.scorer.backend.batch_norms
    if weights and (found := norms.find_negative_variance(weights)):
        name, variance = found
        layer = show_name(name)
        text = f'the server has made a running variance of "{layer}" negative ({variance:.3g})'
        return Fault(Cause.NORMALIZATION, text, (Evidence("lowest running variance", variance, 1),))
    return None


_STANDSTILL = 0.005  # of the clients' mean update: the server does not update the model


def model_is_not_updated(run: RunView) -> Fault | None:
    """Find a server whose step is next to nothing."""
    if (server := step_of(run)) and server.ratio < _STANDSTILL:
        return server.fault("the server does not update the model", turns=3)
    return None


def aggregate_is_not_sent(run: RunView) -> Fault | None:
    """Find a server that aggregates, and then sends the old model out again.

    A round that merely repeats the last, start and result alike, shows nothing by itself.
    """
    now = run.now
    server = step_of(run)
    last_start = now.recent.last_start
    last = now.recent.aggregate
    if not (server and now.aggregate_sample) or last is None or last_start is None:
        return None
    is_repeat = np.array_equal(last, now.aggregate_sample.values)
    is_dropped = np.array_equal(last_start, server.start) and not np.array_equal(last, last_start)
    has_never_learned = run.progress.is_near_chance and not run.tracker.is_damaged
    if is_dropped and (has_never_learned or not is_repeat):
        text = "the server aggregates, but then sends the clients the same model as before"
        evidence = (Evidence("change in the model sent out / the server's last step", 0, 1),)
        return Fault(Cause.AGGREGATION, text, evidence, turns=3)
    return None


_OFF_SCALE = 0.1  # how far from 1 the factor between its weights and the clients' mean may be
_LEFT_BY_SCALE = 0.2  # of the gap between the two, that may be left without that factor


def weights_are_scaled(run: RunView) -> Fault | None:
    """Find an aggregate that is a multiple of the mean, as when shares do not sum to 1."""
    if (server := step_of(run)) is None or not server.start.any():
        return None
    mean = server.start + server.mean
    aggregate = server.start + server.step
    factor = float(aggregate @ mean) / max(float(mean @ mean), 1e-300)
    is_explained = norm(aggregate - factor * mean) < _LEFT_BY_SCALE * norm(aggregate - mean)
    if abs(factor - 1) > _OFF_SCALE and is_explained:
        text = f"the server's weights are {factor:.3g} times the clients' mean"
        evidence = Evidence("global / mean weights", factor, 1)
        return Fault(Cause.AGGREGATION, text, (evidence,), turns=2)
    return None


_BACKWARDS = -0.9  # a cosine with the mean update: it moves the model the wrong way


def step_goes_backwards(run: RunView) -> Fault | None:
    """Find a server that moves the model against the clients' updates."""
    if (server := step_of(run)) and server.cosine < _BACKWARDS and _suffers(run):
        return server.fault("the server moves the model the wrong way", turns=2)
    return None


_STATISTICS_LAG = 0.05  # of how far the clients' BatchNorm variances move: the global ones lag
_STATISTICS_OFF = 2.0  # the factor by which they may differ from the clients' mean


def statistics_do_not_follow(run: RunView) -> Fault | None:
    """Find global BatchNorm statistics that lag behind the clients', or lie far from them."""
    updates = run.now.updates
    aggregate = run.now.aggregate_sample
    if not (updates and aggregate and len(aggregate.variances)):
        return None
    start = updates.start_sample.variances
    theirs = updates.shares @ np.array([sample.variances for sample in updates.samples.values()])
    if not (moved := norm(theirs - start)) > NO_UPDATE * norm(start):
        return None
    followed = norm(aggregate.variances - start) / moved
    ratio = norm(aggregate.variances) / norm(theirs)
    if followed < _STATISTICS_LAG:
        text = f"the global BatchNorm statistics move {followed:.2g} times as far as the clients'"
        evidence = Evidence("change in the global statistics / in the clients'", followed, 1)
        return Fault(Cause.NORMALIZATION, text, (evidence,), turns=2) if _suffers(run) else None
    if not 1 / _STATISTICS_OFF < ratio < _STATISTICS_OFF and _suffers(run):
        text = f"the global BatchNorm variances are {ratio:.3g} times the clients' mean"
        evidence = Evidence("global / mean variance", ratio, 1)
        return Fault(Cause.NORMALIZATION, text, (evidence,), turns=2)
    return None


_CRAWL = 0.05  # of the mean update: it barely moves the model
_LEAP = 3.5  # times the mean update: it overshoots
_ASTRAY = 0.3  # a cosine with the mean update: noise drowns the updates


def step_drowns_the_updates(run: RunView) -> Fault | None:
    """Find a server's step that is mostly noise, far too large or far too small."""
    if (server := step_of(run)) is None:
        return None
    what = None
    if server.cosine < _ASTRAY and server.is_beyond_the_clients:
        what = "noise or the server's optimizer drowns the clients' updates"
    elif server.ratio > _LEAP and server.is_beyond_the_clients:
        what = "the server overshoots"
    elif server.ratio < _CRAWL:
        what = "the server barely moves the model"
    return server.fault(what, turns=3) if what and _suffers(run) else None


def _suffers(run: RunView) -> bool:
    is_poor = run.is_going_badly or run.trails_the_clients
    return is_poor and not run.progress.is_improving


def step_of(run: RunView) -> ServerStep | None:
    """Return the server's step, if every reply was read and the clients moved the model."""
    now = run.now
    updates = run.now.updates
    aggregate = run.now.aggregate_sample
    aggregated = len(now.replies.offered) - len(now.left_out)
    if not (updates and aggregate) or len(updates.names) < aggregated:
        return None
    if not norm(updates.mean_change) > NO_UPDATE * norm(updates.start):
        return None
    step = aggregate.values - updates.start
    return ServerStep(updates.start, step, updates.mean_change, float(updates.norms.max()))
