"""The parts of the page for one run, in the order of an operator's questions."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import plotly.graph_objects as go

from flwr_nmi.log.reader import Log
from flwr_nmi.records.reports import WITHHELD
from flwr_nmi.runtime.text import plural, show_name
from flwr_nmi.views.clients import ClientHistory, Event, events_of
from flwr_nmi.views.html.charts import lines_chart, mark_events, rounds_chart, series_chart
from flwr_nmi.views.html.heatmap import NAMED_ROWS, heat_map
from flwr_nmi.views.html.stories import stories
from flwr_nmi.views.markup import table, tag, wrap
from flwr_nmi.views.phrases import TERMS, explain, quality_measure
from flwr_nmi.views.sites import site_table
from flwr_nmi.views.verdict import Answer, about_a_client, about_the_run, give_verdict

_OPEN_CONCERNS, _OPEN_EVENTS, _MOST_LISTED, _MOST_ROWS = 5, 8, 1_000, 2_000
_SITE_COLUMNS = 8
_SIGNS = {"good": "✓", "bad": "!", "unknown": "?"}
_KEY = (
    '<p class="key"><span><i class="low"></i>low NMI</span>'
    '<span><i class="high"></i>high NMI</span>'
    '<span><i class="unscored">&times;</i>not measured</span><span><i></i>not sampled</span>'
    "<span><b>▼</b>alert</span></p>"
)


def run_sections(log: Log, histories: Sequence[ClientHistory], heading: str) -> Iterator[str]:
    verdict = give_verdict(log, histories)
    sign = f'<span class="sign" aria-hidden="true">{_SIGNS[verdict.tone]}</span>'
    yield wrap("div", [sign, tag("strong", verdict.headline)], f"verdict {verdict.tone}")
    if log.warning:
        yield tag("p", f"Warning: {log.warning}.", "warning")
    if log.rounds:
        events = events_of(log.rounds)
        answers = about_the_run(log.rounds)
        yield wrap(
            "div", (_card(answer) for answer in answers if answer.term != "groups"), "answers"
        )
        yield from _concerns(histories, heading)
        yield from _groups(log, answers, heading)
        yield from _sites(log, heading)
        yield from _charts(log, histories, events, heading)
        yield from _clients(log, histories, heading)
        yield from _events(events, heading)
    yield _settings(log)


def chart(figure: go.Figure) -> str:
    return f'<div class="chart"></div>{_data(figure.to_json())}'


def note(*terms: str) -> str:
    return tag(
        "p", " ".join(explain(term) for term in dict.fromkeys(terms) if term in TERMS), "note"
    )


def _card(answer: Answer) -> str:
    parts = [tag("span", answer.topic, "topic"), tag("p", answer.text, "text")]
    for title, text in (("Evidence", answer.evidence), ("Try", answer.advice)):
        parts += [wrap("p", [f"<b>{title}:</b> ", tag("span", text)])] if text else []
    parts += [note(answer.term)] if answer.term else []
    parts += [_opener(answer.client)] if answer.client is not None else []
    return wrap("div", parts, "card")


def _opener(name: str) -> str:
    """The script finds the client by this text."""
    return tag("button", show_name(name), "client")


def _concerns(histories: Sequence[ClientHistory], heading: str) -> Iterator[str]:
    cards = [_card(concern) for concern in map(about_a_client, histories[:_MOST_LISTED]) if concern]
    if cards:
        yield tag(heading, "Who needs attention")
        yield wrap("div", cards[:_OPEN_CONCERNS], "concerns")
    if rest := cards[_OPEN_CONCERNS:]:
        yield _folded(plural(len(rest), "more client"), wrap("div", rest, "concerns"))


def _groups(log: Log, answers: Sequence[Answer], heading: str) -> Iterator[str]:
    answer = next((answer for answer in answers if answer.term == "groups"), None)
    if answer is None:
        return
    cards = [
        wrap(
            "div",
            [
                tag("span", f"Group {number}: {plural(len(group), 'client')}", "topic"),
                wrap("div", (_opener(name) for name in group if name != WITHHELD), "members"),
            ],
            "card",
        )
        for number, group in enumerate(log.rounds[-1].groups, start=1)
    ]
    yield from (tag(heading, answer.topic), note("groups"), wrap("div", cards, "answers groups"))
    yield tag("p", f"Try: {answer.advice}")


def _sites(log: Log, heading: str) -> Iterator[str]:
    if sites := site_table(log.rounds, _SITE_COLUMNS):
        yield tag(heading, sites.title)
        yield wrap("div", [table(sites.columns, sites.rows[:_MOST_LISTED])], "scroller sites")
        yield tag("p", "As the sites reported them, the worst first. Nothing checks them.", "note")


def _charts(
    log: Log, histories: Sequence[ClientHistory], events: Sequence[Event], heading: str
) -> Iterator[str]:
    rounds, numbers = log.rounds, [report.round for report in log.rounds]
    if measure := quality_measure(rounds):
        line = {measure.term: (numbers, [measure.of(report) for report in rounds])}
        figure = mark_events(series_chart(line, ".3g" if measure.term == "loss" else ".0%"), events)
        yield from (tag(heading, measure.title.capitalize()), note(measure.term), chart(figure))
    if any(report.skew is not None for report in rounds):
        figure = series_chart({"skew": (numbers, [r.skew for r in rounds])}, ".2f", is_share=True)
        yield from (tag(heading, "Data skew"), note("skew"), chart(mark_events(figure, events)))
    yield from (tag(heading, "Drift"), note("NMI", "drift band"))
    yield chart(mark_events(rounds_chart(rounds, histories, log.thresholds), events))
    if layers := dict.fromkeys(layer for report in rounds for layer in report.layers or ()):
        lines = {name: (numbers, [(r.layers or {}).get(name) for r in rounds]) for name in layers}
        yield from (tag(heading, "NMI by layer"), chart(lines_chart(lines, log.thresholds)))


def _clients(log: Log, histories: Sequence[ClientHistory], heading: str) -> Iterator[str]:
    yield tag(heading, "Clients")
    if not histories:
        yield tag("p", "This log names no client, as with per_client=False.")
        return
    data = json.dumps(stories(log, histories), separators=(",", ":"), allow_nan=False)
    yield f'<div class="clients"></div>{_data(data)}'
    yield note("NMI", "skew", *(h.trouble for h in histories if h.trouble))
    floor = min([0.6, *(r.nmi_min for r in log.rounds if r.nmi_min is not None)])
    is_everyone = len(histories) <= NAMED_ROWS
    yield tag(heading, "Clients by round" if is_everyone else f"The {NAMED_ROWS} lowest, by round")
    yield _KEY + chart(heat_map(log.rounds, histories[:NAMED_ROWS], floor))
    if not is_everyone:
        overview = histories[:_MOST_ROWS]
        title = f"An overview of {len(overview):,} clients"
        yield _folded(title, chart(heat_map(log.rounds, overview, floor)))


def _events(events: Sequence[Event], heading: str) -> Iterator[str]:
    latest, columns = events[::-1][:_MOST_LISTED], ("round", "kind", "what happened")
    rows = [(f"Round {e.round}", e.term, e.text) for e in latest]
    if rows:
        yield tag(heading, "Alerts and other events")
        yield table(columns, rows[:_OPEN_EVENTS], "stacked events")
    if earlier := rows[_OPEN_EVENTS:]:
        title = plural(len(earlier), "earlier event")
        title += f", of {len(events):,} in all" if len(events) > len(rows) else ""
        yield _folded(title, table(columns, earlier, "stacked events"))
    if terms := [kind for _, kind, _ in rows if kind in TERMS]:
        yield note(*terms)


def _settings(log: Log) -> str:
    data = {f"public {key}": value for key, value in log.header["data"].items()}
    facts = {"log": log.path.name, "started": log.header.get("created")} | data | log.settings
    items = (
        wrap("div", [tag("dt", key), tag("dd", _plain(value))]) for key, value in facts.items()
    )
    return _folded("Settings", wrap("dl", items))


def _folded(title: str, markup: str) -> str:
    return wrap("details", [tag("summary", title), markup])


def _data(text: str) -> str:
    escaped = text.replace("<", "\\u003c")  # so that no name can close the script
    return f'<script type="application/json">{escaped}</script>'


def _plain(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
