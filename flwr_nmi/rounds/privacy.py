"""What a report may hold with `per_client=False`. A field that is not allowed here is dropped."""

from collections.abc import Mapping
from dataclasses import replace

from flwr_nmi.records.problems import Alert, AlertKind, Problem
from flwr_nmi.records.reports import WITHHELD, RoundReport
from flwr_nmi.records.statuses import Status

# These are about the whole round, and stay as they are. So their sentences must quote no figure
# of a client's unless `per_client` is on, and that includes a median, a ratio and a mean.
ALLOWED = (
    # The round and the run.
    "round", "status", "reason", "reference", "counts", "restarted", "model_was_reset",
    "time", "end", "seconds", "calibration_seconds", "not_recorded",
    # The heterogeneity.
    "band", "band_reason", "band_change", "band_is_of_features",
    "skew", "skew_interval", "skew_band", "skew_reason", "skew_bounds", "skew_is_lower_bound",
    "prediction_nmi", "nmi", "nmi_std", "nmi_weighted", "global_nmi", "layers", "watches_outputs",
    # The global model.
    "accuracy", "balanced_accuracy", "auc", "loss", "figures", "accuracy_reason",
    "recall", "class_samples", "weak_classes", "is_unbalanced", "damage", "damage_evidence",
    # The verdict.
    "health", "health_reason", "unjudged", "unchecked", "open_alerts", "run_faults",
    "quarantine_is_on", "quarantine_reason",
)  # fmt: skip
# These list clients, and keep only their length.
COUNTED = ("recovered", "departed", "quarantined", "returned")

_EVIDENCE_OF_A_DIFFERENCE = "shown by figures that per_client=False withholds"
_FEWEST_FOR_A_SPREAD = 3  # with two clients, a mean and a spread give both scores away
_FEWEST_FOR_A_MEAN = 2
_ALERTS = {
    AlertKind.CLIENT_CHANGED: "A client changed",
    AlertKind.CLIENT_OUTLIER: "A client stood apart from its peers",
    AlertKind.FEDERATION_SHIFTED: "Most clients moved at once",
    AlertKind.CLIENT_FAILED: "A client failed",
    AlertKind.CLIENT_UNDERSERVED: "The model failed a client",
    AlertKind.RUN_FAULT: "The run went wrong",
}


def withhold_clients(report: RoundReport, global_is_broken: bool = False) -> RoundReport:
    """Return the report without any name, or any figure from which one client's could be read."""
    public = RoundReport(
        **{name: getattr(report, name) for name in ALLOWED},
        **{name: _counted(getattr(report, name)) for name in COUNTED},  # type: ignore[arg-type]
        groups=tuple(map(_counted, report.groups)),
        alerts=tuple(_without_details(alert, report.round) for alert in report.alerts),
        problems=tuple(map(_unnamed, report.problems)),
        ongoing=_earliest(report.ongoing),
        underserved=_earliest(report.underserved),
        differences=dict.fromkeys(report.differences, _EVIDENCE_OF_A_DIFFERENCE),
    )
    reason_is_ours = global_is_broken or report.status is Status.NOT_MEASURABLE or not report.counts
    if report.reason and not reason_is_ours:
        public = replace(public, reason="no client could be scored; per_client=True says why")
    return _without_small_means(public, report.counts.get(Status.OK, 0) - len(report.scored_apart))


def _counted(names: tuple[str, ...]) -> tuple[str, ...]:
    return (WITHHELD,) * len(names)


def _earliest(rounds: Mapping[str, int]) -> dict[str, int]:
    return {WITHHELD: min(rounds.values())} if rounds else {}


def _without_details(alert: Alert, number: int) -> Alert:
    """Return an alert without any figure, as even a median is one client's.

    A fault of the run that has no cause quotes no client, and keeps its words.
    """
    if alert.kind is AlertKind.RUN_FAULT and alert.cause is None:
        return replace(alert, client=None)
    cause = alert.cause if alert.kind is AlertKind.RUN_FAULT and alert.client is None else None
    what = _ALERTS[alert.kind]
    if cause:
        what += f" ({cause})"
    message = f"{what} in round {number} (per_client=False withholds the rest)."
    return Alert(alert.kind, None, message, cause)


def _unnamed(problem: Problem) -> Problem:
    alert = _without_details(problem.alert, problem.since)
    is_of_the_run = problem.client is None
    return replace(
        problem,
        client=None if is_of_the_run else WITHHELD,
        check=problem.check if is_of_the_run else "",
        cause=alert.cause,
        message=alert.message,
        evidence=alert.evidence,
        classes=(),
    )


def _without_small_means(report: RoundReport, scored: int) -> RoundReport:
    """Drop what is computed from so few clients that it would give one away."""
    if scored < _FEWEST_FOR_A_SPREAD:
        report = replace(report, nmi_std=None, nmi_weighted=None)
    has_a_reading = report.band is not None or report.skew_interval is not None
    if has_a_reading and sum(report.counts.values()) < _FEWEST_FOR_A_SPREAD:
        reason = "per_client=False withholds it where there are fewer than three clients"
        report = replace(report, skew=None, skew_interval=None, skew_band=None, skew_reason=reason)
        report = replace(report, band=None, band_change=None, band_reason=reason)
    if scored < _FEWEST_FOR_A_MEAN:
        report = replace(report, prediction_nmi=None)
    if scored == 1 and report.nmi is not None:
        reason = "only one client was scored, and per_client=False withholds its score"
        status = Status.NOT_MEASURABLE
        report = replace(report, status=status, reason=reason, nmi=None, layers=None)
    return report
