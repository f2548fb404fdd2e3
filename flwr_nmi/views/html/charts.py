"""Charts of a run's figures by round, for Plotly.

The colours are safe for the colour-blind, in light and dark, and each comes with a shape or a dash
of its own.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from itertools import cycle, pairwise
from operator import attrgetter
from typing import Any

import numpy as np
import plotly.graph_objects as go

from flwr_nmi.records.bands import Band
from flwr_nmi.records.reports import WITHHELD, RoundReport
from flwr_nmi.runtime.text import show_name
from flwr_nmi.views.clients import ClientHistory, lowest_first
from flwr_nmi.views.events import Event
from flwr_nmi.views.summaries import Spread
from flwr_nmi.views.templating import short_ids

BLUE = "#2B8CCB"
ORANGE = "#E69F00"
VERMILION = "#D55E00"
GREEN = "#009E73"
PINK = "#CC79A7"
_GREY = "#8A8F98"
_CLEAR = "rgba(0, 0, 0, 0)"
_OTHERS = (VERMILION, GREEN, PINK, ORANGE, _GREY)
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
_MOST_TRACED = 3
_MOST_NAMED = 3
_MOST_PROFILES = 30
_MARKS = {
    "alert": ("triangle-down", VERMILION),
    "damage": ("x", VERMILION),
    "quarantine": ("square", PINK),
    "recovery": ("triangle-up", GREEN),
    "return": ("square-open", GREEN),
    "restart": ("diamond", _GREY),
    "band change": ("star", ORANGE),
}

Series = tuple[Sequence[int], Sequence[float | None]]


def label(name: str) -> str:
    """Make a name safe as a label, in which Plotly reads a subset of HTML."""
    return escape(short_ids(show_name(name)), quote=False)


def opener(name: str | None) -> str | None:
    """Return the `customdata` or `meta` with which a click opens a client's story."""
    return None if name is None or name == WITHHELD else short_ids(show_name(name))


def new_figure(rounds: Iterable[int], height: int, what: str = "") -> go.Figure:
    """Return an empty chart over these rounds. `what` labels the upright axis."""
    numbers = list(rounds)
    step = 1 if max(numbers) - min(numbers) < 12 else None
    ends = [min(numbers) - 0.5, max(numbers) + 0.5]
    figure = go.Figure(
        layout={
            "template": "none",
            "height": height,
            "paper_bgcolor": _CLEAR,
            "plot_bgcolor": _CLEAR,
            "font": {"family": "system-ui, sans-serif", "size": 12},
            "margin": {"l": 50, "r": 6, "t": 8, "b": 38},
            "dragmode": False,  # on a phone, a drag must scroll the page
            "hoverlabel": {"bgcolor": "#23272e", "font_color": "#fff", "namelength": -1},
        }
    )
    figure.layout.legend.update(orientation="h", x=0, y=1, yanchor="bottom", traceorder="normal")
    figure.update_xaxes(title="round", range=ends, dtick=step, showgrid=False, zeroline=False)
    figure.update_yaxes(title={"text": what, "standoff": 6}, automargin=True)
    return figure.update_yaxes(gridcolor="rgba(138, 143, 152, 0.25)", zeroline=False)


def series_chart(lines: Mapping[str, Series], style: str, what: str) -> go.Figure:
    """Return one line a run."""
    rounds = (number for numbers, _ in lines.values() for number in numbers)
    figure = new_figure(rounds, 250, label(what))
    figure.update_layout(hovermode="x unified", showlegend=True)
    figure.update_yaxes(tickformat=style, hoverformat=style)
    for (name, series), (colour, dash) in zip(lines.items(), _styles(), strict=False):
        _add_line(figure, label(name), series, colour, dash, 2.5)
    return figure


def spread_chart(
    lines: Mapping[str, Mapping[int, Spread | None]], style: str, what: str
) -> go.Figure:
    """Return one line for each group of runs: its mean, in a band of one standard deviation."""
    means = {
        name: (list(spreads), [spread.mean if spread else None for spread in spreads.values()])
        for name, spreads in lines.items()
    }
    figure = series_chart(means, style, what)
    figure.layout.height += 60
    for (name, spreads), (colour, _) in zip(lines.items(), _styles(), strict=False):
        ranges = [
            (number, spread.mean - spread.deviation, spread.mean + spread.deviation)
            for number, spread in spreads.items()
            if spread and spread.deviation
        ]
        _add_ribbon(figure, name, ranges, colour)
    return figure


