"""NMI by round, as Plotly figures. The colours are Okabe and Ito's colour-blind-safe set."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import cycle, pairwise
from typing import Any

import numpy as np
import plotly.graph_objects as go

from flwr_nmi.records import Band, RoundReport
from flwr_nmi.text import show_name
from flwr_nmi.views.clients import ClientHistory

BLUE, ORANGE, VERMILION = "#0072B2", "#E69F00", "#D55E00"
_OTHERS = (VERMILION, "#009E73", "#CC79A7", "#000000", ORANGE, "#56B4E9")
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
_MOST_TRACED = 3

Series = tuple[Sequence[int], Sequence[float | None]]


def label(name: str) -> str:
    """Plotly reads a subset of HTML in its labels."""
    return escape(show_name(name), quote=False)


def new_figure(rounds: Iterable[int], height: int) -> go.Figure:
    numbers = list(rounds)
    step = 1 if max(numbers) - min(numbers) < 25 else None
    return go.Figure(
        layout={
            "template": "none",
            "height": height,
            "font": {"family": "system-ui, sans-serif", "size": 13, "color": "#222"},
            "margin": {"l": 60, "r": 80, "t": 36, "b": 46},
            "legend": {
                "orientation": "h",
                "x": 0,
                "y": 1,
                "yanchor": "bottom",
                "traceorder": "normal",
            },
            "xaxis": {
                "title": "round",
                "range": [min(numbers) - 0.5, max(numbers) + 0.5],
                "dtick": step,
                "showgrid": False,
                "zeroline": False,
            },
        }
    )


def rounds_chart(
    rounds: Sequence[RoundReport], histories: Sequence[ClientHistory], thresholds: Sequence[float]
) -> go.Figure:
    """The mean over shaded bands, with the spread, the clients in trouble and the alerts."""
    numbers = [report.round for report in rounds]
    figure = _banded_figure(numbers, thresholds)
    spreads = [_spread(report) for report in rounds]
    _add_range(figure, "lowest to highest", numbers, [s and (s[0], s[3]) for s in spreads], 0.15)
    if max(len(report.clients) for report in rounds) >= 8:
        _add_range(figure, "middle half", numbers, [s and (s[1], s[2]) for s in spreads], 0.3)
    _add_line(figure, "mean", (numbers, [report.nmi for report in rounds]), BLUE, "solid", 3)
    troubled = [history for history in histories if history.trouble and history.mean is not None]
    for history, colour, dash in zip(troubled[:_MOST_TRACED], _OTHERS, _DASHES[1:], strict=False):
        series = [n for n, _ in history.turns], [score.nmi for _, score in history.turns]
        _add_line(figure, label(history.name), series, colour, dash, 2)
    if alerted := [report for report in rounds if report.alerts]:
        figure.add_scatter(
            name="alert",
            x=[report.round for report in alerted],
            y=[1.03] * len(alerted),
            text=[", ".join(sorted({a.kind for a in report.alerts})) for report in alerted],
            mode="markers",
            marker={"symbol": "triangle-down", "size": 12, "color": VERMILION},
            hovertemplate="%{text}",
        )
    return figure


def lines_chart(lines: Mapping[str, Series], thresholds: Sequence[float]) -> go.Figure:
    """One line a layer, or a run."""
    figure = _banded_figure([n for numbers, _ in lines.values() for n in numbers], thresholds)
    styles = zip(lines.items(), cycle((BLUE, *_OTHERS)), cycle(_DASHES), strict=False)
    for (name, series), colour, dash in styles:
        _add_line(figure, label(name), series, colour, dash, 2.5)
    return figure


def _banded_figure(numbers: Sequence[int], thresholds: Sequence[float]) -> go.Figure:
    figure = new_figure(numbers, 360)
    figure.update_layout(hovermode="x unified", showlegend=True, hoverlabel_namelength=-1)
    ticks = [0, *thresholds, 1]
    figure.update_yaxes(
        title="NMI", range=[0, 1.06], tickvals=ticks, showgrid=False, zeroline=False
    )
    for band, (top, bottom) in zip(Band, pairwise([1, *thresholds, 0]), strict=True):
        shade = f"rgba(0, 0, 0, {0.02 + 0.035 * band.level:.3f})"
        across: dict[str, Any] = {"xref": "paper", "x0": 0, "x1": 1, "y0": bottom, "y1": top}
        figure.add_shape(type="rect", fillcolor=shade, line_width=0, layer="below", **across)
        figure.add_annotation(
            text=str(band), xref="paper", x=1, xanchor="left", y=(top + bottom) / 2, showarrow=False
        )
    return figure


def _add_line(
    figure: go.Figure, name: str, series: Series, colour: str, dash: str, width: float
) -> None:
    figure.add_scatter(
        name=name,
        x=series[0],
        y=series[1],
        mode="lines+markers",
        marker_size=6 if len(series[0]) <= 60 else 3,
        line={"color": colour, "dash": dash, "width": width},
        hovertemplate="%{y:.3f}",
    )


def _add_range(
    figure: go.Figure,
    name: str,
    numbers: Sequence[int],
    ranges: Sequence[Sequence[float] | None],
    opacity: float,
) -> None:
    """Floating bars: unlike a filled area, they leave a gap where a round was not scored."""
    if drawn := [(n, *pair) for n, pair in zip(numbers, ranges, strict=True) if pair]:
        figure.add_bar(
            name=name,
            x=[number for number, _, _ in drawn],
            base=[low for _, low, _ in drawn],
            y=[high - low for _, low, high in drawn],
            customdata=[f"{low:.3f} to {high:.3f}" for _, low, high in drawn],
            marker={"color": f"rgba(0, 114, 178, {opacity})", "line_width": 0},
            hovertemplate="%{customdata}",
        )
        figure.update_layout(barmode="overlay", bargap=0)


def _spread(report: RoundReport) -> list[float] | None:
    values = [client.nmi for client in report.clients.values() if client.nmi is not None]
    return np.quantile(values, [0, 0.25, 0.75, 1]).tolist() if values else None
