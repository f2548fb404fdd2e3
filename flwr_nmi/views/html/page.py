"""Put the verdict, the charts and the settings of one or several logs on one page."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from flwr_nmi.log.reader import Log
from flwr_nmi.text import plural, printable
from flwr_nmi.views.clients import ClientHistory, all_alerts, client_histories
from flwr_nmi.views.comparison import differences, run_names
from flwr_nmi.views.html.charts import lines_chart, rounds_chart
from flwr_nmi.views.html.heatmap import NAMED_ROWS, heat_map
from flwr_nmi.views.verdict import give_verdict

_OPEN_ALERTS, _MOST_ALERTS, _MOST_ROWS = 5, 1_000, 2_000
_KEY = (
    '<p class="key"><i class="low"></i>low score <i class="high"></i>high score '
    '<i class="unscored"></i>not measured <i></i>not sampled <b>▼</b> alert</p>'
)


def render_report(logs: Sequence[Log]) -> str:
    """One HTML document that needs nothing else, not even a network."""
    parts = _run(logs[0], "h2") if len(logs) == 1 else _comparison(logs)
    template = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.substitute(body="\n".join(parts), plotly=get_plotlyjs())


def _comparison(logs: Sequence[Log]) -> Iterator[str]:
    runs = dict(zip(run_names(logs), logs, strict=True))
    yield _tag("h2", f"Comparison of {len(runs)} runs")
    yield from (_tag("p", f"Warning: {line}", "warning") for line in differences(logs))
    verdicts = {name: give_verdict(log, client_histories(log.rounds)) for name, log in runs.items()}
    rows = ((name, len(runs[name].rounds), v.headline) for name, v in verdicts.items())
    yield _table(("run", "rounds", "verdict"), rows)
    lines = {
        name: ([report.round for report in log.rounds], [report.nmi for report in log.rounds])
        for name, log in runs.items()
        if log.rounds
    }
    if lines:
        yield _chart(lines_chart(lines, logs[0].thresholds))
    for name, log in runs.items():
        yield _tag("h2", name, "run")
        yield from _run(log, "h3")


def _run(log: Log, heading: str) -> Iterator[str]:
    rounds, histories = log.rounds, client_histories(log.rounds)
    verdict = give_verdict(log, histories)
    said = _tag("strong", verdict.headline) + "".join(_tag("p", d) for d in verdict.details)
    yield f'<div class="verdict {verdict.tone}">{said}</div>'
    if log.warning:
        yield _tag("p", f"Warning: {log.warning}.", "warning")
    yield from _alerts(log, heading)
    if rounds:
        yield _tag(heading, "NMI by round")
        yield _chart(rounds_chart(rounds, histories, log.thresholds))
    if histories:
        yield from _clients(log, histories, heading)
    if layers := dict.fromkeys(layer for report in rounds for layer in report.layers or ()):
        numbers = [report.round for report in rounds]
        lines = {name: (numbers, [(r.layers or {}).get(name) for r in rounds]) for name in layers}
        yield _tag(heading, "Layers")
        yield _chart(lines_chart(lines, log.thresholds))
    yield _tag(heading, "Settings")
    data = {f"public {key}": value for key, value in log.header["data"].items()}
    facts = {"log": log.path.name, "started": log.header.get("created")} | data | log.settings
    items = (
        f"<div>{_tag('dt', key)}{_tag('dd', _plain(value))}</div>" for key, value in facts.items()
    )
    yield f"<dl>{''.join(items)}</dl>"


def _alerts(log: Log, heading: str) -> Iterator[str]:
    rows = [(number, alert.kind, alert.message) for number, alert in all_alerts(log.rounds)][::-1]
    columns = ("round", "kind", "finding")
    if rows:
        yield _tag(heading, "Alerts")
        yield _table(columns, rows[:_OPEN_ALERTS])
    if earlier := rows[_OPEN_ALERTS:]:
        title = plural(len(earlier), "earlier alert")
        title += f" (the last {_MOST_ALERTS:,})" if len(earlier) > _MOST_ALERTS else ""
        yield f"<details>{_tag('summary', title)}"
        yield f"{_table(columns, earlier[:_MOST_ALERTS])}</details>"


def _clients(log: Log, histories: Sequence[ClientHistory], heading: str) -> Iterator[str]:
    floor = min([0.6, *(r.nmi_min for r in log.rounds if r.nmi_min is not None)])
    for count in sorted({min(len(histories), most) for most in (NAMED_ROWS, _MOST_ROWS)}):
        everyone = count == len(histories)
        yield _tag(
            heading, "All clients, lowest first" if everyone else f"The {count:,} lowest clients"
        )
        yield _KEY
        yield _chart(heat_map(log.rounds, histories[:count], floor))


def _chart(figure: go.Figure) -> str:
    data = figure.to_json().replace("<", "\\u003c")  # so that no name can close the script
    return f'<div class="chart"></div><script type="application/json">{data}</script>'


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(_tag("th", column) for column in columns)
    body = "".join(f"<tr>{''.join(_tag('td', cell) for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"


def _tag(name: str, text: object, style: str = "") -> str:
    """The one way that text from a log reaches the page's markup."""
    attribute = f' class="{style}"' if style else ""
    return f"<{name}{attribute}>{escape(printable(str(text), 1_000))}</{name}>"


def _plain(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
