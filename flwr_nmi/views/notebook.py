"""A report or a log in a notebook: plain HTML, which needs neither scripts nor Plotly."""

import os
from pathlib import Path

from flwr_nmi.log.contents import Log
from flwr_nmi.log.reader import load_and_warn
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.views.answers import lines_about_the_data
from flwr_nmi.views.clients import client_histories
from flwr_nmi.views.glossary import explain
from flwr_nmi.views.tables import clients_table, figures_table, rounds_table
from flwr_nmi.views.templating import new_environment
from flwr_nmi.views.verdict import give_verdict

_MOST_ROWS = 10
# It stands here because an app bundle keeps no .html files.
_TEMPLATE = """
<div>
  {% for line in data %}<div>{{ line }}</div>{% endfor %}
  <p><strong>{{ verdict.headline }}</strong></p>
  {% for line in verdict.details %}<div>{{ line }}</div>{% endfor %}
  {% for table in tables %}
  <p>{{ table.title }}</p>
  <table>
    <thead><tr>{% for column in table.columns %}<th>{{ column }}</th>{% endfor %}</tr></thead>
    {% for row in table.rows %}
    <tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
    {% endfor %}
  </table>
  {% endfor %}
  <small>{{ footnote }}</small>
</div>
"""


class Rounds(list[RoundReport]):
    """A list of reports that shows itself in a notebook."""

    def _repr_html_(self) -> str:
        histories = client_histories(self)
        verdict = give_verdict(Log(Path(), {"settings": {}}, self), histories)
        tables = (
            rounds_table(self[-_MOST_ROWS:]) if len(self) > 1 else None,
            clients_table(histories, _MOST_ROWS),
            figures_table(self, _MOST_ROWS, _MOST_ROWS),
        )
        template = new_environment().from_string(_TEMPLATE)
        return template.render(
            data=lines_about_the_data(self),
            verdict=verdict,
            tables=[table for table in tables if table and table.rows],
            footnote=explain("NMI"),
        )


def read_log(path: str | os.PathLike[str]) -> list[RoundReport]:
    """Read the rounds of a log. An unfinished last line is skipped with a warning.

    Parameters
    ----------
    path : str or Path
        A log, or a folder whose newest log is taken.

    Returns
    -------
    list of RoundReport
        Each round, with all that was added to it later.

    Raises
    ------
    LogError
        If there is no log, or it is damaged or from a newer release.
    """
    return Rounds(load_and_warn(path).rounds)


# Set from here, so that the records need not import the views.
RoundReport._repr_html_ = lambda report: Rounds([report])._repr_html_()  # type: ignore[attr-defined]
