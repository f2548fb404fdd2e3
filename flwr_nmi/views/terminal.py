"""`flwr-nmi show`: a log in the terminal."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rich import box
from rich.console import JustifyMethod, RenderableType
from rich.table import Table as Grid
from rich.text import Text

from flwr_nmi.log.contents import Log
from flwr_nmi.log.format import LogError
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.runtime.text import printable, show_name, show_nmi
from flwr_nmi.views import clients, tables, verdict
from flwr_nmi.views.answers import about_a_client, confusions, label_mix, lines_about_the_data
from flwr_nmi.views.client_figures import figures_text, own_figures
from flwr_nmi.views.clients import ClientHistory
from flwr_nmi.views.console import alert_lines, quarantine_lines, round_lines, watching_lines
from flwr_nmi.views.events import events_of
from flwr_nmi.views.glossary import explain
from flwr_nmi.views.phrases import nmi_text, state_text
from flwr_nmi.views.verdict import Tone

_CLIENTS = 3
_EVENTS = 3
_CLASSES = 10
_FIGURE_ROWS = 4
_FIGURE_COLUMNS = 5
_LONGEST_WORD = len("heterogeneity")  # a longer heading is a name that a client chose
_MORE = "--explain says what the terms mean. --all lists every round, client and class."
_STYLES = {"good": "bold green", "bad": "bold red", "unknown": "bold yellow"}
_NUMBER = re.compile(r"[-+\d.,/e%± ]*")


def render(
    log: Log,
    client: str | None = None,
    number: int | None = None,
    everything: bool = False,
    explains: bool = False,
) -> Iterator[RenderableType]:
    """Yield the whole log, or what concerns one client, one round or both.

    `explains` adds a glossary.
    """
    rounds = log.rounds if number is None else _up_to(log.rounds, number)
    newest = next(reversed(log.rounds), None)
    log = replace(log, rounds=rounds)
    histories = clients.client_histories(rounds)
    events = [event for event in events_of(rounds) if number in (None, event.round)]
    if client is not None:
        history = clients.find_client(histories, client)
        events = [event for event in events if event.client == history.name]
        parts = [*_story(log, history, number)]
    else:
        top = verdict.give_verdict(log, histories, newest)
        parts = [_verdict(top.tone, top.headline, top.details)]
        if rounds:
            parts.insert(0, _heterogeneity(rounds))
            parts += filter(None, _tables(log, histories, number, everything))
    parts.append(tables.events_table(events, None if everything else _EVENTS))
    terms: list[str] = []
    for part in parts:
        if not isinstance(part, tables.Table):
            yield part
        elif part.rows:
            yield from draw(part)
            terms += part.terms
    glossary = map(explain, dict.fromkeys(terms)) if explains else [_MORE]
    yield Text("\n".join(["", *glossary, f"Log: {printable(str(log.path))}"]), "dim")


def _tables(
    log: Log, histories: Sequence[ClientHistory], number: int | None, everything: bool
) -> Iterator[tables.Table | None]:
    shown = log.rounds if number is None else log.rounds[-1:]
    yield tables.rounds_table(shown, everything)
    if number is None:
        yield tables.clients_table(histories, None if everything else _CLIENTS)
    else:
        scores = [(show_name(name), score) for name, score in clients.lowest_first(shown[0])]
        yield tables.scores_table(f"Clients in round {number}", "client", scores)
    yield tables.layers_table(shown)
    yield tables.figures_table(shown, _FIGURE_COLUMNS, None if everything else _FIGURE_ROWS)
    if everything or number is not None:
        yield tables.classes_table(shown[-1], log.class_names)


def draw(table: tables.Table) -> Iterator[RenderableType]:
    """Yield a table's title, grid and notes. Every cell is `Text`, so none is read as markup."""
    if not table.rows:
        return
    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name, cells in zip(table.columns, zip(*table.rows, strict=True), strict=True):
        is_numeric = all(map(_NUMBER.fullmatch, cells)) and name != "client"
        may_wrap = name in ("client", "layer", "") or " " in name or len(name) > _LONGEST_WORD
        justify: JustifyMethod = "right" if is_numeric else "left"
        grid.add_column(Text(name), justify=justify, no_wrap=not may_wrap, overflow="fold")
    for row in table.rows:
        grid.add_row(*(Text(str(cell)) for cell in row))
    yield Text(f"\n{table.title}", "bold")
    yield grid
    yield from map(Text, table.notes)


