"""The clients' own figures, in words."""

from collections.abc import Sequence

from flwr_nmi.records.reports import RoundReport
from flwr_nmi.records.site_figures import site_means, training_figures
from flwr_nmi.runtime.text import plural, show_name
from flwr_nmi.views.clients import ClientHistory

_MOST_QUOTED = 3


def sites_text(rounds: Sequence[RoundReport]) -> str | None:
    report = latest_figures(rounds)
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


def latest_figures(rounds: Sequence[RoundReport]) -> RoundReport | None:
    evaluated = (report for report in reversed(rounds) if report.evaluations)
    trained = (report for report in reversed(rounds[-2:]) if training_figures(report))
    return next(evaluated, None) or next(trained, None)
