"""What an alerted client costs: the accuracy of the clients' mean without it, less that with it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.backend.payloads.weights import ModelWeights, WeightedMean
from flwr_nmi.backend.workers import Embed
from flwr_nmi.findings.finding import Finding, NoMemory
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.reports import Alert, Check, RoundReport, UnscorableError
from flwr_nmi.runtime.text import plural

_MOST_CLIENTS = 10  # a round: each takes a forward pass


def add_costs(
    memory: NoMemory, now: Measurements, report: RoundReport
) -> tuple[NoMemory, RoundReport]:
    """A model that was ruined before this round no longer shows what any client does to it."""
    of_drift = (alert for alert in report.alerts if alert.is_of_drift)
    names = [a.client for a in of_drift if a.client and a.cause is not Cause.STALLED]
    was_ruined = now.tracker.since(None, Check.DAMAGE, report.round) < report.round
    has_accuracy = report.accuracy is not None and not report.accuracy_reason
    if not (names and has_accuracy and now.settings.per_client) or report.self_scored or was_ruined:
        return memory, report
    counted = _counted_replies(now)
    costs = _measure(now, [n for n in names if n in counted][:_MOST_CLIENTS], report.is_unbalanced)
    alerts = (
        _with_cost(a, costs[a.client], now, report) if a.client in costs else a
        for a in report.alerts
    )
    return memory, replace(report, alerts=tuple(alerts))


def _counted_replies(now: Measurements) -> set[str]:
    """Those in quarantine, and those whose update is found in the server's step."""
    updates, aggregate = now.updates, now.aggregate_sample
    if updates is None or aggregate is None or not updates.changes.any():
        return set(now.replies.weights)
    weights = np.linalg.lstsq(updates.changes.T, aggregate.values - updates.start, rcond=None)[0]
    is_counted = weights >= th.DROPPED * updates.shares * weights.sum()
    return {*compress(updates.names, is_counted), *now.left_out}


def _measure(now: Measurements, names: Sequence[str], is_balanced: bool) -> dict[str, float]:
    """The mean is FedAvg's, whatever the strategy itself does."""
    if not names:
        return {}
    backend, base = now.scorer.backend, now.scorer.base_of(now.start, now.aggregate)
    mean, sizes, changes = WeightedMean(base), now.replies.averaging_sizes, {}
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
            return figures.balanced_accuracy if (figures := backend.by_class(output)) else None
        return grade.accuracy if (grade := backend.grade(output)) else None

    left_out = {name: (changes[name], sizes[name]) for name in changes if sizes[name] < mean.size}
    with backend.workers() as (pool, embed):
        with_all, *without = pool.map(
            lambda part: outputs(embed, mean.without(*part)), [({}, 0.0), *left_out.values()]
        )
    costs, usual = {}, accuracy(with_all)
    for name, output in zip(left_out, without, strict=True):
        grade, value = backend.grade(output), accuracy(output)
        if grade and grade.skill >= th.LEARNED and value is not None and usual is not None:
            costs[name] = value - usual
    return costs


def _with_cost(alert: Alert, cost: float, now: Measurements, report: RoundReport) -> Alert:
    points, measure = round(100 * cost), "balanced " * report.is_unbalanced + "accuracy"
    costs = "would cost" if alert.client in now.left_out else "costs"
    sentence = f"That {costs} about {plural(points, 'point')} of {measure}."
    if points < 1:
        sentence = f"In this round that {costs} no {measure} to speak of."
    return replace(alert, cost=cost, message=f"{alert.message} {sentence}")


COST = Finding("cost", "work out what a client costs", NoMemory, add_costs)
