"""A report or a log in a notebook: plain HTML, which needs neither scripts nor Plotly."""

from pathlib import Path

from flwr_nmi.log.reader import Log
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.runtime.text import show_name, show_nmi
from flwr_nmi.views.clients import client_histories
from flwr_nmi.views.markup import table, tag, wrap
from flwr_nmi.views.phrases import Measure, explain, quality_measure
from flwr_nmi.views.sites import site_table
from flwr_nmi.views.verdict import give_verdict

_MOST_ROWS = 10


def render_notebook(rounds: list[RoundReport]) -> str:
    histories = client_histories(rounds)
    verdict = give_verdict(Log(Path(), {"settings": {}}, rounds), histories)
    parts = [
        wrap("p", [tag("strong", verdict.headline)]),
        *(tag("div", d) for d in verdict.details),
    ]
    if len(rounds) > 1:
        measure = quality_measure(rounds) or Measure("accuracy", is_of_part=False)
        rows = (
            (
                r.round,
                measure.show(r) or "-",
                r.skew_band or "-",
                show_nmi(r.nmi),
                r.health or "-",
            )
            for r in rounds[-_MOST_ROWS:]
        )
        parts.append(table(("round", measure.title, "label skew", "NMI", "health"), rows))
    if shown := histories[:_MOST_ROWS]:
        lowest = ((show_name(h.name), show_nmi(h.last.nmi), h.state) for h in shown)
        parts.append(table((f"client ({len(shown)} of {len(histories):,})", "NMI", ""), lowest))
    if sites := site_table(rounds, _MOST_ROWS):
        parts += [tag("p", sites.title), table(sites.columns, sites.rows[:_MOST_ROWS])]
    return wrap("div", [*parts, tag("small", explain("NMI"))])
