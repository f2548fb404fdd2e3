"""Sum a round's client scores up as its report."""

import math
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import replace
from statistics import fmean

from flwr_nmi.records.reports import ClientScore, RoundReport
from flwr_nmi.records.statuses import Status, UnscorableError


def summarize(
    report: RoundReport,
    problem: UnscorableError | None,
    apart: Container[str] = (),
) -> RoundReport:
    """Return the report with its status, and the means of its clients but those in `apart`.

    `problem` is what was wrong with the global model, if anything.
    """
    clients = report.clients
    comparable = [score for name, score in clients.items() if name not in apart]
    scored = [(score.nmi, score.num_examples) for score in comparable if score.nmi is not None]
    counts = Counter(sorted(client.status for client in clients.values()))
    status = Status.OK
    reason = None
    if problem:
        status = problem.status
        reason = problem.reason
    elif not clients:
        status = Status.NOT_MEASURABLE
        reason = "no client's weights were given"
    elif not scored:
        status = counts.most_common(1)[0][0]
        reason = next(client.reason for client in clients.values() if client.status is status)
    by_name = {str(each): count for each, count in counts.items()}
    report = replace(report, status=status, reason=reason, counts=by_name)
    predictions = [score.prediction_nmi for score in comparable if score.prediction_nmi is not None]
    if predictions:
        report = replace(report, prediction_nmi=fmean(predictions))
    if not scored:
        return report
    values = [nmi for nmi, _ in scored]
    weights = [size for _, size in scored if size is not None]
    mean = fmean(values)
    are_weighted = len(weights) == len(values) and any(weights)
    return replace(
        report,
        nmi=mean,
        nmi_min=min(values),
        nmi_max=max(values),
        nmi_std=math.sqrt(fmean((value - mean) ** 2 for value in values)),
        nmi_weighted=fmean(values, weights) if are_weighted else None,
        layers=_layer_means(comparable),
    )


def _layer_means(scores: Iterable[ClientScore]) -> dict[str, float | None] | None:
    by_layer: dict[str, list[float]] = {}
    for score in scores:
        for layer, value in (score.layers or {}).items():
            values = by_layer.setdefault(layer, [])
            if value is not None:
                values.append(value)
    return {layer: fmean(values) if values else None for layer, values in by_layer.items()} or None
