"""A log as one row a client and round: CSV, or a pandas DataFrame."""

import csv
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from flwr_nmi.log.reader import Log, load_and_warn
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.runtime.text import printable, show_name
from flwr_nmi.views.experiments import run_names
from flwr_nmi.views.phrases import evidence_text

if TYPE_CHECKING:
    import pandas

LogPath = str | os.PathLike[str]

# The first release's columns keep their places, and later ones follow them.
_FIRST_SIGNALS = ("ami", "cka", "update_norm", "output_shift", "reversal")
_FIRST_FIELDS = ("status", "nmi", "band", *_FIRST_SIGNALS, "num_examples", "reason")
_LATER_FIELDS = tuple(signal.name for signal in SIGNALS if signal.name not in _FIRST_FIELDS)
_LATER_FIELDS += ("skew",)
_LATER_ROUND_FIELDS = ("accuracy", "loss", "skew", "skew_band", "health", "health_reason")
_LATER_COLUMNS = (
    *_LATER_FIELDS,
    *("label_mix", "group", "cause", "classes", "cost", "alert_since", "recovered", "quarantined"),
    *(f"round_{field}" for field in _LATER_ROUND_FIELDS),
)
_OUTCOME_COLUMNS = (
    *("round_balanced_accuracy", "round_auc", "round_recall", "round_accuracy_reason"),
    *("round_time", "run_end", "run_faults", "round_skew_reason", "round_differences"),
    "evidence",
)
_MOST_OWN_COLUMNS = 64
_ROUND_COLUMNS = ("round_status", "round_nmi", "round_band", "calibrated_band")

# Where a cell could start a formula, in spreadsheets that split on semicolons too.
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])')


def to_dataframe(
    log: LogPath | Iterable[LogPath] | Iterable[RoundReport],
) -> "pandas.DataFrame":
    """A log's path, a list of paths or a monitor's `history`, with the columns of the CSV."""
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
    return pandas.DataFrame(rows, columns=header)


def write_csv(rows: Iterable[Sequence[Any]], file: TextIO) -> None:
    """Text that a spreadsheet would run as a formula gains a leading apostrophe."""
    cells = ((_as_text(cell) if isinstance(cell, str) else cell for cell in row) for row in rows)
    csv.writer(file, lineterminator="\n").writerows(cells)


def log_rows(logs: Sequence[Log], shows_names: bool = False) -> Iterator[list[Any]]:
    """The header, then the rows. The tags come last, and with several logs the run's name."""
    rounds = [report for log in logs for report in log.rounds]
    layers = list(dict.fromkeys(layer for report in rounds for layer in report.layers or ()))
    trained = _most_sent(score.metrics or {} for r in rounds for score in r.clients.values())
    evaluated = _most_sent(figures for r in rounds for figures in r.evaluations.values())
    of_the_task = _most_sent(report.figures for report in rounds)
    header = [
        *("round", "client", *_FIRST_FIELDS, *(f"nmi[{layer}]" for layer in layers), "alerts"),
        *(*_ROUND_COLUMNS, *_LATER_COLUMNS, *_OUTCOME_COLUMNS),
        *(*(f"train[{name}]" for name in trained), *(f"evaluate[{name}]" for name in evaluated)),
        *(f"round_{name}" for name in of_the_task),
        *["run"] * (len(logs) > 1),
    ]
    tags = list(dict.fromkeys(name for log in logs for name in log.tags))
    yield [*header, *(f"tag[{name}]" if name in header else name for name in tags)]
    for log, name in zip(logs, run_names(logs), strict=True):
        of_the_run = [*[name] * (len(logs) > 1), *(_tag_cell(log.tags.get(tag)) for tag in tags)]
        for number, client, *rest in _rows(log.rounds, layers, trained, evaluated, of_the_task):
            yield [
                number,
                show_name(client) if client and shows_names else client,
                *rest,
                *of_the_run,
            ]


def _tag_cell(value: object) -> object:
    return value if value is None or isinstance(value, int | float) else str(value)


def _rows(
    rounds: Sequence[RoundReport],
    layers: Sequence[str],
    trained: Sequence[str],
    evaluated: Sequence[str],
    of_the_task: Sequence[str],
) -> Iterator[list[Any]]:
    """A round that names no client gets one row without one."""
    for report in rounds:
        shared = (report.status, report.nmi, report.band, report.calibrated_band)
        about_round = [getattr(report, field) for field in _LATER_ROUND_FIELDS]
        groups = report.group_numbers()
        outcome = _outcome_cells(report)
        names: list[Any] = [*{**report.clients, **report.evaluations}] or [None]
        for name in names:
            cells: list[Any] = [name] + [None] * (len(_FIRST_FIELDS) + len(layers))
            later: list[Any] = [None] * (len(_LATER_COLUMNS) - len(about_round))
            if score := report.clients.get(name):
                cells = [name, *(getattr(score, field) for field in _FIRST_FIELDS)]
                cells += [(score.layers or {}).get(layer) for layer in layers]
                later = _later_cells(report, name, groups.get(name))
            raised = [alert for alert in report.alerts if alert.client in (name, None)]
            alerts = " ".join(alert.kind for alert in raised) or None
            evidence = "; ".join(filter(None, map(evidence_text, raised))) or None
            sent = [*map(((score and score.metrics) or {}).get, trained)]
            sent += map(report.evaluations.get(name, {}).get, evaluated)
            sent += map(report.figures.get, of_the_task)
            row = (
                report.round,
                *cells,
                alerts,
                *shared,
                *later,
                *about_round,
                *outcome,
                evidence,
                *sent,
            )
            yield [str(cell) if isinstance(cell, str) else cell for cell in row]


def _most_sent(replies: Iterable[Mapping[str, float]]) -> list[str]:
    """The clients choose these names, so they must not be able to make the table any width."""
    counts = Counter(name for figures in replies for name in figures)
    return [name for name, _ in counts.most_common(_MOST_OWN_COLUMNS)]


def _outcome_cells(report: RoundReport) -> list[Any]:
    recall = report.recall and " ".join("-" if r is None else f"{r:.4f}" for r in report.recall)
    figures = report.balanced_accuracy, report.auc, recall, report.accuracy_reason
    return [
        *figures,
        report.time,
        report.end and report.end.state,
        " ".join(report.run_faults) or None,
        report.skew_reason,
        " ".join(report.differences) or None,
    ]


def _later_cells(report: RoundReport, name: str, group: int | None) -> list[Any]:
    score = report.clients[name]
    alert = next((alert for alert in report.alerts if alert.client == name), None)
    classes = alert and " ".join(f"{old}>{new}" for old, new in alert.classes)
    return [
        *(getattr(score, field) for field in _LATER_FIELDS),
        score.label_mix and " ".join(f"{share:.4f}" for share in score.label_mix),
        group,
        *((alert.cause, classes or None, alert.cost) if alert else (None, None, None)),
        report.ongoing.get(name),
        name in report.recovered if report.health else None,
        name in report.quarantined if report.quarantine_is_on else None,
    ]


@lru_cache(maxsize=4_096)
def _as_text(cell: str) -> str:
    return _FORMULA.sub("'", printable(cell))
