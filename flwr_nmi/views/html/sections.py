"""The parts of the page for one run, in the order of an operator's questions."""

import base64
import json
from collections.abc import Callable, Container, Iterator, Sequence
from itertools import takewhile
from operator import attrgetter
from typing import Any

import numpy as np

from flwr_nmi.log.reader import Log
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.records.reports import WITHHELD, Band, RoundReport, Status
from flwr_nmi.runtime.text import plural, printable, sentence, show_name, show_nmi
from flwr_nmi.views import verdict
from flwr_nmi.views.clients import STORY_SIGNALS, ClientHistory, Event, events_of, own_figures
from flwr_nmi.views.experiments import experiment_of, scoring_of, show_setting
from flwr_nmi.views.html import charts
from flwr_nmi.views.html.heatmap import NAMED_ROWS, heat_map, peer_matrix
from flwr_nmi.views.markup import (
    NODE_ID,
    banner,
    card,
    chart,
    client_button,
    data_script,
    draw,
    folded,
    html_table,
    note,
    short_ids,
    tag,
    wrap,
)
from flwr_nmi.views.phrases import evidence_text, explain, quality_measure, state_text
from flwr_nmi.views.tables import Table, classes_table, figures_table, latest_with_layers
from flwr_nmi.views.verdict import Answer

_OPEN_CONCERNS, _OPEN_EVENTS, _MOST_LISTED, _MOST_ROWS = 3, 8, 1_000, 2_000
_FIGURE_COLUMNS = 8
NMI_TITLE = "NMI between the clients' models and the global one"
_TREND_ROUNDS = 6
_USUAL_FLOOR = 0.6
_BAND_KEY = "".join(f'<span><i class="{band}"></i>{band}</span>' for band in Band) + (
    '<span><i class="no-band"></i>no band</span>'
    '<span><i class="unscored">&times;</i>not measured</span><span><i></i>not sampled</span>'
    "<span><b>▼</b>alert</span>"
)
_NODE_IDS = (
    "Clients without a name go by Flower's node id, which is shortened here. To see names, add "
    "client_name_mod to the ClientApp's mods."
)
_MOST_LINES = 50
_values_of = attrgetter(*(signal.name for signal in STORY_SIGNALS))


def run_sections(
    name: str, log: Log, histories: Sequence[ClientHistory], heading: str
) -> Iterator[str]:
    top = verdict.give_verdict(log, histories)
    yield banner(top.tone, top.headline)
    if log.warning:
        yield tag("p", f"Warning: {log.warning}.", "warning")
    if log.rounds:
        events = events_of(log.rounds)
        answers = [*verdict.about_the_data(log.rounds), *verdict.about_the_run(log.rounds)]
        yield tag("p", f"Run: {state_text(log.rounds[-1], log.has_a_writer)}.", "note")
        yield wrap("div", _key_figures(log.rounds), "figures")
        yield from _concerns(log.rounds[-1], histories, heading)
        yield from _groups(log, answers, heading)
        yield wrap("div", (card(each) for each in answers if each.term != "groups"), "answers")
        yield from _charts(log, histories, events, heading)
        yield from _table(classes_table(log.rounds[-1], log.class_names), heading)
        yield from _table(figures_table(log.rounds, _FIGURE_COLUMNS, _MOST_LISTED), heading)
        yield from _clients(name, log, histories, heading)
        yield from _peers(log, heading)
        yield from _events(events, {history.name for history in histories}, heading)
    yield _settings(log)


def _key_figures(rounds: Sequence[RoundReport]) -> Iterator[str]:
    """Each is large, with where it stood a few rounds before. The band comes first."""
    yield _band_tile(rounds)
    has_predictions = any(report.prediction_nmi is not None for report in rounds)
    nmi_of = attrgetter("prediction_nmi" if has_predictions else "nmi")
    nmi_title = "NMI on predictions" if has_predictions else "NMI on features"
    figures: dict[str, Callable[[RoundReport], str | None]] = {
        "label skew": lambda r: None if r.skew is None else f"{r.skew:.2f}",
        nmi_title: lambda r: None if nmi_of(r) is None else show_nmi(nmi_of(r)),
        **({measure.title: measure.show} if (measure := quality_measure(rounds)) else {}),
        "clients scored": lambda r: str(r.counts.get(Status.OK, 0)),
    }
    for title, show in figures.items():
        if known := [(r.round, text) for r in rounds[-_TREND_ROUNDS:] if (text := show(r))]:
            (then, before), (number, now) = known[0], known[-1]
            arrow = "▲ up from" if float(now) > float(before) else "▼ down from"
            trend = f"as in round {then}" if now == before else f"{arrow} {before} in round {then}"
            trend = trend if known[1:] else f"in round {number}"
            yield _tile(title, now, trend)


def _band_tile(rounds: Sequence[RoundReport]) -> str:
    last = rounds[-1]
    if last.band is None:
        return _tile("heterogeneity", "unknown", f"in round {last.round}")
    *_, first = takewhile(lambda report: report.band is last.band, reversed(rounds))
    since = "the old kind of band" if last.band_is_of_features else f"since round {first.round}"
    return _tile("heterogeneity", last.band, since)


