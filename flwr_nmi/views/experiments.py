"""Set runs side by side: how they differ, and their mean and standard deviation by tag."""

import difflib
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from statistics import fmean, stdev
from typing import Any

from flwr_nmi.log.reader import Log, LogError
from flwr_nmi.records.reports import Health, RoundReport
from flwr_nmi.runtime.text import printable, show_name
from flwr_nmi.views.phrases import band_cell
from flwr_nmi.views.tables import Table

_COSMETIC = ("class_names", "label_mix", "speedups")
NO_VALUE = "(none)"

Groups = Mapping[tuple[str, ...], Sequence[Log]]

# Each column's figure in a round, and its format.
_FIGURES: dict[str, tuple[Callable[[RoundReport], float | None], str]] = {
    "label skew": (lambda r: r.skew, ".2f"),
    "NMI on predictions": (lambda r: r.prediction_nmi, ".2f"),
    "NMI on features": (lambda r: r.nmi, ".2f"),
    "accuracy": (lambda r: r.accuracy, ".3f"),
    "balanced accuracy": (lambda r: r.balanced_accuracy if r.is_unbalanced else None, ".3f"),
    "loss": (lambda r: r.loss if r.accuracy is None else None, ".3g"),
    "R²": (lambda r: r.figures.get("r2"), ".3f"),
    "Dice": (lambda r: r.figures.get("dice"), ".3f"),
    "perplexity": (lambda r: r.figures.get("perplexity"), ".3g"),
}
_CSV_KEYS = {"NMI on predictions": "prediction_nmi", "NMI on features": "nmi", "R²": "r2"}
_OF_THE_MODEL = ("R²", "Dice", "perplexity", "balanced accuracy", "accuracy", "loss")  # best first
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~!$]")


def run_names(logs: Sequence[Log]) -> list[str]:
    """The tags that tell the runs apart, else their folders' names, or else the files' names."""
    paths = [log.path.resolve() for log in logs]
    keys = _tags_that_differ(logs)
    tags = [", ".join(f"{key} {log.tags[key]}" for key in keys if key in log.tags) for log in logs]
    for names in (tags, [path.parent.name for path in paths], [path.stem for path in paths]):
        if len(set(names) - {""}) == len(logs):
            return names
    return [f"{number}: {path.stem}" for number, path in enumerate(paths, start=1)]


def scoring_of(log: Log) -> dict[str, Any]:
    """The settings as they took effect: quarantine and `nmi_mod` override the reference."""
    return log.settings | {"reference": log.reference}


def experiment_of(log: Log) -> dict[str, Any]:
    """What a user varies on purpose."""
    is_on = any(report.quarantine_is_on for report in log.rounds)
    return {"quarantine": "on" if is_on else "off"} | log.tags | log.strategy_options


def contrast(logs: Sequence[Log]) -> str | None:
    """What sets the runs apart, for which they are compared."""
    listed = _that_differ([experiment_of(log) for log in logs])
    return printable(f"The runs differ in {listed}.", 1_000) if listed else None


def differences(logs: Sequence[Log]) -> list[str]:
    """A sentence for each way in which the runs' scores are not comparable."""
    sentences = []
    if _distinct([log.header["data"].get("fingerprint") for log in logs])[1:]:
        sentences.append("the runs used different public data, so their scores do not compare.")
    settings = [{k: v for k, v in scoring_of(log).items() if k not in _COSMETIC} for log in logs]
    for log, each in zip(logs, settings, strict=True):
        if experiment_of(log)["quarantine"] == "on":  # that is no setting, and `contrast` names it
            each.pop("reference")
    if listed := _that_differ(settings):
        sentences.append(printable(f"the runs' settings differ: {listed}."))
    return sentences


def _that_differ(runs: Sequence[Mapping[str, Any]]) -> str:
    """A run that lacks a key, as a log that is older than a setting does, says nothing of it."""
    keys = dict.fromkeys(key for run in runs for key in run)
    values = {key: _distinct([run[key] for run in runs if key in run]) for key in keys}
    return ", ".join(f"{key} ({' / '.join(found)})" for key, found in values.items() if found[1:])


