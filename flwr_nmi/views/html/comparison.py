"""Several runs side by side, and then each by itself."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

import plotly.graph_objects as go

from flwr_nmi.log.contents import Log
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.records.statuses import Health
from flwr_nmi.runtime.text import sentence
from flwr_nmi.views import experiments, summaries
from flwr_nmi.views.answers import about_the_clients, about_the_model
from flwr_nmi.views.conclusions import conclusions
from flwr_nmi.views.grouping import Experiment, Key
from flwr_nmi.views.html import charts
from flwr_nmi.views.html.run_page import RunPage, run_page
from flwr_nmi.views.html.sections import Section
from flwr_nmi.views.phrases import Measure, band_cell, quality_measure, skew_text
from flwr_nmi.views.summaries import Spread
from flwr_nmi.views.tables import Table
from flwr_nmi.views.verdict import Verdict

_NOT_A_RANKING = (
    "A higher NMI is not better: clients that barely learn score highest. Judge the runs by their "
    "accuracy."
)
_OTHER_REFERENCE = (
    " Under quarantine, clients are compared with the round's starting model, so NMI reads lower."
)

Figure = Callable[[RoundReport], float | None]
Groups = Mapping[Key, Sequence[Log]]


@dataclass(frozen=True)
class ComparisonPage:
    """What the page for several runs shows.

    With `has_means`, the table's rows and the charts' lines each stand for a group of runs.
    """

    verdict: Verdict
    contrast: str | None
    table: Table
    has_means: bool
    conclusions: Sequence[str]
    warnings: Sequence[str]
    sections: Sequence[Section]
    runs: Sequence[RunPage]


def comparison_page(logs: Sequence[Log], experiment: Experiment | None) -> ComparisonPage:
    names = experiments.run_names(logs)
    pages = [run_page(name, log) for name, log in zip(names, logs, strict=True)]
    warnings = experiments.differences(logs)
    groups: Groups = {(name,): [log] for name, log in zip(names, logs, strict=True)}
    if experiment:
        groups = experiment.groups
        warnings += summaries.caveats(logs)
    return ComparisonPage(
        _verdict(pages),
        experiments.contrast(logs),
        summaries.text_table(experiment) if experiment else _side_by_side(pages, logs),
        has_means=experiment is not None,
        conclusions=conclusions(experiment) if experiment else [],
        warnings=warnings,
        sections=list(_charts(logs, groups)),
        runs=pages,
    )


def _verdict(pages: Sequence[RunPage]) -> Verdict:
    """Judge the runs together, which are as healthy as the worst of them."""
    found = [page.verdict.health for page in pages]
    worst = max(found, key=lambda health: health.level)
    if worst is Health.HEALTHY:
        return Verdict(worst, f"none of the {len(pages):,} runs has a problem", [])
    what = "a problem is confirmed" if worst is Health.NEEDS_ATTENTION else "there are doubts"
    return Verdict(worst, f"{what} in {found.count(worst):,} of {len(pages):,} runs", [])


def _side_by_side(pages: Sequence[RunPage], logs: Sequence[Log]) -> Table:
    rows = []
    for page, log in zip(pages, logs, strict=True):
        if not (rounds := log.rounds):
            rows.append((page.name, "-", "-", "-", page.verdict.headline))
            continue
        name = f"{page.name} (an old log)" if rounds[-1].not_recorded else page.name
        band = band_cell(rounds[-1]) or "cannot tell"
        answers = about_the_model(rounds), *about_the_clients(rounds)
        model = "; clients: ".join(answer.text for answer in answers)
        rows.append((name, band, skew_text(rounds[-1]), model, page.verdict.headline))
    return Table("", ("run", "heterogeneity", "label skew", "model", "health"), rows)


def _charts(logs: Sequence[Log], groups: Groups) -> Iterator[Section]:
    measures = [measure for log in logs if (measure := quality_measure(log.rounds))]
    for term in dict.fromkeys(measure.term for measure in measures):
        measure = Measure(term, is_of_part=any(measure.is_of_part for measure in measures))
        if figure := _lines(groups, measure.of, measure.style, term):
            yield Section(term, sentence(measure.title)[:-1], term, figure=figure)
    if figure := _lines(groups, _band_level, "", "heterogeneity"):
        figure = charts.with_band_axis(figure)
        yield Section("heterogeneity", "Heterogeneity", "heterogeneity", figure=figure)
    if figure := _lines(groups, attrgetter("skew"), ".2f", "label skew"):
        bounds = {log.rounds[-1].skew_bounds for log in logs if log.rounds} - {()}
        figure = charts.with_skew_bands(figure, bounds.pop() if len(bounds) == 1 else ())
        yield Section("label skew", "Label skew", "label skew", figure=figure)
    is_mixed = len({experiments.experiment_of(log)["quarantine"] for log in logs}) > 1
    remark = _NOT_A_RANKING + _OTHER_REFERENCE if is_mixed else _NOT_A_RANKING
    for title, field in (("NMI on predictions", "prediction_nmi"), ("NMI on features", "nmi")):
        if figure := _lines(groups, attrgetter(field), ".2f", "NMI"):
            figure = charts.with_nmi_axis(figure, logs[0].thresholds)
            yield Section(field, title, "NMI", remark, figure)


def _band_level(report: RoundReport) -> float | None:
    """Return the band's level, unless it is of the old kind, which does not compare."""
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
