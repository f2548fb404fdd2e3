"""The figures that clients send of themselves, in words."""

from collections.abc import Sequence

from flwr_nmi.records.figures import direction, mean_figures, training_figures
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.runtime.text import plural, sentence, show_name
from flwr_nmi.views.clients import ClientHistory

_MOST_QUOTED = 3


def figures_text(rounds: Sequence[RoundReport]) -> str | None:
    """Say what the clients' latest figures are on average, if they send any."""
    report = latest_figures(rounds)
    if report is None or (found := mean_figures(report)) is None:
        return None
    quoted = list(found.means.items())[:_MOST_QUOTED]
    figures = ", ".join(f"{show_name(name)} {show_figure(value)}" for name, value in quoted)
    when = "in local training" if found.are_from_training else "by their own evaluation"
    clients = plural(found.clients, "client")
    return f"{figures} {when} (the mean of {clients} in round {found.round})"


def own_figures(history: ClientHistory) -> list[str]:
    """Return how the model serves the client, and then its latest figures."""
    served = serving_text(history)
    return ([sentence(served)] if served else []) + latest_figure_lines(history)


def latest_figure_lines(history: ClientHistory) -> list[str]:
    """Return a line for the client's latest evaluation, and one for its latest training."""
    trained = [(number, score.metrics) for number, score in history.turns if score.metrics]
    lines = []
    for when, turns in (("Evaluation", history.evaluations), ("Training", trained)):
        if turns:
            number, figures = turns[-1]
            listed = (f"{show_name(name)} {show_figure(value)}" for name, value in figures.items())
            lines.append(f"{when} in round {number}: {', '.join(listed)}")
    return lines


def serving_text(history: ClientHistory, whose: str = "its") -> str | None:
    """Return how the global model does at a client, and did at its best.

    It quotes no other client.
    """
    if history.evaluation_series is None:
        return None
    metric, series = history.evaluation_series
    number, now = series[-1]
    best_round, best = max(series, key=lambda item: direction(metric) * item[1])
    text = f"on {whose} own data, the model's {show_name(metric)} is {show_figure(now)}"
    text += f" in round {number}"
    if show_figure(best) == show_figure(now):
        return f"{text}, its best so far"
    way = "down" if now < best else "up"
    return f"{text}, {way} from {show_figure(best)} in round {best_round}"


def show_figure(value: float | None) -> str:
    if value is None:
        return "-"
    if abs(value) < 100:
        return f"{value:z.2f}"
    return f"{value:,.0f}" if abs(value) < 1e9 else f"{value:.2g}"


def latest_figures(rounds: Sequence[RoundReport]) -> RoundReport | None:
    """Return the last round with evaluations, or else a recent one with training figures."""
    evaluated = (report for report in reversed(rounds) if report.evaluations)
    trained = (report for report in reversed(rounds[-2:]) if training_figures(report))
    return next(evaluated, None) or next(trained, None)
