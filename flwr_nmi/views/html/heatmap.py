"""Clients by rounds, and clients by clients. Darker is more unlike, and a cross is no score."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import plotly.graph_objects as go
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform

from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.records.bands import Band
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.runtime.text import printable, show_name
from flwr_nmi.views.clients import ClientHistory
from flwr_nmi.views.html.charts import ORANGE, VERMILION, label, new_figure, opener
from flwr_nmi.views.phrases import nmi_text
from flwr_nmi.views.spells import Spell, Standing
from flwr_nmi.views.templating import short_ids

NAMED_ROWS = 30
BAND_COLOURS = {
    "no band": "#b4b8be",
    Band.IID: "#c6dbef",
    Band.LOW: "#84bcdb",
    Band.MODERATE: "#4292c6",
    Band.HIGH: "#2a5fab",
    Band.EXTREME: "#54278f",
}
NMI_COLOURS = [(0, "#54439b"), (0.45, "#2b7bba"), (0.75, "#6baed6"), (1, "#c6dbef")]
_OUTLINE = {"color": "white", "width": 1.5}
_MARKERS: dict[Standing, dict[str, Any]] = {
    "in quarantine": {"symbol": "square", "size": 15, "color": "black", "line": _OUTLINE},
    "suspected": {"symbol": "circle", "size": 8, "color": "white", "line": {"width": 1.5}},
    "needed attention": {
        "symbol": "triangle-down",
        "size": 11,
        "color": VERMILION,
        "line": _OUTLINE,
    },
}
_CELLS = {"showscale": False, "hoverongaps": False}
_MOST_OUTLINED_ROUNDS = 60
_LONGEST_LABEL = 18


def heat_map(
    rounds: Sequence[RoundReport],
    histories: Sequence[ClientHistory],
    spells: Mapping[str, Sequence[Spell]],
) -> go.Figure:
    """Draw each client's band by round, with one row a client."""
    numbers = sorted({report.round for report in rounds})
    column = {number: index for index, number in enumerate(numbers)}
    named = len(histories) <= NAMED_ROWS
    shape = len(histories), len(numbers)
    scores = np.full(shape, np.nan, np.float32)
    unscored = np.full(shape, np.nan, np.float32)
    notes = np.full(shape, "", object)
    for row, history in enumerate(histories):
        for number, score in history.turns:
            cell = row, column[number]
            if score.nmi is not None:
                scores[cell] = score.band.level if score.band else -1
                if named:
                    notes[cell] = f"{score.band or 'no band'}<br>NMI {nmi_text(score)}"
            else:
                reason = f"<br>{escape(printable(score.reason or '', 90), quote=False)}"
                unscored[cell] = 1
                notes[cell] = f"{score.status}{reason}"

    labels = [label(history.name) for history in histories]
    gap = 1 if named and len(numbers) <= _MOST_OUTLINED_ROUNDS else 0
    grid: dict[str, Any] = {"x": numbers, "y": labels, "xgap": gap, "ygap": int(named)}
    grid["text"] = notes.tolist() if named else None
    figure = new_figure(numbers, max(200, 90 + 22 * len(histories)) if named else 620)
    what = "round %{x}: %{text}" if named else "round %{x}"
    grid["hovertemplate"] = f"%{{y}}<br>{what}<extra></extra>"
    colours = list(BAND_COLOURS.values())
    figure.add_heatmap(z=scores, zmin=-1, zmax=len(Band) - 1, colorscale=colours, **_CELLS, **grid)
    if not np.isnan(unscored).all():
        why = "%{text}" if named else "not measured"
        grid["hovertemplate"] = f"%{{y}}<br>round %{{x}}: {why}<extra></extra>"
        figure.add_heatmap(z=unscored, colorscale=[ORANGE, ORANGE], **_CELLS, **grid)
    rows, columns = np.nonzero(~np.isnan(unscored))
    if named and len(rows):
        x = [numbers[index] for index in columns]
        y = [labels[row] for row in rows]
        cross = {"symbol": "x-thin", "size": 7, "line": {"color": "black", "width": 1.5}}
        figure.add_scatter(x=x, y=y, mode="markers", marker=cross, hoverinfo="skip")
    for standing, marker in _MARKERS.items():
        cells = [
            (number, label(history.name))
            for history in histories
            for spell in spells.get(history.name, ())
            if spell.standing == standing
            for number in numbers[column[spell.first] : column[spell.last] + 1]
        ]
        if cells:
            x, y = map(list, zip(*cells, strict=True))
            figure.add_scatter(
                name=standing, x=x, y=y, mode="markers", marker=marker, hoverinfo="skip"
            )
    # The script opens the story of the row that was clicked.
    figure.update_layout(showlegend=False, margin_t=10, meta=_rows([h.name for h in histories]))
    figure.update_yaxes(
        type="category",
        range=[len(histories) - 0.5, -0.5],
        showticklabels=named,
        ticks="",
        title="client" if named else f"{len(histories):,} clients",
        automargin=True,
        showgrid=False,
        ticklabelstandoff=6,
        tickvals=labels if named else None,
        ticktext=[label(_shortened(h.name)) for h in histories] if named else None,
    )
    return figure


def peer_matrix(report: RoundReport, floor: float) -> go.Figure:
    """Draw the NMI between the clients of one round, with like ones side by side."""
    peers = {name: score.peer_nmi for name, score in report.clients.items() if score.peer_nmi}
    values = np.array([[own.get(other, np.nan) for other in peers] for own in peers.values()])
    order = _like_ones_together(values)
    names = [list(peers)[place] for place in order]
    labels = [label(name) for name in names]
    short = [label(_shortened(name)) for name in names]
    figure = new_figure(range(len(names)), 150 + 26 * len(names))
    scores = values[np.ix_(order, order)]
    grid: dict[str, Any] = {"x": labels, "y": labels, "xgap": 1, "ygap": 1}
    grid["hovertemplate"] = "%{y} and %{x}<br>NMI %{z:.2f}<extra></extra>"
    figure.add_heatmap(z=scores, zmin=floor, zmax=1, colorscale=NMI_COLOURS, **_CELLS, **grid)
    axis: dict[str, Any] = {"type": "category", "tickvals": labels, "ticktext": short, "ticks": ""}
    axis |= {"automargin": True, "showgrid": False, "title": None, "constrain": "domain"}
    figure.update_xaxes(tickangle=-90, constraintoward="left", **axis)
    figure.update_yaxes(range=[len(names) - 0.5, -0.5], scaleanchor="x", **axis)
    return figure.update_layout(meta=_rows(names))


def _like_ones_together(values: Floats) -> list[int]:
    if len(values) < 3:
        return list(range(len(values)))
    distances = squareform(1 - np.nan_to_num(values), checks=False)
    return list(leaves_list(linkage(distances, "average", optimal_ordering=True)).tolist())


def _rows(names: Sequence[str]) -> dict[str, Any]:
    return {"rows": {label(name): opener(name) for name in names}}


def _shortened(name: str) -> str:
    """Shorten a name, so that a phone has room for the cells. Hovering gives all of it."""
    name = short_ids(show_name(name))
    half = _LONGEST_LABEL // 2
    return name if len(name) <= _LONGEST_LABEL else f"{name[: half - 1]}…{name[-half:]}"
