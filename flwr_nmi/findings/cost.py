"""What an alerted client costs: the accuracy of the clients' mean without it, less that with it."""

from collections.abc import Sequence
from dataclasses import replace

from flwr_nmi.backend.payloads.weights import ModelWeights, WeightedMean
from flwr_nmi.backend.workers import Embed
from flwr_nmi.findings.finding import Finding, NoMemory
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.records.reports import Alert, RoundReport, UnscorableError
from flwr_nmi.runtime.text import plural

_MOST_CLIENTS = 10  # a round: each takes a forward pass


def add_costs(
    memory: NoMemory, now: Measurements, report: RoundReport
) -> tuple[NoMemory, RoundReport]:
    names = [alert.client for alert in report.alerts if alert.client in now.replies.weights]
    has_loss_alone = report.loss is not None and report.accuracy is None
    has_accuracy = now.scorer.backend.truth is not None and not has_loss_alone
    if not (names and has_accuracy and now.settings.per_client) or report.self_scored:
        return memory, report
    costs = _measure(now, names[:_MOST_CLIENTS])
    alerts = (_with_cost(a, costs[a.client]) if a.client in costs else a for a in report.alerts)
    return memory, replace(report, alerts=tuple(alerts))


def _measure(now: Measurements, names: Sequence[str | None]) -> dict[str, float]:
    """The mean is FedAvg's, whatever the strategy itself does."""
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

    def accuracy(embed: Embed, weights: ModelWeights) -> float | None:
        known = now.aggregate.snapshot
        try:
            if not (known and weights.equals(known.weights, weights.averaging_error)):
                known = embed(weights, base)
        except UnscorableError:
            return None
        grade = backend.grade(known.embedding.output)
        return grade.accuracy if grade else None

    left_out = {name: (changes[name], sizes[name]) for name in changes if sizes[name] < mean.size}
    with backend.workers() as (pool, embed):
        with_all, *without = pool.map(
            lambda part: accuracy(embed, mean.without(*part)), [({}, 0.0), *left_out.values()]
        )
    pairs = zip(left_out, without, strict=True)
    return {n: value - with_all for n, value in pairs if value is not None and with_all is not None}


def _with_cost(alert: Alert, cost: float) -> Alert:
    points = round(100 * cost)
    sentence = f"That costs about {plural(points, 'point')} of accuracy."
    if points < 1:
        sentence = "So far that costs no accuracy to speak of."
    return replace(alert, cost=cost, message=f"{alert.message} {sentence}")


COST = Finding("cost", "work out what a client costs", NoMemory, add_costs)