def _add_ribbon(
    figure: go.Figure, name: str, ranges: Sequence[tuple[int, float, float]], colour: str
) -> None:
    """Shade from a low to a high value in each round, around the line of that name."""
    outline = [(number, high) for number, _, high in ranges]
    outline += [(number, low) for number, low, _ in reversed(ranges)]
    figure.add_scatter(
        x=[number for number, _ in outline],
        y=[value for _, value in outline],
        mode="none",
        fill="toself",
        fillcolor=colour,
        opacity=0.2,
        hoverinfo="skip",
        showlegend=False,
        legendgroup=label(name),  # so that hiding the line hides its ribbon
    )


def band_chart(rounds: Sequence[RoundReport]) -> go.Figure:
    """Draw the federation's band by round. Bands of the old kind get a line of their own."""
    numbers = [report.round for report in rounds]
    lines: dict[str, Series] = {}
    for name, is_old in (("heterogeneity", False), ("the old kind of band", True)):
        bands = [r.band if r.band_is_of_features is is_old else None for r in rounds]
        if any(bands):
            lines[name] = numbers, [band.level if band else None for band in bands]
    figure = series_chart(lines, "", "")
    figure.update_traces(line_shape="hvh")
    return with_band_axis(figure)


def with_band_axis(figure: go.Figure) -> go.Figure:
    """Name the levels from 0 to 4 by their bands."""
    levels = [band.level for band in Band]
    figure.update_yaxes(title=None, range=[-0.3, levels[-1] + 0.3])
    return figure.update_yaxes(tickvals=levels, ticktext=list(Band), hoverformat=".2~f")


def skew_chart(rounds: Sequence[RoundReport]) -> go.Figure:
    """Draw the label skew by round, inside its interval."""
    line = [report.round for report in rounds], [report.skew for report in rounds]
    figure = series_chart({"label skew": line}, ".2f", "label skew")
    intervals = [(r.round, *r.skew_interval) for r in rounds if r.skew_interval]
    _add_ribbon(figure, "label skew", intervals, BLUE)
    bounds = next((r.skew_bounds for r in reversed(rounds) if r.skew_bounds), ())
    return with_skew_bands(figure, bounds)


def with_skew_bands(figure: go.Figure, bounds: Sequence[float]) -> go.Figure:
    """Shade the bands, where their `bounds` are known.

    The axis runs from 0 to 1, so that noise looks small.
    """
    figure.update_yaxes(range=[0, 1], showgrid=not bounds)
    figure.layout.height += 50
    if not bounds:
        return figure
    return _shaded(figure, zip(Band, pairwise([0, *bounds, 1]), strict=False))


def with_nmi_axis(figure: go.Figure, thresholds: Sequence[float]) -> go.Figure:
    """Give a chart an axis of NMI, with a line at each bound of the published table."""
    ticks = [0, *thresholds, 1]
    figure.update_layout(height=320, hovermode="x unified", showlegend=True)
    return figure.update_yaxes(title_text="NMI", range=[0, 1.02], tickvals=ticks, hoverformat=".2f")


def _shaded(figure: go.Figure, bands: Iterable[tuple[str, tuple[float, float]]]) -> go.Figure:
    """Draw each band with its name, and darker than the one before."""
    for level, (name, edges) in enumerate(bands):
        shade = f"rgba(138, 143, 152, {0.03 + 0.05 * level:.3f})"
        across: dict[str, Any] = {"xref": "paper", "x0": 0, "x1": 1, "y0": edges[0], "y1": edges[1]}
        figure.add_shape(type="rect", fillcolor=shade, line_width=0, layer="below", **across)
        figure.add_annotation(
            text=name, showarrow=False, xref="paper", x=1, xanchor="left", y=sum(edges) / 2
        )
    figure.update_layout(margin_r=64)  # the names stand beside the plot, clear of its lines
    return figure


def mark_events(figure: go.Figure, events: Sequence[Event]) -> go.Figure:
    """Mark events in a strip above the plot, with a row for each kind so that none is hidden."""
    present: dict[str, dict[int, list[str | None]]] = {}
    for event in events:
        if event.kind in _MARKS:
            present.setdefault(event.kind, {}).setdefault(event.round, []).append(event.client)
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
        figure.add_scatter(
            name=kind,
            x=list(rounds),
            y=[row] * len(rounds),
            yaxis="y2",
            text=[_who(clients) for clients in rounds.values()],
            customdata=[next(filter(None, map(opener, each)), None) for each in rounds.values()],
            mode="markers",
            marker={"symbol": symbol, "size": 10, "color": colour},
            cliponaxis=False,
            hovertemplate="%{text}",
        )
    return figure


