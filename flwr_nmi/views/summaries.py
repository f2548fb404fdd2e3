"""Sum each group of runs up, as the mean and standard deviation of their last rounds."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from statistics import fmean, stdev
from typing import Any

from flwr_nmi.log.contents import Log
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.records.statuses import Health
from flwr_nmi.runtime.text import printable, show_name
from flwr_nmi.views.grouping import Experiment, Key
from flwr_nmi.views.phrases import band_cell
from flwr_nmi.views.tables import Table

Groups = Mapping[Key, Sequence[Log]]

# Each column's figure in a round, and its format.
_FIGURES: dict[str, tuple[Callable[[RoundReport], float | None], str]] = {
    "label skew": (lambda last: last.skew, ".2f"),
    "NMI on predictions": (lambda last: last.prediction_nmi, ".2f"),
    "NMI on features": (lambda last: last.nmi, ".2f"),
    "accuracy": (lambda last: last.accuracy, ".3f"),
    "balanced accuracy": (
        lambda last: last.balanced_accuracy if last.is_unbalanced else None,
        ".3f",
    ),
    "loss": (lambda last: last.loss if last.accuracy is None else None, ".3g"),
    "R²": (lambda last: last.figures.get("r2"), ".3f"),
    "Dice": (lambda last: last.figures.get("dice"), ".3f"),
    "perplexity": (lambda last: last.figures.get("perplexity"), ".3g"),
}
_OF_THE_DATA = ("heterogeneity", "label skew", "NMI on predictions", "NMI on features")
_CSV_KEYS = {"NMI on predictions": "prediction_nmi", "NMI on features": "nmi", "R²": "r2"}
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~!$]")


@dataclass(frozen=True)
class Spread:
    """A figure's mean over runs, and its sample standard deviation if there are several."""

    mean: float
    deviation: float | None
    runs: int

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "Spread | None":
        known = [value for value in values if value is not None]
        if not known:
            return None
        return cls(fmean(known), stdev(known) if len(known) > 1 else None, len(known))


def text_table(experiment: Experiment) -> Table:
    """Return a row of text for each group of runs."""
    groups = experiment.groups
    spreads = _spreads(groups)
    rows = []
    for key, logs in groups.items():
        cells = (
            _shown(column[key], _FIGURES[name][1], len(logs)) for name, column in spreads.items()
        )
        rows.append([*key, str(len(logs)), _bands(logs) or "-", *cells, *map(str, _verdicts(logs))])
    columns = [*map(show_name, experiment.factors), "runs", "heterogeneity", *spreads]
    columns += ["need attention", "cannot tell"]
    title = "Mean ± standard deviation, in each run's last round"
    return Table(title, columns, rows)


def in_two(table: Table, factors: int) -> tuple[Table, Table]:
    """Split a `text_table` to fit a terminal: one part is of the data, and one of the model."""
    of_the_data = [place for place, name in enumerate(table.columns) if name in _OF_THE_DATA]
    of_the_model = [place for place in range(len(table.columns)) if place not in of_the_data]

    def part(title: str, places: Sequence[int], notes: Sequence[str]) -> Table:
        columns, *rows = ([row[place] for place in places] for row in (table.columns, *table.rows))
        return Table(f"{title}. {table.title}", columns, rows, notes)

    return (
        part("The clients' data", [*range(factors), *of_the_data], ()),
        part("The model", of_the_model, table.notes),
    )


def number_table(experiment: Experiment) -> list[list[Any]]:
    """Return a header and a row for each group of runs, with a column for each number."""
    groups = experiment.groups
    spreads = _spreads(groups)
    keys = (_CSV_KEYS.get(name, name.lower().replace(" ", "_")) for name in spreads)
    names = (f"{key}_{part}" for key in keys for part in ("mean", "std", "runs"))
    rows: list[list[Any]] = [
        [*experiment.factors, "runs", "band", *names, "need_attention", "cannot_tell"]
    ]
    for key, logs in groups.items():
        cells: list[float | None] = []
        for column in spreads.values():
            spread = column[key]
            cells += astuple(spread) if spread else (None, None, 0)
        rows.append([*key, len(logs), _bands(logs), *cells, *_verdicts(logs)])
    return rows


def markdown(table: Table) -> str:
    """Return the table, and each of its notes as a paragraph."""
    header, *body = ([_as_markdown(cell) for cell in row] for row in (table.columns, *table.rows))
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)]
    return "\n\n".join(["\n".join(lines), *map(_as_markdown, table.notes)])


def _as_markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", text)


def caveats(logs: Sequence[Log]) -> Iterator[str]:
    """Yield what would make a mean mislead."""
    ends = sorted({log.rounds[-1].round if log.rounds else 0 for log in logs})
    if len(ends) > 1:
        yield f"the runs end in rounds {ends[0]} to {ends[-1]}, and each one's last round is taken."
    lasts = [log.rounds[-1] for log in logs if log.rounds]
    if reason := next(filter(None, (report.accuracy_reason for report in lasts)), None):
        yield printable(f"some runs' accuracy misleads: {reason}.")
    if any(report.band_is_of_features for report in lasts):
        yield "some runs have the old kind of band, which understates heterogeneity."
    if len({report.watches_outputs for report in lasts}) > 1:
        yield "some runs' NMI is of the outputs, and others' of a hidden layer."
    if doubted := sum(bool(report.skew_band and report.skew_reason) for report in lasts):
        yield f"the label skew comes with a doubt in {doubted:,} of {len(logs):,} runs."


def _bands(logs: Sequence[Log]) -> str | None:
    """Return the band of the runs' last rounds or, if they differ, how many runs have each."""
    lasts = [log.rounds[-1] for log in logs if log.rounds and log.rounds[-1].band]
    lasts.sort(key=lambda report: report.band.level if report.band else 0)
    counts = Counter(map(band_cell, lasts))
    if list(counts.values()) == [len(logs)]:
        return next(iter(counts))
    return ", ".join(f"{count:,} {band}" for band, count in counts.items()) or None


def _spreads(groups: Groups) -> dict[str, dict[tuple[str, ...], Spread | None]]:
    """Return each figure that any run has, in each run's last round."""
    columns = {
        name: {
            key: Spread.of([figure(log.rounds[-1]) for log in logs if log.rounds])
            for key, logs in groups.items()
        }
        for name, (figure, _) in _FIGURES.items()
    }
    return {name: column for name, column in columns.items() if any(column.values())}


def _shown(spread: Spread | None, style: str, runs: int) -> str:
    if spread is None:
        return "-"
    deviation = "" if spread.deviation is None else f" ± {spread.deviation:{style}}"
    count = f" ({spread.runs} of {runs})" if spread.runs < runs else ""
    return f"{spread.mean:{style}}{deviation}{count}"


def _verdicts(logs: Sequence[Log]) -> tuple[int, int]:
    """Return how many runs need attention, and of how many it cannot be told."""
    found = [health for health, _ in map(Log.health, logs)]
    return found.count(Health.NEEDS_ATTENTION), found.count(Health.CANNOT_TELL)
