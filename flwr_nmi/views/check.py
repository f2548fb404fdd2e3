"""`flwr-nmi check`: the verdict for a script."""

from typing import Any

from flwr_nmi.log.contents import Log
from flwr_nmi.records.problems import Alert
from flwr_nmi.records.serialization import to_data
from flwr_nmi.views.clients import client_histories
from flwr_nmi.views.verdict import Verdict, give_verdict

_OF_THE_LAST_ROUND = (
    "round", "time", "band", "band_reason", "prediction_nmi", "skew", "skew_interval",
    "accuracy", "balanced_accuracy", "auc", "figures", "accuracy_reason", "run_faults", "unchecked",
)  # fmt: skip


def check_run(log: Log, max_age: float | None) -> tuple[Verdict, dict[str, Any]]:
    """Return the verdict, and the same with the run's figures as JSON-ready data."""
    histories = client_histories(log.rounds)
    verdict = give_verdict(log, histories, max_age=max_age)
    last = log.rounds[-1] if log.rounds else None
    end = last.end if last else None
    return verdict, to_data(
        {
            "health": verdict.health,
            "reason": verdict.reason,
            "state": end.state if end else "unfinished",
            "age_seconds": round(log.age_seconds, 1),
            **{name: getattr(last, name, None) for name in _OF_THE_LAST_ROUND},
            "clients": {history.name: history.trouble for history in histories if history.trouble},
            "alerts": _open_alerts(log),
            "log": str(log.path.resolve()),
        }
    )


def _open_alerts(log: Log) -> list[Alert]:
    """Return, for each confirmed problem, the alert that last told of it."""
    if not log.rounds:
        return []
    alerts = (alert for report in log.rounds for alert in report.alerts)
    latest = {(alert.client, alert.kind, alert.cause): alert for alert in alerts}
    return [
        latest.get((problem.client, problem.kind, problem.cause), problem.alert)
        for problem in log.rounds[-1].problems
        if problem.confirmed
    ]
