"""Sum a round's client scores up as its report."""

import json
import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from flwr_nmi.jsonable import from_data, to_line
from flwr_nmi.records import WITHHELD, ClientScore, RoundReport, Status, UnscorableError, band
from flwr_nmi.text import MAX_REASON, describe, printable

_ENOUGH_TO_HIDE_IN = 3
_MOST_LAYERS = 1_000


def summarize(
    report: RoundReport,
    problem: UnscorableError | None,
    thresholds: Sequence[float],
    apart: Container[str] = (),
) -> RoundReport:
    """`problem` is what was wrong with the global model, if anything. Means leave out `apart`."""
    clients = report.clients
    comparable = {name: score for name, score in clients.items() if name not in apart}
    scored = [(c.nmi, c.num_examples) for c in comparable.values() if c.nmi is not None]
    counts = Counter(sorted(client.status for client in clients.values()))
    status, reason = Status.OK, None
    if problem:
        status, reason = problem.status, problem.reason
    elif not clients:
        status, reason = Status.FAILED, "no client replied"
    elif not scored:
        status = counts.most_common(1)[0][0]
        reason = next(client.reason for client in clients.values() if client.status is status)
    by_name = {str(each): count for each, count in counts.items()}
    report = replace(report, status=status, reason=reason, counts=by_name)
    if not scored:
        return report
    values = [nmi for nmi, _ in scored]
    weights = [size for _, size in scored if size is not None]
    mean = fmean(values)
    return replace(
        report,
        nmi=mean,
        band=band(mean, thresholds),
        nmi_min=min(values),
        nmi_max=max(values),
        nmi_std=math.sqrt(fmean((value - mean) ** 2 for value in values)),
        nmi_weighted=fmean(values, weights)
        if len(weights) == len(values) and any(weights)
        else None,
        layers=_layer_means(comparable),
    )


def with_size(score: ClientScore, size: int | None) -> ClientScore:
    return score if size is None else replace(score, num_examples=size)


def without_clients(report: RoundReport, global_is_broken: bool) -> RoundReport:
    """Drop every name, and every figure from which one client's score could be read."""
    scored = report.counts.get(Status.OK, 0) - len(report.scored_apart)
    report = replace(
        report,
        clients={},
        nmi_min=None,
        nmi_max=None,
        self_scored=(),
        groups=tuple(map(_withheld, report.groups)),
        recovered=_withheld(report.recovered),
        departed=_withheld(report.departed),
        quarantined=_withheld(report.quarantined),
        returned=_withheld(report.returned),
    )
    reason_is_ours = global_is_broken or report.status is Status.NOT_MEASURABLE or not report.counts
    if report.reason and not reason_is_ours:
        report = replace(report, reason="no client could be scored; per_client=True says why")
    if scored < _ENOUGH_TO_HIDE_IN:
        report = replace(report, nmi_std=None, nmi_weighted=None)
    if report.skew is not None and sum(report.counts.values()) < _ENOUGH_TO_HIDE_IN:
        reason = "per_client=False withholds it where there are fewer than three clients"
        report = replace(report, skew=None, skew_band=None, skew_reason=reason)
    if scored == 1 and report.nmi is not None:
        reason = "only one client was scored, and per_client=False withholds its score"
        status = Status.NOT_MEASURABLE
        report = replace(report, status=status, reason=reason, nmi=None, band=None, layers=None)
    return report


def _withheld(names: Sequence[str]) -> tuple[str, ...]:
    return (WITHHELD,) * len(names)


def _layer_means(clients: Mapping[str, ClientScore]) -> dict[str, float | None] | None:
    by_layer: dict[str, list[float]] = {}
    for client in clients.values():
        for layer, value in (client.layers or {}).items():
            by_layer.setdefault(layer, []).extend([] if value is None else [value])
    return {layer: fmean(values) if values else None for layer, values in by_layer.items()} or None


def checked(score: ClientScore) -> ClientScore:
    """A score from outside the monitor, within the limits of the log."""
    try:
        if len(score.layers or ()) > _MOST_LAYERS:
            raise ValueError(f"it has more than {_MOST_LAYERS} layers")
        score = from_data(ClientScore, json.loads(to_line(score)))
    except (TypeError, ValueError) as error:
        return ClientScore(Status.INCOMPATIBLE, f"its score is not valid ({describe(error)})")
    is_long = score.reason and len(score.reason) > MAX_REASON
    return replace(score, reason=printable(score.reason or "")) if is_long else score
