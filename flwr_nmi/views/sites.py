"""The sites' own figures, as a table and in words."""

from collections.abc import Sequence
from dataclasses import dataclass

from flwr_nmi.records.reports import RoundReport
from flwr_nmi.records.site_figures import by_metric, direction, site_means, training_figures
from flwr_nmi.runtime.text import plural, show_name
from flwr_nmi.views.clients import ClientHistory

_MOST_QUOTED = 3


@dataclass(frozen=True)
class SiteTable:
    """Every cell is text. The site that fares worst by the first figure comes first."""

    title: str
    columns: list[str]
    rows: list[list[str]]


def site_table(rounds: Sequence[RoundReport], most_columns: int) -> SiteTable | None:
    """The latest evaluation or, if there was none, what the sites last sent with their weights."""
    report = _latest(rounds)
    if report is None:
        return None
    sites = report.evaluations or training_figures(report)
    others = (name for figures in sites.values() for name in figures if name != "num-examples")
    names = list(dict.fromkeys([*by_metric(sites), *others]))[:most_columns]
    if not names:
        return None

    def worst_first(site: str) -> tuple[bool, float, str]:
        value = sites[site].get(names[0])
        return value is None, direction(names[0]) * (value or 0.0), site

    rows = [
        [show_name(site), *(show_figure(sites[site].get(name)) for name in names)]
        for site in sorted(sites, key=worst_first)
    ]
    when = "evaluating the global model" if report.evaluations else "local training"
    title = f"Each site's own figures, from {when} in round {report.round}"
    return SiteTable(title, ["client", *map(show_name, names)], rows)


def sites_text(rounds: Sequence[RoundReport]) -> str | None:
    report = _latest(rounds)
    if report is None or (found := site_means(report)) is None:
        return None
    quoted = list(found.means.items())[:_MOST_QUOTED]
    figures = ", ".join(f"{show_name(name)} {show_figure(value)}" for name, value in quoted)
    when = "in local training" if found.are_from_training else "by their own evaluation"
    return f"{figures} {when} (the mean of {plural(found.sites, 'site')} in round {found.round})"


def own_figures(history: ClientHistory) -> list[str]:
    """A line for the client's latest evaluation, and one for its latest training."""
    trained = [(number, score.metrics) for number, score in history.turns if score.metrics]
    lines = []
    for when, turns in (("Evaluation", history.evaluations), ("Training", trained)):
        for number, figures in turns[-1:]:
            listed = ", ".join(f"{show_name(n)} {show_figure(v)}" for n, v in figures.items())
            lines.append(f"{when} in round {number}: {listed}")
    return lines


def show_figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def _latest(rounds: Sequence[RoundReport]) -> RoundReport | None:
    evaluated = (report for report in reversed(rounds) if report.evaluations)
    trained = (report for report in reversed(rounds[-2:]) if training_figures(report))
    return next(evaluated, None) or next(trained, None)
