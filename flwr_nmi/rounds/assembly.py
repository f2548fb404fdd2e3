"""Put a round's scores and findings together as its flat report."""

import math
from dataclasses import replace

from flwr_nmi.findings.cost import Cost
from flwr_nmi.findings.judging import RoundFindings
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import Alert, Check
from flwr_nmi.records.reports import ClientScore, RoundReport
from flwr_nmi.records.verdict import with_problems
from flwr_nmi.runtime.text import show_names
from flwr_nmi.tracker import News, Tracker


def assemble(scores: RoundReport, found: RoundFindings) -> RoundReport:
    """Return `scores`, which holds only what was measured, with all that was found."""
    quality = found.quality
    classes = quality.classes
    band = found.heterogeneity.statement
    report = replace(
        scores,
        clients={name: _client(name, score, found) for name, score in scores.clients.items()},
        band=band.band,
        band_reason=band.band_reason,
        band_change=found.heterogeneity.change,
        skew=band.skew,
        skew_interval=band.skew_interval,
        skew_band=band.skew_band,
        skew_bounds=band.skew_bounds,
        skew_reason=band.skew_reason,
        groups=found.groups.members,
        differences=found.differences,
        accuracy=quality.grade.accuracy if quality.grade else None,
        loss=quality.grade.loss if quality.grade else None,
        accuracy_reason=quality.why_not_their_model,
        figures=quality.figures,
        weak_classes=quality.weak_classes,
        served_worst=found.memories.evaluations.served_worst,
        unjudged=found.failure or found.behaviour.unjudged or found.run.unjudged,
        unchecked=found.run.unchecked,
        model_was_reset=found.restart.model_was_reset,
        calibration_seconds=found.calibration.seconds,
    )
    if classes:
        report = replace(
            report,
            balanced_accuracy=classes.balanced_accuracy,
            recall=tuple(None if math.isnan(value) else value for value in classes.recall.tolist()),
            class_samples=tuple(classes.samples.tolist()),
            auc=classes.auc,
            is_unbalanced=classes.is_unbalanced,
        )
    alerts = [_with_cost(alert, found.costs.get(alert.client or "")) for alert in found.news.alerts]
    alerts = _merge_new_inputs(alerts, found.tracker)
    run_first = sorted(alerts, key=lambda alert: alert.client is not None)
    news = replace(found.news, alerts=tuple(run_first))
    return with_news(report, found.tracker, news, found.behaviour.has_judged)


def with_news(
    report: RoundReport, tracker: Tracker, news: News, clients_are_judged: bool
) -> RoundReport:
    """Return the report with the open problems, and with what is new about them added."""
    report = with_problems(report, tracker.problems, clients_are_judged)
    recovered = dict.fromkeys([*report.recovered, *news.recovered])
    return replace(
        report,
        alerts=(*report.alerts, *news.alerts),
        recovered=tuple(name for name in recovered if name not in report.ongoing),
        departed=tuple(sorted({*report.departed, *news.departed})),
    )


def _client(name: str, score: ClientScore, found: RoundFindings) -> ClientScore:
    if found.peer_nmi:
        score = replace(score, peer_nmi=found.peer_nmi.get(name))
    if own := found.heterogeneity.clients.get(name):
        score = replace(score, band=own.band, skew=own.skew, label_mix=own.label_mix)
    return score


def _with_cost(alert: Alert, cost: Cost | None) -> Alert:
    if cost is None:
        return alert
    return replace(alert, cost=cost.accuracy, message=f"{alert.message} {cost.sentence}")


def _merge_new_inputs(alerts: list[Alert], tracker: Tracker) -> list[Alert]:
    """Give one alert for all the clients whose inputs change together, as after a release."""
    together = [alert for alert in alerts if alert.cause is Cause.OTHER_INPUTS]
    if len(together) < 2:
        return alerts
    names = sorted(alert.client or "" for alert in together)
    since = min(tracker.of_check(Check.BEHAVIOUR)[name].since for name in names)
    message = (
        f"{show_names(names)} changed in round {since}: their inputs seem to be of another kind "
        "than before, which the model has yet to learn."
    )
    others = [alert for alert in alerts if alert not in together]
    return [*others, replace(together[0], client=None, message=message)]