def _who(clients: Sequence[str | None]) -> str:
    names = dict.fromkeys("the run" if name is None else label(name) for name in clients)
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(list(names)[:_MOST_NAMED]) + more


def rounds_chart(
    rounds: Sequence[RoundReport], histories: Sequence[ClientHistory], thresholds: Sequence[float]
) -> go.Figure:
    """Draw both means. The spread and the clients in trouble are of the predictions, if any."""
    numbers = [report.round for report in rounds]
    has_predictions = any(report.prediction_nmi is not None for report in rounds)
    nmi_of = attrgetter("prediction_nmi" if has_predictions else "nmi")
    figure = with_nmi_axis(new_figure(numbers, 320), thresholds)
    scores = {r.round: [nmi_of(score) for score in r.clients.values()] for r in rounds}
    _add_range(figure, "lowest to highest", scores, trimmed=0, opacity=0.15)
    if max(len(report.clients) for report in rounds) >= 8:
        _add_range(figure, "middle half", scores, trimmed=0.25, opacity=0.3)
    if has_predictions:
        means = [report.prediction_nmi for report in rounds]
        _add_line(figure, "mean on predictions", (numbers, means), BLUE, "solid", 3)
    means = [report.nmi for report in rounds]
    _add_line(figure, "mean on features", (numbers, means), _GREY, "solid", 2)
    troubled = [history for history in histories if history.trouble and history.has_nmi]
    for history, colour, dash in zip(troubled[:_MOST_TRACED], _OTHERS, _DASHES[1:], strict=False):
        series = [n for n, _ in history.turns], [nmi_of(score) for _, score in history.turns]
        _add_line(figure, label(history.name), series, colour, dash, 2)
        figure.data[-1].meta = opener(history.name)
    return figure


def depth_chart(report: RoundReport, thresholds: Sequence[float]) -> go.Figure:
    """Return one round's NMI from layer to layer: the mean, and a thin line for each client."""
    layers = report.layers or {}
    places = list(range(len(layers)))
    figure = with_nmi_axis(new_figure(places, 320), thresholds)
    figure.update_layout(hovermode="closest", showlegend=False)
    names = [*map(label, layers)]
    figure.update_xaxes(title="layer", tickvals=places, ticktext=names, automargin=True)
    scored = [(name, score.layers) for name, score in lowest_first(report) if score.layers]
    for name, own in scored[:_MOST_PROFILES]:
        _add_line(figure, label(name), (places, [*map(own.get, layers)]), _GREY, "solid", 1)
        figure.data[-1].meta = opener(name)
    _add_line(figure, "mean", (places, list(layers.values())), BLUE, "solid", 3)
    return figure


def _styles() -> Iterator[tuple[str, str]]:
    return zip(cycle((BLUE, *_OTHERS)), cycle(_DASHES))


def _add_line(
    figure: go.Figure, name: str, series: Series, colour: str, dash: str, width: float
) -> None:
    figure.add_scatter(
        name=name,
        legendgroup=name,
        x=series[0],
        y=series[1],
        mode="lines+markers",
        marker_size=6 if len(series[0]) <= 60 else 3,
        line={"color": colour, "dash": dash, "width": width},
        hovertemplate="%{y}",
    )


def _add_range(
    figure: go.Figure,
    name: str,
    by_round: Mapping[int, Sequence[float | None]],
    trimmed: float,
    opacity: float,
) -> None:
    """Draw the clients' range in each round, without the `trimmed` share at either end.

    Floating bars, unlike a filled area, leave a gap where a round was not scored.
    """
    scores = ((n, [value for value in own if value is not None]) for n, own in by_round.items())
    ends = trimmed, 1 - trimmed
    if drawn := [(number, *np.quantile(own, ends).tolist()) for number, own in scores if own]:
        figure.add_bar(
            name=name,
            x=[number for number, _, _ in drawn],
            base=[low for _, low, _ in drawn],
            y=[high - low for _, low, high in drawn],
            hovertext=[f"{low:.2f} to {high:.2f}" for _, low, high in drawn],
            marker={"color": f"rgba(43, 140, 203, {opacity})", "line_width": 0},
            hovertemplate="%{hovertext}",
        )
        figure.update_layout(barmode="overlay", bargap=0)