def show_setting(value: object) -> str:
    """Equal numbers read the same, so that 1 and 1.0 are one setting."""
    if isinstance(value, list):
        return ", ".join(map(show_setting, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _distinct(values: Sequence[object]) -> list[str]:
    return list(dict.fromkeys(map(show_setting, values)))


@dataclass(frozen=True)
class Spread:
    """The sample standard deviation, which one run does not have."""

    mean: float
    deviation: float | None
    runs: int

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "Spread | None":
        known = [value for value in values if value is not None]
        if not known:
            return None
        return cls(fmean(known), stdev(known) if len(known) > 1 else None, len(known))


def group_runs(logs: Sequence[Log], by: Sequence[str]) -> Groups:
    """By their values of these tags, with numbers in rising order."""
    known = list(dict.fromkeys(name for log in logs for name in log.tags))
    for name in (name for name in by if name not in known):
        closest = ", ".join(map(show_name, difflib.get_close_matches(name, known, cutoff=0)))
        hint = f"closest: {closest}" if known else "pass tags={...} to DriftMonitor"
        raise LogError(f'no run has the tag "{show_name(name)}"; {hint}')
    groups: dict[tuple[str, ...], list[Log]] = {}
    for log in sorted(logs, key=lambda log: [_order(log.tags.get(name)) for name in by]):
        values = tuple(show_name(show_setting(log.tags.get(name, NO_VALUE))) for name in by)
        groups.setdefault(values, []).append(log)
    return groups


def repeated_tags(logs: Sequence[Log]) -> list[str]:
    """The tags that tell experiments apart, if some were repeated with another "seed"."""
    by = [name for name in _tags_that_differ(logs) if name != "seed"]
    repeats = {tuple(show_setting(log.tags.get(name)) for name in (*by, "seed")) for log in logs}
    differ_by_seed = len(repeats) == len(logs) and all("seed" in log.tags for log in logs)
    return by if by and differ_by_seed and len(group_runs(logs, by)) < len(logs) else []


def _tags_that_differ(logs: Sequence[Log]) -> list[str]:
    names = dict.fromkeys(name for log in logs for name in log.tags)
    return [name for name in names if _distinct([log.tags.get(name) for log in logs])[1:]]


def _order(value: Any) -> tuple[bool, float, str]:
    return (False, value, "") if isinstance(value, int | float) else (True, 0, str(value))


def text_table(groups: Groups, by: Sequence[str]) -> Table:
    spreads, rows = _spreads(groups), []
    for key, logs in groups.items():
        cells = (_shown(column[key], _FIGURES[n][1], len(logs)) for n, column in spreads.items())
        rows.append([*key, str(len(logs)), _bands(logs) or "-", *cells, *map(str, _verdicts(logs))])
    columns = [*map(show_name, by), "runs", "heterogeneity", *spreads]
    columns += ["need attention", "cannot tell"]
    title = "Mean ± standard deviation, in each run's last round"
    return Table(title, columns, rows, _leader(groups))


def number_table(groups: Groups, by: Sequence[str]) -> list[list[Any]]:
    """The same for a spreadsheet, with a column for each number."""
    spreads = _spreads(groups)
    keys = (_CSV_KEYS.get(name, name.lower().replace(" ", "_")) for name in spreads)
    names = (f"{key}_{part}" for key in keys for part in ("mean", "std", "runs"))
    rows: list[list[Any]] = [[*by, "runs", "band", *names, "need_attention", "cannot_tell"]]
    for key, logs in groups.items():
        found = (column[key] for column in spreads.values())
        cells = (cell for s in found for cell in (astuple(s) if s else (None, None, 0)))
        rows.append([*key, len(logs), _bands(logs), *cells, *_verdicts(logs)])
    return rows


def markdown(table: Table) -> str:
    rows = table.columns, *table.rows
    header, *body = ([_MARKDOWN.sub(r"\\\g<0>", cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def caveats(groups: Groups) -> Iterator[str]:
    """What would make a mean mislead."""
    logs = [log for group in groups.values() for log in group]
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
    """Each figure that any run has, in each run's last round."""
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
    """How many runs need attention, and of how many it cannot be told."""
    found = [log.judged.health if log.rounds else Health.CANNOT_TELL for log in logs]
    return found.count(Health.NEEDS_ATTENTION), found.count(Health.CANNOT_TELL)


def _leader(groups: Groups) -> list[str]:
    """A sentence on which group has the best model, if they have a figure to be compared by."""
    spreads = _spreads(groups)
    if (name := next((name for name in _OF_THE_MODEL if name in spreads), None)) is None:
        return []
    known = [(", ".join(key), spread) for key, spread in spreads[name].items() if spread]
    known.sort(key=lambda item: item[1].mean, reverse=name not in ("loss", "perplexity"))
    if len(known) < 2:
        return []
    (first, best), (second, rival) = known[:2]
    gap, style = abs(best.mean - rival.mean), _FIGURES[name][1]
    text = f"{first} leads in {name}, by {gap:{style}} over {second}"
    if best.deviation is None or rival.deviation is None:
        return [f"{text}. It takes several runs of each to tell that from chance."]
    spread = math.hypot(best.deviation, rival.deviation)
    where = "within" if gap <= spread else "beyond"
    return [f"{text}. That is {where} the spread between runs ({spread:{style}})."]