def _tile(title: str, value: str, remark: str) -> str:
    parts = tag("span", title, "topic"), tag("strong", value), tag("span", remark, "note")
    return wrap("div", parts, "card")


def _concerns(last: RoundReport, histories: Sequence[ClientHistory], heading: str) -> Iterator[str]:
    """The confirmed problems, and then the suspected ones."""
    of_clients = filter(None, map(verdict.about_a_client, histories[:_MOST_LISTED]))
    answers = [*verdict.about_run_faults(last), *of_clients]
    for title, style, is_suspected in (
        ("What needs attention", "concerns", False),
        ("Being watched", "concerns suspected", True),
    ):
        cards = [card(a) for a in answers if (a.term == "suspected") is is_suspected]
        if cards:
            yield tag(heading, title) + wrap("div", cards[:_OPEN_CONCERNS], style)
        if rest := cards[_OPEN_CONCERNS:]:
            yield folded(plural(len(rest), "more client"), wrap("div", rest, style))


def _groups(log: Log, answers: Sequence[Answer], heading: str) -> Iterator[str]:
    answer = next((answer for answer in answers if answer.term == "groups"), None)
    if answer is None:
        return
    cards = []
    for number, group in enumerate(log.rounds[-1].groups, start=1):
        title = tag("span", f"Group {number}: {plural(len(group), 'client')}", "topic")
        members = wrap("div", (client_button(n) for n in group if n != WITHHELD), "members")
        cards.append(wrap("div", [title, members], "card"))
    yield from (tag(heading, answer.topic), note("groups"), wrap("div", cards, "answers groups"))
    yield tag("p", f"Try: {answer.advice}")


def _table(table: Table | None, heading: str) -> Iterator[str]:
    if table and table.rows:
        yield tag(heading, table.title) + note(*table.terms)
        yield wrap("div", [draw(table)], "scroller")


def _charts(
    log: Log, histories: Sequence[ClientHistory], events: Sequence[Event], heading: str
) -> Iterator[str]:
    rounds, numbers = log.rounds, [report.round for report in log.rounds]
    if any(report.band for report in rounds):
        figure = charts.mark_events(charts.band_chart(rounds), events)
        yield from (tag(heading, "Heterogeneity"), note("heterogeneity"), chart(figure))
    if any(report.skew is not None for report in rounds):
        figure = charts.mark_events(charts.skew_chart(rounds), events)
        yield from (tag(heading, "Label skew"), note("label skew"), chart(figure))
    yield from (tag(heading, NMI_TITLE), note("NMI"))
    yield chart(charts.mark_events(charts.rounds_chart(rounds, histories, log.thresholds), events))
    if measure := quality_measure(rounds):
        line = {measure.term: (numbers, [measure.of(report) for report in rounds])}
        figure = charts.mark_events(charts.series_chart(line, measure.style, measure.term), events)
        yield from (tag(heading, sentence(measure.title)[:-1]), note(measure.term), chart(figure))
    if latest := latest_with_layers(rounds):
        yield tag(heading, f"NMI by layer, in round {latest.round}")
        yield tag("p", "The thick line is the mean NMI, and each thin one a client's.", "note")
        yield chart(charts.depth_chart(latest, log.thresholds))
        by_round = [report.layers or {} for report in rounds]
        lines = {n: (numbers, [each.get(n) for each in by_round]) for n in latest.layers or ()}
        figure = charts.with_nmi_axis(charts.series_chart(lines, ".2f", "NMI"), log.thresholds)
        yield from (tag(heading, "NMI by layer and round"), chart(figure))


def _clients(
    name: str, log: Log, histories: Sequence[ClientHistory], heading: str
) -> Iterator[str]:
    yield tag(heading, "Clients")
    if not histories:
        yield tag("p", "This log names no client, as with per_client=False.")
        return
    data = json.dumps(stories(log, histories, name), separators=(",", ":"), allow_nan=False)
    yield f'<div class="clients"></div>{data_script(data)}'
    if any(NODE_ID.fullmatch(history.name) for history in histories):
        yield tag("p", _NODE_IDS, "note")
    yield note("heterogeneity", "label skew", "NMI", *(history.trouble for history in histories))
    is_everyone = len(histories) <= NAMED_ROWS
    who = "Clients" if is_everyone else f"The {NAMED_ROWS} that differ most,"
    yield tag(heading, f"{who} by round")
    yield wrap("p", [_BAND_KEY], "key") + chart(heat_map(log.rounds, histories[:NAMED_ROWS]))
    if not is_everyone:
        overview = histories[:_MOST_ROWS]
        title = f"An overview of {len(overview):,} clients"
        yield folded(title, chart(heat_map(log.rounds, overview)))


