"""`flwr-nmi check`: the verdict for a script."""

import time
from dataclasses import replace
from typing import Any

from flwr_nmi.log.reader import Log
from flwr_nmi.records.problems import Alert
from flwr_nmi.records.serialization import to_data
from flwr_nmi.records.statuses import Health, RunState
from flwr_nmi.views.clients import client_histories
from flwr_nmi.views.phrases import read_time
from flwr_nmi.views.verdict import Verdict, give_verdict

_OF_THE_LAST_ROUND = (
    *("band", "band_reason", "prediction_nmi", "skew", "skew_interval"),
    *("round", "time", "accuracy", "balanced_accuracy", "auc", "accuracy_reason"),
    *("run_faults", "unchecked", "figures"),
)


def check_run(log: Log, max_age: float | None) -> tuple[Verdict, dict[str, Any]]:
    """Return the verdict, and the same with the run's figures as JSON-ready data."""
    histories = client_histories(log.rounds)
    verdict = give_verdict(log, histories)
    last = next(reversed(log.rounds), None)
    age = _age(log)
    end = last.end if last else None
    if max_age is not None and age > max_age and not (end and end.state is RunState.FINISHED):
        silence = f"the run has not finished, and has logged no round for {age:,.0f} s"
        if verdict.health is Health.NEEDS_ATTENTION:
            silence += f"; {verdict.reason}"
        verdict = replace(verdict, health=Health.NEEDS_ATTENTION, reason=silence)
    return verdict, to_data(
        {
            "health": verdict.health,
            "reason": verdict.reason,
            "state": end.state if end else "unfinished",
            "age_seconds": round(age, 1),
            **{name: getattr(last, name, None) for name in _OF_THE_LAST_ROUND},
            "clients": {history.name: history.trouble for history in histories if history.trouble},
            "alerts": _open_alerts(log),
            "log": str(log.path.resolve()),
        }
    )


def _open_alerts(log: Log) -> list[Alert]:
    """Return for each confirmed problem, the alert that last told of it."""
    told = {(a.client, a.kind, a.cause): a for report in log.rounds for a in report.alerts}
    problems = (p for report in log.rounds[-1:] for p in report.problems if p.confirmed)
    return [told.get((p.client, p.kind, p.cause), p.alert) for p in problems]


def _age(log: Log) -> float:
    """Seconds since the last round. A log that holds no time goes by its file's."""
    logged = read_time(log.rounds[-1].time) if log.rounds else None
    return time.time() - (logged.timestamp() if logged else log.path.stat().st_mtime)
