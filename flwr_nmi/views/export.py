"""A log as one row a client and round: CSV, or a pandas DataFrame."""

import csv
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from flwr_nmi.log.contents import Log
from flwr_nmi.log.reader import load_and_warn
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.records.statuses import Status
from flwr_nmi.runtime.text import printable, show_name
from flwr_nmi.views.experiments import run_names
from flwr_nmi.views.phrases import evidence_text

if TYPE_CHECKING:
    import pandas

LogPath = str | os.PathLike[str]

_SIGNAL_FIELDS = [signal.name for signal in SIGNALS]
_CLIENT_FIELDS = ("status", "reason", "band", "skew", "num_examples", *_SIGNAL_FIELDS)
_ROUND_FIELDS = (
    "status", "time", "health", "health_reason",
    "band", "band_reason", "skew", "skew_band", "skew_reason", "prediction_nmi", "nmi",
    "accuracy", "balanced_accuracy", "auc", "loss", "accuracy_reason",
)  # fmt: skip
_MOST_OWN_COLUMNS = 64

# Where a cell could start a formula, in spreadsheets that split on semicolons too.
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])')


def to_dataframe(
    log: LogPath | Iterable[LogPath] | Iterable[RoundReport],
) -> "pandas.DataFrame":
    """Make a table with one row a client and round.

    Parameters
    ----------
    log : path, list of paths, or list of RoundReport
        One log, several, or a monitor's `history`.

    Returns
    -------
    pandas.DataFrame
        It has the columns of `flwr-nmi export`.

    Raises
    ------
    LogError
        If a log cannot be read.
    ImportError
        If pandas is not installed.
    """
    try:
        import pandas
    except ImportError as error:
        raise ImportError("to_dataframe needs pandas; run: pip install pandas") from error
    items: list[Any] = [log] if isinstance(log, str | os.PathLike) else list(log)
    if all(isinstance(item, RoundReport) for item in items):
        logs = [Log(Path(), {}, items)]
    else:
        logs = [load_and_warn(path) for path in items]
    header, *rows = log_rows(logs)
    # A band or a status becomes plain text, so that a saved frame opens without this package.
    plain = [[str(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    return pandas.DataFrame(plain, columns=header)


def write_csv(rows: Iterable[Sequence[Any]], file: TextIO) -> None:
    """Write rows as CSV. Text that a spreadsheet would run gains a leading apostrophe."""
    cells = ((_as_text(cell) if isinstance(cell, str) else cell for cell in row) for row in rows)
    csv.writer(file, lineterminator="\n").writerows(cells)


def log_rows(logs: Sequence[Log], shows_names: bool = False) -> Iterator[list[Any]]:
    """Yield the header, then the rows. The tags come last, and with several logs the run's name."""
    rounds = [report for log in logs for report in log.rounds]
    layers = list(dict.fromkeys(layer for report in rounds for layer in report.layers or ()))
    scores = (score for report in rounds for score in report.clients.values())
    of_training = _most_sent(score.metrics or {} for score in scores)
    of_evaluation = _most_sent(each for report in rounds for each in report.evaluations.values())
    of_the_model = _most_sent(report.figures for report in rounds)
    header = [*next(_rows(RoundReport(0, Status.OK), layers))]
    header += [f"train[{name}]" for name in of_training]
    header += [f"evaluate[{name}]" for name in of_evaluation]
    header += [f"round_{name}" for name in of_the_model]
    if len(logs) > 1:
        header.append("run")
    tags = list(dict.fromkeys(name for log in logs for name in log.tags))
    yield [*header, *(f"tag[{name}]" if name in header else name for name in tags)]
    for log, run in zip(logs, run_names(logs), strict=True):
        of_the_run = [log.tags.get(name) for name in tags]
        if len(logs) > 1:
            of_the_run.insert(0, run)
        for report in log.rounds:
            for cells in _rows(report, layers):
                name = cells["client"]
                if name and shows_names:
                    cells["client"] = show_name(name)
                trained = getattr(report.clients.get(name), "metrics", None) or {}
                yield [
                    *cells.values(),
                    *map(trained.get, of_training),
                    *map(report.evaluations.get(name, {}).get, of_evaluation),
                    *map(report.figures.get, of_the_model),
                    *of_the_run,
                ]


def _rows(report: RoundReport, layers: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield each client's cells. A round that names no client gets one row without one."""
    groups = report.group_numbers()
    of_the_round = _round_cells(report)
    names: list[Any] = [*{**report.clients, **report.evaluations}] or [None]
    for name in names:
        score = report.clients.get(name)
        by_layer = (score and score.layers) or {}
        yield {
            "round": report.round,
            "client": name,
            **{field: getattr(score, field, None) for field in _CLIENT_FIELDS},
            **{f"nmi[{layer}]": by_layer.get(layer) for layer in layers},
            "label_mix": score and _listed(score.label_mix),
            "group": score and groups.get(name),
            **_alert_cells(report, name),
            **of_the_round,
        }


def _alert_cells(report: RoundReport, name: str) -> dict[str, Any]:
    took_part = name in report.clients
    raised = [alert for alert in report.alerts if alert.client in (name, None)]
    own = next((alert for alert in raised if took_part and alert.client == name), None)
    is_screened = took_part and report.quarantine_is_on
    has_recovered = name in report.recovered
    knows_of_recovery = took_part and (has_recovered or not report.not_recorded)
    return {
        "alerts": " ".join(alert.kind for alert in raised) or None,
        "evidence": "; ".join(filter(None, map(evidence_text, raised))) or None,
        "cause": own and own.cause,
        "classes": own and (" ".join(f"{old}>{new}" for old, new in own.classes) or None),
        "cost": own and own.cost,
        "alert_since": report.ongoing.get(name) if took_part else None,
        "recovered": has_recovered if knows_of_recovery else None,
        "quarantined": name in report.quarantined if is_screened else None,
    }


def _round_cells(report: RoundReport) -> dict[str, Any]:
    low, high = report.skew_interval or (None, None)
    return {
        **{f"round_{field}": getattr(report, field) for field in _ROUND_FIELDS},
        "round_recall": _listed(report.recall),
        "round_skew_low": low,
        "round_skew_high": high,
        "round_differences": " ".join(report.differences) or None,
        "run_faults": " ".join(report.run_faults) or None,
        "run_end": report.end and report.end.state,
    }


def _listed(shares: Sequence[float | None] | None) -> str | None:
    return " ".join("-" if share is None else f"{share:.4f}" for share in shares or ()) or None


def _most_sent(replies: Iterable[Mapping[str, float]]) -> list[str]:
    """Return the commonest names of figures.

    The clients choose these names, so they must not be able to make the table any width.
    """
    counts = Counter(name for figures in replies for name in figures)
    return [name for name, _ in counts.most_common(_MOST_OWN_COLUMNS)]


@lru_cache(maxsize=4_096)
def _as_text(cell: str) -> str:
    return _FORMULA.sub("'", printable(cell))
