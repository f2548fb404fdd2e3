"""Several runs side by side, and then each by itself."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter

import plotly.graph_objects as go

from flwr_nmi.log.reader import Log
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.runtime.text import sentence
from flwr_nmi.views import experiments
from flwr_nmi.views.clients import ClientHistory, client_histories
from flwr_nmi.views.experiments import Groups, Spread
from flwr_nmi.views.html import charts
from flwr_nmi.views.html.sections import run_sections
from flwr_nmi.views.markup import chart, draw, note, tag, wrap
from flwr_nmi.views.phrases import Measure, band_cell, quality_measure, skew_text, what_it_lacks
from flwr_nmi.views.tables import Table
from flwr_nmi.views.verdict import about_the_clients, about_the_model, give_verdict

_NOT_A_RANKING = (
    "A higher NMI is not better: clients that barely learn score highest. Judge the runs by their "
    "accuracy."
)
_SPREAD = "Means and ribbons show the mean ± one standard deviation over the runs."
_OTHER_REFERENCE = (
    " Under quarantine, clients are compared with the round's starting model, so NMI reads lower."
)

Figure = Callable[[RoundReport], float | None]


def comparison(logs: Sequence[Log], by: Sequence[str]) -> Iterator[str]:
    """With tags to group `by`, each line is a mean over runs."""
    runs = dict(zip(experiments.run_names(logs), logs, strict=True))
    histories = {name: client_histories(log.rounds) for name, log in runs.items()}
    yield tag("h2", f"Comparison of {len(runs)} runs")
    yield from (tag("p", text, "text") for text in [experiments.contrast(logs)] if text)
    warnings = experiments.differences(logs)
    if by:
        groups = experiments.group_runs(logs, by)
        table = experiments.text_table(groups, by)
        yield from (tag("p", text, "text") for text in table.notes)
        yield draw(table, "stacked labelled") + tag("p", _SPREAD, "note")
        warnings += experiments.caveats(groups)
    else:
        groups = {(name,): [log] for name, log in runs.items()}
        yield _side_by_side(runs, histories)
    yield from (tag("p", f"Warning: {line}", "warning") for line in warnings)
    yield from _charts(logs, groups)
    yield tag("h2", "Each run")
    for name, log in runs.items():
        sections = run_sections(name, log, histories[name], "h3")
        yield wrap("details", [tag("summary", name), *sections], "run")


def _side_by_side(runs: Mapping[str, Log], histories: Mapping[str, Sequence[ClientHistory]]) -> str:
    rows = []
    for name, log in runs.items():
        band = model = skew = "-"
        health = give_verdict(log, histories[name]).headline
        if rounds := log.rounds:
            answers = about_the_model(rounds), *about_the_clients(rounds)
            model, skew = "; clients: ".join(a.text for a in answers), skew_text(rounds[-1])
            band = band_cell(rounds[-1]) or "cannot tell"
            name += " (an old log)" * bool(what_it_lacks(rounds[-1]))
        rows.append((name, band, skew, model, health))
    columns = ("run", "heterogeneity", "label skew", "model", "health")
    return draw(Table("", columns, rows), "stacked labelled")


def _charts(logs: Sequence[Log], groups: Groups) -> Iterator[str]:
    if figure := _lines(groups, _band_level, "", "heterogeneity"):
        figure = charts.with_band_axis(figure)
        yield from (tag("h3", "Heterogeneity"), note("heterogeneity"), chart(figure))
    if figure := _lines(groups, lambda report: report.skew, ".2f", "label skew"):
        bounds = {r.skew_bounds for log in logs for r in log.rounds[-1:] if r.skew_bounds}
        figure = charts.with_skew_bands(figure, bounds.pop() if len(bounds) == 1 else ())
        yield from (tag("h3", "Label skew"), note("label skew"), chart(figure))
    is_mixed = len({experiments.experiment_of(log)["quarantine"] for log in logs}) > 1
    warning = tag("p", _NOT_A_RANKING + _OTHER_REFERENCE if is_mixed else _NOT_A_RANKING)
    for title, field in (("NMI on predictions", "prediction_nmi"), ("NMI on features", "nmi")):
        if figure := _lines(groups, attrgetter(field), ".2f", "NMI"):
            figure = charts.with_nmi_axis(figure, logs[0].thresholds)
            yield from (tag("h3", title), warning, note("NMI"), chart(figure))
    measures = [measure for log in logs if (measure := quality_measure(log.rounds))]
    for term in dict.fromkeys(measure.term for measure in measures):
        measure = Measure(term, is_of_part=any(measure.is_of_part for measure in measures))
        if figure := _lines(groups, measure.of, measure.style, term):
            yield from (tag("h3", sentence(measure.title)[:-1]), note(term), chart(figure))


def _band_level(report: RoundReport) -> float | None:
    """Bands of the old kind are left out, as they do not compare with today's."""
    return report.band.level if report.band and not report.band_is_of_features else None


def _lines(groups: Groups, figure: Figure, style: str, what: str) -> go.Figure | None:
    lines = {}
    for key, logs in groups.items():
        by_run = [{report.round: figure(report) for report in log.rounds} for log in logs]
        numbers = sorted({number for run in by_run for number in run})
        spreads = {number: Spread.of([run.get(number) for run in by_run]) for number in numbers}
        if any(spreads.values()):
            lines[", ".join(key)] = spreads
    return charts.spread_chart(lines, style, what) if lines else None