def _peers(log: Log, heading: str) -> Iterator[str]:
    compared = (r for r in reversed(log.rounds) if any(s.peer_nmi for s in r.clients.values()))
    if report := next(compared, None):
        peers = (score.peer_nmi.values() for score in report.clients.values() if score.peer_nmi)
        floor = min(_USUAL_FLOOR, *map(min, peers))
        yield tag(heading, f"NMI between the clients, in round {report.round}")
        yield note("peer NMI") + tag("p", "Like clients stand side by side.", "note")
        key = f'<span>NMI {floor:.2f} <i class="scale"></i>1.00</span>'
        yield wrap("p", [key], "key") + chart(peer_matrix(report, floor))


def _events(events: Sequence[Event], clients: Container[str], heading: str) -> Iterator[str]:
    def row(event: Event) -> list[str]:
        what = tag("span", event.text)
        if evidence := event.alert and evidence_text(event.alert):
            what += tag("p", f"Evidence: {evidence}.", "note")
        who = client_button(event.client) if event.client and event.client in clients else ""
        return [tag("span", f"Round {event.round}"), tag("span", event.term), what, who]

    latest, columns = events[::-1][:_MOST_LISTED], ("round", "kind", "what happened", "client")
    if latest:
        yield tag(heading, "Alerts and other events")
        yield html_table(columns, map(row, latest[:_OPEN_EVENTS]), "stacked events")
    if earlier := latest[_OPEN_EVENTS:]:
        title = plural(len(earlier), "earlier event")
        title += f", of {len(events):,} in all" if len(events) > len(latest) else ""
        yield folded(title, html_table(columns, map(row, earlier), "stacked events"))
    if latest:
        yield note(*(event.term for event in latest))


def _settings(log: Log) -> str:
    data = {f"public {key}": value for key, value in log.header["data"].items()}
    facts = {"log": log.path.name, "started": log.header.get("created")} | experiment_of(log)
    facts |= data | scoring_of(log)
    items = (wrap("div", [tag("dt", k), tag("dd", show_setting(v))]) for k, v in facts.items())
    return folded("Settings", wrap("dl", items))


def stories(log: Log, histories: Sequence[ClientHistory], run_name: str) -> dict[str, Any]:
    """A client's `turns` is a float32 table in Base64, with a row of round and signals each."""
    rows = [(number, *_values_of(score)) for h in histories for number, score in h.turns]
    turns = np.array(rows, float).clip(-1e38, 1e38)
    groups = log.rounds[-1].group_numbers()
    by_client = np.split(turns, np.cumsum([len(history.turns) for history in histories])[:-1])
    return {
        "name": show_name(run_name),
        "signals": [
            {"title": signal.title, "meaning": explain(signal.title), "peers": peers}
            for signal, peers in zip(STORY_SIGNALS, _quartiles(turns), strict=True)
        ],
        "clients": [
            _story(log, history) | {"turns": _packed(own), "group": groups.get(history.name)}
            for history, own in zip(histories, by_client, strict=True)
        ],
    }


def _story(log: Log, history: ClientHistory) -> dict[str, Any]:
    concern, last, missed = (
        verdict.about_a_client(history),
        history.last,
        history.missed[-_MOST_LINES:],
    )
    note, mix = verdict.label_mix(log, history)
    events = history.events[-_MOST_LINES:]
    return {
        "name": short_ids(show_name(history.name)),
        "fullName": show_name(history.name),
        "state": history.state,
        "concern": concern and [*map(short_ids, (concern.text, *concern.notes))],
        "band": history.band and history.band[1].level,
        "bandText": history.band_text,
        "predictionNmi": last.prediction_nmi,
        "predictionNmiText": show_nmi(last.prediction_nmi),
        "nmi": last.nmi,
        "nmiText": show_nmi(last.nmi),
        "skew": history.skew and history.skew[1],
        "skewText": history.skew_text,
        "count": len(history.turns),
        "last": history.turns[-1][0],
        "alerts": [event.round for event in history.events if event.alert],
        "events": [short_ids(f"Round {e.round}: {e.text}{_evidence(e)}") for e in events],
        "missed": [f"Round {n}, {s.status}: {printable(s.reason or '')}" for n, s in missed],
        "figures": own_figures(history),
        "confuses": verdict.confusions(history, log.class_names),
        "mixNote": sentence(note),
        "mix": [(name, round(share, 3)) for name, share in mix],
    }


def _evidence(event: Event) -> str:
    text = event.alert and evidence_text(event.alert)
    return f" Evidence: {text}." if text else ""


def _packed(turns: Floats) -> str:
    return base64.b64encode(turns.astype("<f4").tobytes()).decode()


def _quartiles(turns: Floats) -> list[list[list[float]]]:
    """For each signal, a row a round: its number, and the clients' three quartiles."""
    turns = turns[np.argsort(turns[:, 0], kind="stable")]
    found: list[list[list[float]]] = [[] for _ in STORY_SIGNALS]
    for one_round in np.split(turns, np.flatnonzero(np.diff(turns[:, 0])) + 1):
        for rows, column in zip(found, one_round.T[1:], strict=True):
            if len(known := column[np.isfinite(column)]):
                rows.append([one_round[0, 0], *np.quantile(known, [0.25, 0.5, 0.75]).tolist()])
    return found