def render_news(
    report: RoundReport, before: RoundReport | None, client: str | None
) -> Iterator[Text]:
    """Yield one more round of a log that is being followed, or more about the round `before`."""
    if before and report.time and (before.round, before.time) == (report.round, report.time):
        report = replace(report, alerts=report.alerts[len(before.alerts) :])
        yield from _additions(report, before, client)
        return
    if client is None:
        yield from map(Text, round_lines(report, before))
    elif score := report.clients.get(client):
        why_not = f"{score.status}: {printable(score.reason or '')}"
        scored = f"heterogeneity {score.band or 'unknown'}. NMI {nmi_text(score)}."
        outcome = why_not if score.nmi is None else scored
        yield Text(f"NMI round {report.round}: {show_name(client)} {outcome}")
    if client is None:
        alerts = alert_lines(report) + quarantine_lines(report)
    else:
        report = _only_client(report, client)
        alerts = alert_lines(report)
    yield from (Text(line, _STYLES["bad"]) for line in alerts)
    yield from map(Text, watching_lines(report))


def _additions(report: RoundReport, before: RoundReport, client: str | None) -> Iterator[Text]:
    is_evaluated = client is None and report.evaluations != before.evaluations
    if is_evaluated and (text := figures_text([report])):
        yield Text(f"  clients: {text}")
    for alert in report.alerts:
        if client is None or alert.client in (client, None):
            yield Text(f"  {printable(alert.message)}", _STYLES["bad"])
    if report.end != before.end:
        yield Text(f"Run: {state_text(report)}.")


def _only_client(report: RoundReport, name: str) -> RoundReport:
    alerts = tuple(alert for alert in report.alerts if alert.client == name)
    problems = tuple(problem for problem in report.problems if problem.client == name)
    return replace(report, alerts=alerts, problems=problems)


def _up_to(rounds: Sequence[RoundReport], number: int) -> list[RoundReport]:
    places = [index for index, report in enumerate(rounds) if report.round == number]
    if not places:
        held = f"rounds {rounds[0].round} to {rounds[-1].round}" if rounds else "no rounds yet"
        raise LogError(f"round {number} is not in this log, which holds {held}")
    return list(rounds[: places[-1] + 1])


def _verdict(tone: Tone, headline: str, details: Sequence[str] = ()) -> Text:
    return Text("\n").join([Text(headline, _STYLES[tone]), *map(Text, details)])


def _heterogeneity(rounds: Sequence[RoundReport]) -> Text:
    """Return the band in bold, and under it the evidence."""
    band, *evidence = lines_about_the_data(rounds)
    return Text("\n").join([Text(band, "bold"), *map(Text, evidence), Text()])


def _story(log: Log, history: ClientHistory, number: int | None) -> Iterator[Text | tables.Table]:
    """Yield a client's latest turn beside its peers', its classes, and its rounds."""
    concern = about_a_client(history)
    yield _verdict(*verdict.client_verdict(history), concern.details if concern else ())
    latest, score = history.turns[-1]
    report = next(report for report in reversed(log.rounds) if report.round == latest)
    yield tables.peers_table(report, history.name)
    note, mix = label_mix(log, history)
    peers = sorted((score.peer_nmi or {}).items(), key=lambda item: -item[1])
    facts = {
        "Its heterogeneity": [history.band_text] if history.band else [],
        "It seems to label": confusions(history, log.class_names),
        f"Its label mix ({note})": [f"{name} {share:.0%}" for name, share in mix[:_CLASSES]],
        "NMI with its peers": [f"{show_name(name)} {show_nmi(value)}" for name, value in peers],
    }
    yield from (Text(f"\n{title}: {', '.join(items)}.") for title, items in facts.items() if items)
    if lines := own_figures(history):
        yield Text("\nIts own figures", "bold")
        yield from map(Text, lines)
    turns = [(str(n), score) for n, score in history.turns if number in (None, n)]
    yield tables.scores_table("Rounds", "round", turns)
    if not turns:
        yield Text(f"It was not sampled in round {number}.")
