"""What an alerted client costs: the accuracy of the clients' mean without it, less that with it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from flwr_nmi.backend.payloads.weights import ModelWeights, WeightedMean
from flwr_nmi.backend.workers import Embed
from flwr_nmi.findings.quality import LEARNED, Quality
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import Alert, Check
from flwr_nmi.records.statuses import UnscorableError
from flwr_nmi.runtime.text import plural
from flwr_nmi.tracker import Tracker

_NOT_WEIGHED = (Cause.STALLED, Cause.OTHER_INPUTS)  # the public accuracy does not measure these
_MOST_CLIENTS = 10  # a round: each takes a forward pass


@dataclass(frozen=True)
class Cost:
    """A client's cost in accuracy, as a share and in words."""

    accuracy: float
    sentence: str


def find_costs(
    now: Measurements, tracker: Tracker, alerts: Iterable[Alert], quality: Quality
) -> dict[str, Cost]:
    """Return the cost of each client that has just raised an alert, where that can be told.

    A model that was ruined before this round no longer shows what any client does to it.
    """
    number = now.scores.round
    of_drift = (alert for alert in alerts if alert.is_of_drift)
    names = [each.client for each in of_drift if each.client and each.cause not in _NOT_WEIGHED]
    grade = quality.usable_grade
    if not (names and grade and grade.accuracy is not None and now.settings.per_client):
        return {}
    if now.scores.self_scored or tracker.since(None, Check.DAMAGE, number) < number:
        return {}
    counted = _counted_replies(now)
    names = [name for name in names if name in counted][:_MOST_CLIENTS]
    is_balanced = quality.classes is not None and quality.classes.is_unbalanced
    return {
        name: Cost(cost, _in_words(cost, is_balanced, name in now.left_out))
        for name, cost in _measure(now, names, is_balanced).items()
    }


_DROPPED = 0.25  # of the weight that its size would give a reply: the strategy left it out


def _counted_replies(now: Measurements) -> set[str]:
    """Return those in quarantine, and those whose update is found in the server's step."""
    updates = now.updates
    aggregate = now.aggregate_sample
    if updates is None or aggregate is None or not updates.changes.any():
        return set(now.replies.weights)
    weights = np.linalg.lstsq(updates.changes.T, aggregate.values - updates.start, rcond=None)[0]
    is_counted = weights >= _DROPPED * updates.shares * weights.sum()
    return {*compress(updates.names, is_counted), *now.left_out}


def _measure(now: Measurements, names: Sequence[str], is_balanced: bool) -> dict[str, float]:
    """Run the clients' mean with and without each of them.

    The mean is FedAvg's, whatever the strategy itself does.
    """
    if not names:
        return {}
    backend = now.scorer.backend
    reader = now.output_reader
    base = now.scorer.base_of(now.start, now.aggregate)
    mean = WeightedMean(base)
    sizes = now.replies.averaging_sizes
    changes = {}
    for name, fetch in now.replies.weights.items():
        try:
            change = mean.add(backend.load_reply(fetch(), base), sizes[name])
        except UnscorableError:
            continue
        except KeyError:  # a mapping that gives each payload only once
            return {}
        if name in names:
            changes[name] = change

    def outputs(embed: Embed, weights: ModelWeights) -> Floats | None:
        known = now.aggregate.snapshot
        try:
            if not (known and weights.equals(known.weights, weights.averaging_error)):
                known = embed(weights, base)
        except UnscorableError:
            return None
        return known.embedding.output

    def accuracy(output: Floats | None) -> float | None:
        if is_balanced:
            return figures.balanced_accuracy if (figures := reader.by_class(output)) else None
        return grade.accuracy if (grade := reader.grade(output)) else None

    left_out = {name: (changes[name], sizes[name]) for name in changes if sizes[name] < mean.size}
    with backend.workers() as (pool, embed):
        with_all, *without = pool.map(
            lambda part: outputs(embed, mean.without(*part)), [({}, 0.0), *left_out.values()]
        )
    costs = {}
    usual = accuracy(with_all)
    for name, output in zip(left_out, without, strict=True):
        grade = reader.grade(output)
        value = accuracy(output)
        if grade and grade.skill >= LEARNED and value is not None and usual is not None:
            costs[name] = value - usual
    return costs


def _in_words(cost: float, is_balanced: bool, is_left_out: bool) -> str:
    points = round(100 * cost)
    measure = "balanced accuracy" if is_balanced else "accuracy"
    costs = "would cost" if is_left_out else "costs"
    if points < 1:
        return f"In this round that {costs} no {measure} to speak of."
    return f"That {costs} about {plural(points, 'point')} of {measure}."
