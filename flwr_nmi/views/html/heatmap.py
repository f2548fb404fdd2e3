"""Clients by rounds: blue for a score, an orange cross for not measured, blank for not sampled."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
import plotly.graph_objects as go

from flwr_nmi.records.reports import RoundReport
from flwr_nmi.runtime.text import printable, show_name
from flwr_nmi.views.clients import ClientHistory
from flwr_nmi.views.html.charts import ORANGE, VERMILION, label, new_figure

NAMED_ROWS = 30

_BLUES = [[0, "#54439b"], [0.45, "#2b7bba"], [0.75, "#6baed6"], [1, "#c6dbef"]]
_MOST_OUTLINED_ROUNDS = 60
_LONGEST_LABEL = 18


def heat_map(
    rounds: Sequence[RoundReport], histories: Sequence[ClientHistory], floor: float
) -> go.Figure:
    """One row a client. `floor` is the score that gets the darkest blue."""
    numbers = sorted({report.round for report in rounds})
    column = {number: index for index, number in enumerate(numbers)}
    named = len(histories) <= NAMED_ROWS
    shape = len(histories), len(numbers)
    scores, unscored = np.full(shape, np.nan, np.float32), np.full(shape, np.nan, np.float32)
    notes = np.full(shape, "", object)
    for row, history in enumerate(histories):
        for number, score in history.turns:
            cell = row, column[number]
            if score.nmi is not None:
                scores[cell] = score.nmi
            else:
                reason = f"<br>{escape(printable(score.reason or '', 90), quote=False)}"
                unscored[cell], notes[cell] = 1, f"{score.status}{reason}"

    labels = [label(history.name) for history in histories]
    gap = 1 if named and len(numbers) <= _MOST_OUTLINED_ROUNDS else 0
    grid: dict[str, Any] = {"x": numbers, "y": labels, "xgap": gap, "ygap": int(named)}
    grid |= {"hoverongaps": False, "text": notes.tolist() if named else None}
    figure = new_figure(numbers, max(200, 90 + 22 * len(histories)) if named else 620)
    figure.add_heatmap(
        z=scores,
        zmin=floor,
        zmax=1,
        colorscale=_BLUES,
        showscale=False,
        hovertemplate="%{y}<br>round %{x}: NMI %{z:.3f}<extra></extra>",
        **grid,
    )
    if not np.isnan(unscored).all():
        why = "%{text}" if named else "not measured"
        figure.add_heatmap(
            z=unscored,
            colorscale=[[0, ORANGE], [1, ORANGE]],
            showscale=False,
            hovertemplate=f"%{{y}}<br>round %{{x}}: {why}<extra></extra>",
            **grid,
        )
    rows, columns = np.nonzero(~np.isnan(unscored))
    if named and len(rows):
        x, y = [numbers[index] for index in columns], [labels[row] for row in rows]
        cross = {"symbol": "x-thin", "size": 7, "line": {"color": "black", "width": 1.5}}
        figure.add_scatter(x=x, y=y, mode="markers", marker=cross, hoverinfo="skip")
    shown = {history.name for history in histories}
    alerts = [(r.round, a.client) for r in rounds for a in r.alerts if a.client in shown]
    if named and alerts:
        figure.add_scatter(
            x=[number for number, _ in alerts],
            y=[label(str(name)) for _, name in alerts],
            mode="markers",
            marker={"symbol": "triangle-down", "size": 12, "color": VERMILION},
            marker_line={"color": "white", "width": 1.5},
            hoverinfo="skip",
        )
    figure.update_layout(showlegend=False, margin_t=10)
    figure.update_yaxes(
        type="category",
        range=[len(histories) - 0.5, -0.5],
        showticklabels=named,
        ticks="",
        title=None if named else f"{len(histories):,} clients",
        automargin=True,
        showgrid=False,
        ticklabelstandoff=6,
        tickvals=labels if named else None,
        ticktext=[label(_shortened(h.name)) for h in histories] if named else None,
    )
    return figure


def _shortened(name: str) -> str:
    """So that a phone has room left for the cells. Hovering gives the whole name."""
    name, half = show_name(name), _LONGEST_LABEL // 2
    return name if len(name) <= _LONGEST_LABEL else f"{name[: half - 1]}…{name[-half:]}"
