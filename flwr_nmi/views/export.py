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
from flwr_nmi.records.reports import RoundReport, Status
from flwr_nmi.runtime.text import printable, show_name
from flwr_nmi.views.experiments import run_names
from flwr_nmi.views.phrases import evidence_text

if TYPE_CHECKING:
    import pandas

LogPath = str | os.PathLike[str]

_FIRST_SIGNALS = ("ami", "cka", "update_norm", "output_shift", "reversal")
_FIRST_FIELDS = ("status", "nmi", "band", *_FIRST_SIGNALS, "num_examples", "reason")
_LATER_FIELDS = (*(signal.name for signal in SIGNALS if signal.name not in _FIRST_FIELDS), "skew")
_ROUND_FIELDS = ("accuracy", "loss", "skew", "skew_band", "health", "health_reason")
_MOST_OWN_COLUMNS = 64

# Where a cell could start a formula, in spreadsheets that split on semicolons too.
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])')


def to_dataframe(
    log: LogPath | Iterable[LogPath] | Iterable[RoundReport],
) -> "pandas.DataFrame":
    """Return a log's path, a list of paths or a monitor's `history`, with the columns of
    the CSV.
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
    """Text that a spreadsheet would run as a formula gains a leading apostrophe."""
    cells = ((_as_text(cell) if isinstance(cell, str) else cell for cell in row) for row in rows)
    csv.writer(file, lineterminator="\n").writerows(cells)


def log_rows(logs: Sequence[Log], shows_names: bool = False) -> Iterator[list[Any]]:
    """Yield the header, then the rows. The tags come last, and with several logs the run's name."""
    rounds = [report for log in logs for report in log.rounds]
    layers = list(dict.fromkeys(layer for report in rounds for layer in report.layers or ()))
    own = {
        "train[{}]": _most_sent(s.metrics or {} for r in rounds for s in r.clients.values()),
        "evaluate[{}]": _most_sent(each for r in rounds for each in r.evaluations.values()),
        "round_{}": _most_sent(report.figures for report in rounds),
    }
    header = [*next(_rows(RoundReport(0, Status.OK), layers))]
    header += [pattern.format(name) for pattern, names in own.items() for name in names]
    header += ["run"] * (len(logs) > 1)
    tags = list(dict.fromkeys(name for log in logs for name in log.tags))
    yield [*header, *(f"tag[{name}]" if name in header else name for name in tags)]
    for log, run in zip(logs, run_names(logs), strict=True):
        of_the_run = [*[run] * (len(logs) > 1), *map(log.tags.get, tags)]
        for report in log.rounds:
            for cells in _rows(report, layers):
                name = cells["client"]
                cells["client"] = show_name(name) if name and shows_names else name
                trained = getattr(report.clients.get(name), "metrics", None) or {}
                sent = trained, report.evaluations.get(name, {}), report.figures
                figures = (
                    s.get(k) for s, keys in zip(sent, own.values(), strict=True) for k in keys
                )
                yield [*cells.values(), *figures, *of_the_run]


def _rows(report: RoundReport, layers: Sequence[str]) -> Iterator[dict[str, Any]]:
    """A round that names no client gets one row without one."""
    groups = report.group_numbers()
    first = _of_the_round(report, "status", "nmi", "band")
    last = {
        **_of_the_round(report, *_ROUND_FIELDS, "balanced_accuracy", "auc"),
        "round_recall": _listed(report.recall),
        **_of_the_round(report, "accuracy_reason", "time"),
        "run_end": report.end and report.end.state,
        "run_faults": " ".join(report.run_faults) or None,
        "round_skew_low": report.skew_interval and report.skew_interval[0],
        "round_skew_high": report.skew_interval and report.skew_interval[1],
        "round_skew_reason": report.skew_reason,
        "round_differences": " ".join(report.differences) or None,
    }
    names: list[Any] = [*{**report.clients, **report.evaluations}] or [None]
    for name in names:
        score = report.clients.get(name)
        raised = [alert for alert in report.alerts if alert.client in (name, None)]
        alert = next((alert for alert in raised if score and alert.client == name), None)
        by_layer = (score and score.layers) or {}
        is_screened = score and report.quarantine_is_on
        yield {
            "round": report.round,
            "client": name,
            **{field: getattr(score, field, None) for field in _FIRST_FIELDS},
            **{f"nmi[{layer}]": by_layer.get(layer) for layer in layers},
            "alerts": " ".join(alert.kind for alert in raised) or None,
            **first,
            **_of_the_round(report, "band_reason", "prediction_nmi"),
            **{field: getattr(score, field, None) for field in _LATER_FIELDS},
            "label_mix": score and _listed(score.label_mix),
            "group": score and groups.get(name),
            "cause": alert and alert.cause,
            "classes": alert and (" ".join(f"{old}>{new}" for old, new in alert.classes) or None),
            "cost": alert and alert.cost,
            "alert_since": score and report.ongoing.get(name),
            "recovered": name in report.recovered if score and report.health else None,
            "quarantined": name in report.quarantined if is_screened else None,
            **last,
            "evidence": "; ".join(filter(None, map(evidence_text, raised))) or None,
        }


def _of_the_round(report: RoundReport, *fields: str) -> dict[str, Any]:
    return {f"round_{field}": getattr(report, field) for field in fields}


def _listed(shares: Sequence[float | None] | None) -> str | None:
    return " ".join("-" if share is None else f"{share:.4f}" for share in shares or ()) or None


def _most_sent(replies: Iterable[Mapping[str, float]]) -> list[str]:
    """The clients choose these names, so they must not be able to make the table any width."""
    counts = Counter(name for figures in replies for name in figures)
    return [name for name, _ in counts.most_common(_MOST_OWN_COLUMNS)]


@lru_cache(maxsize=4_096)
def _as_text(cell: str) -> str:
    return _FORMULA.sub("'", printable(cell))
