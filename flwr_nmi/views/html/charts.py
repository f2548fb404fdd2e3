"""A run's figures by round, for Plotly. The colours are safe for the colour-blind, in light and
dark, and every one comes with a shape or a dash of its own."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import cycle, pairwise
from typing import Any

import numpy as np
import plotly.graph_objects as go

from flwr_nmi.records.reports import Band, RoundReport
from flwr_nmi.runtime.text import show_name
from flwr_nmi.views.clients import ClientHistory, Event

BLUE, ORANGE, VERMILION, GREEN, PINK = "#2B8CCB", "#E69F00", "#D55E00", "#009E73", "#CC79A7"
_GREY, _CLEAR = "#8A8F98", "rgba(0, 0, 0, 0)"
_OTHERS = (VERMILION, GREEN, PINK, ORANGE, _GREY)
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
_MOST_TRACED = 3
_MARKS = {
    "alert": ("triangle-down", VERMILION),
    "damage": ("x", VERMILION),
    "quarantine": ("square", PINK),
    "recovery": ("triangle-up", GREEN),
    "return": ("square-open", GREEN),
    "restart": ("diamond", _GREY),
}

Series = tuple[Sequence[int], Sequence[float | None]]


def label(name: str) -> str:
    """Plotly reads a subset of HTML in its labels."""
    return escape(show_name(name), quote=False)


def new_figure(rounds: Iterable[int], height: int) -> go.Figure:
    numbers = list(rounds)
    step = 1 if max(numbers) - min(numbers) < 12 else None
    return go.Figure(
        layout={
            "template": "none",
            "height": height,
            "paper_bgcolor": _CLEAR,
            "plot_bgcolor": _CLEAR,
            "font": {"family": "system-ui, sans-serif", "size": 12},
            "margin": {"l": 40, "r": 6, "t": 8, "b": 38},
            "dragmode": False,  # on a phone, a drag must scroll the page
            "hoverlabel": {"bgcolor": "#23272e", "font_color": "#fff", "namelength": -1},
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
            "yaxis": {"gridcolor": "rgba(138, 143, 152, 0.25)", "zeroline": False},
        }
    )


def series_chart(lines: Mapping[str, Series], style: str, is_share: bool = False) -> go.Figure:
    """One line a run. The axis of a share runs from 0 to 1, so that noise looks small."""
    figure = new_figure((n for numbers, _ in lines.values() for n in numbers), 250)
    figure.update_layout(hovermode="x unified", showlegend=True)
    figure.update_yaxes(range=[0, 1] if is_share else None, tickformat=style)
    _add_lines(figure, lines)
    return figure


def mark_events(figure: go.Figure, events: Sequence[Event]) -> go.Figure:
    """In a strip above the plot, with a row for each kind, so that none hides another."""
    by_kind = {kind: [e.round for e in events if e.kind == kind] for kind in _MARKS}
    present = {kind: rounds for kind, rounds in by_kind.items() if rounds}
    if not present:
        return figure
    strip = 13 * len(present)
    figure.layout.height += strip
    edge = 1 - strip / (figure.layout.height - 70)
    figure.update_layout(
        yaxis_domain=[0, edge],
        yaxis2={"domain": [edge, 1], "range": [len(present) - 0.5, -0.5], "visible": False},
    )
    for row, (kind, rounds) in enumerate(present.items()):
        symbol, colour = _MARKS[kind]
        numbers, counts = np.unique(rounds, return_counts=True)
        figure.add_scatter(
            name=kind,
            x=numbers.tolist(),
            y=[row] * len(numbers),
            yaxis="y2",
            text=counts.tolist(),
            mode="markers",
            marker={"symbol": symbol, "size": 10, "color": colour},
            cliponaxis=False,
            hovertemplate="%{text}",
        )
    return figure


def rounds_chart(
    rounds: Sequence[RoundReport], histories: Sequence[ClientHistory], thresholds: Sequence[float]
) -> go.Figure:
    """The mean over shaded bands, with the spread and the clients in trouble."""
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
    return figure


def lines_chart(lines: Mapping[str, Series], thresholds: Sequence[float]) -> go.Figure:
    """One line a layer, or a run."""
    figure = _banded_figure([n for numbers, _ in lines.values() for n in numbers], thresholds)
    _add_lines(figure, lines)
    return figure


def _add_lines(figure: go.Figure, lines: Mapping[str, Series]) -> None:
    styles = zip(lines.items(), cycle((BLUE, *_OTHERS)), cycle(_DASHES), strict=False)
    for (name, series), colour, dash in styles:
        _add_line(figure, label(name), series, colour, dash, 2.5)


def _banded_figure(numbers: Sequence[int], thresholds: Sequence[float]) -> go.Figure:
    figure = new_figure(numbers, 320)
    figure.update_layout(hovermode="x unified", showlegend=True)
    ticks = [0, *thresholds, 1]
    figure.update_yaxes(range=[0, 1.02], tickvals=ticks, showgrid=False)
    for band, (top, bottom) in zip(Band, pairwise([1, *thresholds, 0]), strict=True):
        shade = f"rgba(138, 143, 152, {0.03 + 0.05 * band.level:.3f})"
        across: dict[str, Any] = {"xref": "paper", "x0": 0, "x1": 1, "y0": bottom, "y1": top}
        figure.add_shape(type="rect", fillcolor=shade, line_width=0, layer="below", **across)
        figure.add_annotation(
            text=str(band),
            xref="paper",
            x=0,
            xanchor="left",
            y=bottom,
            yanchor="bottom",
            showarrow=False,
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
            marker={"color": f"rgba(43, 140, 203, {opacity})", "line_width": 0},
            hovertemplate="%{customdata}",
        )
        figure.update_layout(barmode="overlay", bargap=0)


def _spread(report: RoundReport) -> list[float] | None:
    values = [client.nmi for client in report.clients.values() if client.nmi is not None]
    return np.quantile(values, [0, 0.25, 0.75, 1]).tolist() if values else None
