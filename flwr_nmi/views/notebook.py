"""A report or a log in a notebook: plain HTML, which needs neither scripts nor Plotly."""

import os
from pathlib import Path

from flwr_nmi.log.reader import Log, load_and_warn
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.views.clients import client_histories
from flwr_nmi.views.markup import draw, tag, wrap
from flwr_nmi.views.phrases import explain
from flwr_nmi.views.tables import clients_table, figures_table, rounds_table
from flwr_nmi.views.verdict import give_verdict, lines_about_the_data

_MOST_ROWS = 10


class Rounds(list[RoundReport]):
    """A list of reports that shows itself in a notebook."""

    def _repr_html_(self) -> str:
        histories = client_histories(self)
        verdict = give_verdict(Log(Path(), {"settings": {}}, self), histories)
        parts = [tag("div", line) for line in lines_about_the_data(self)]
        parts += [wrap("p", [tag("strong", verdict.headline)])]
        parts += [tag("div", line) for line in verdict.details]
        tables = (
            rounds_table(self[-_MOST_ROWS:]) if len(self) > 1 else None,
            clients_table(histories, _MOST_ROWS),
            figures_table(self, _MOST_ROWS, _MOST_ROWS),
        )
        parts += [tag("p", table.title) + draw(table) for table in tables if table and table.rows]
        return wrap("div", [*parts, tag("small", explain("NMI"))])


def read_log(path: str | os.PathLike[str]) -> list[RoundReport]:
    """Every round of a log file, or of a folder's newest log.

    An unfinished last line is skipped with a warning. Other damage raises `LogError`.
    """
    return Rounds(load_and_warn(path).rounds)


# Set from here, so that the records need not import the views.
RoundReport._repr_html_ = lambda report: Rounds([report])._repr_html_()  # type: ignore[attr-defined]
