"""`flwr-nmi show`: a log in the terminal."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median

from rich.console import RenderableType
from rich.text import Text

from flwr_nmi.log.reader import Log, LogError
from flwr_nmi.records.reports import ClientScore, RoundReport, Status
from flwr_nmi.runtime.text import plural, printable, show_name, show_nmi
from flwr_nmi.views.clients import (
    STORY_SIGNALS,
    ClientHistory,
    Event,
    client_histories,
    events_of,
    find_client,
    lowest_first,
)
from flwr_nmi.views.console import alert_lines, quarantine_lines, round_lines
from flwr_nmi.views.layers import layer_table
from flwr_nmi.views.phrases import quality_measure, state_text
from flwr_nmi.views.rich_tables import figure, footnotes, table
from flwr_nmi.views.sites import own_figures, site_table, sites_text
from flwr_nmi.views.verdict import (
    MOST_EXPLAINED,
    Tone,
    about_a_client,
    client_verdict,
    confusions,
    give_verdict,
    label_mix,
)

_FIRST_ROUNDS, _LAST_ROUNDS, _CLIENTS, _EVENTS, _CLASSES = 3, 8, 5, 4, 10
_SITES, _SITE_COLUMNS = 12, 5
_STYLES = {"good": "bold green", "bad": "bold red", "unknown": "bold yellow"}
_SCORE_COLUMNS = ("NMI", "drift band", "AMI", "CKA", "update", "examples")


def render(
    log: Log, client: str | None = None, number: int | None = None, everything: bool = False
) -> Iterator[RenderableType]:
    """The whole log, or what concerns one client, one round or both."""
    rounds = log.rounds if number is None else _up_to(log.rounds, number)
    histories = client_histories(rounds)
    shown = rounds if number is None else rounds[-1:]
    events = [event for event in events_of(rounds) if number in (None, event.round)]
    if client is not None:
        history = find_client(histories, client)
        yield _client_verdict(history)
        yield from _story(replace(log, rounds=rounds), history)
        yield from _turns(history, number)
        yield from _events([event for event in events if event.client == history.name], everything)
    else:
        newest = next(reversed(log.rounds), None)
        verdict = give_verdict(replace(log, rounds=rounds), histories, newest)
        yield _verdict(verdict.tone, verdict.headline, verdict.details)
        yield from _rounds(shown, everything)
        yield from _lowest(histories, everything) if number is None else _round_clients(shown[0])
        yield from layer_table(shown)
        yield from _sites(shown, everything)
        yield from _events(events, everything)
    yield Text(f"\nLog: {printable(str(log.path))}", "dim")


def render_news(
    report: RoundReport, before: RoundReport | None, client: str | None
) -> Iterator[Text]:
    """One more round of a log that is being followed, or more about the round `before`."""
    if before and report.time and (before.round, before.time) == (report.round, report.time):
        report = replace(report, alerts=report.alerts[len(before.alerts) :])
        yield from _additions(report, before, client)
        return
    if client is None:
        yield from map(Text, round_lines(report, before))
    elif score := report.clients.get(client):
        outcome = f"{show_nmi(score.nmi)} ({score.band})" if score.band else _why_not(score)
        yield Text(f"NMI round {report.round}: {show_name(client)} {outcome}")
    alerts = alert_lines(report if client is None else _only_client(report, client))
    alerts += quarantine_lines(report) if client is None else []
    yield from (Text(line, _STYLES["bad"]) for line in alerts)


def _additions(report: RoundReport, before: RoundReport, client: str | None) -> Iterator[Text]:
    if (
        client is None
        and report.evaluations != before.evaluations
        and (text := sites_text([report]))
    ):
        yield Text(f"  sites: {text}")
    for alert in report.alerts:
        if client is None or alert.client in (client, None):
            yield Text(f"  {printable(alert.message)}", _STYLES["bad"])
    if report.end != before.end:
        yield Text(f"Run: {state_text(report)}.")


def _only_client(report: RoundReport, name: str) -> RoundReport:
    return replace(report, alerts=tuple(a for a in report.alerts if a.client == name))


def _up_to(rounds: Sequence[RoundReport], number: int) -> list[RoundReport]:
    places = [index for index, report in enumerate(rounds) if report.round == number]
    if not places:
        held = f"rounds {rounds[0].round} to {rounds[-1].round}" if rounds else "no rounds yet"
        raise LogError(f"round {number} is not in this log, which holds {held}")
    return list(rounds[: places[-1] + 1])


def _client_verdict(history: ClientHistory) -> Text:
    concern = about_a_client(history)
    details = [concern.text, *(f"  {note}" for note in concern.notes)] if concern else []
    return _verdict(*client_verdict(history), details)


def _verdict(tone: Tone, headline: str, details: Sequence[str] = ()) -> Text:
    return Text("\n").join([Text(headline, _STYLES[tone]), *map(Text, details)])


def _rounds(rounds: Sequence[RoundReport], everything: bool) -> Iterator[RenderableType]:
    measure = quality_measure(rounds)
    optional: dict[str, Callable[[RoundReport], str | None]] = {
        **({measure.term.split()[0] + "*" * measure.is_of_part: measure.show} if measure else {}),
        "label skew": lambda r: r.skew_band and f"{figure(r.skew)} {r.skew_band}",
        "calibrated": lambda r: r.calibrated_band,
    }
    columns = {name: cell for name, cell in optional.items() if any(map(cell, rounds))}

    def row(report: RoundReport) -> list[str]:
        return [
            str(report.round),
            *(cell(report) or "-" for cell in columns.values()),
            show_nmi(report.nmi),
            report.band or report.status,
            show_nmi(report.nmi_min),
            f"{report.counts.get(Status.OK, 0)}/{sum(report.counts.values())}",
            plural(len(report.alerts), "alert") if report.alerts else "",
        ]

    title, rows = "Rounds", [row(report) for report in rounds]
    if not everything and len(rows) > _FIRST_ROUNDS + _LAST_ROUNDS + 1:
        title = f"Rounds (of {len(rows):,}; --all lists them)"
        rows[_FIRST_ROUNDS:-_LAST_ROUNDS] = [["..."]]
    yield from table(title, ("round", *columns, "NMI", "drift band", "min", "scored", ""), rows)
    if measure and measure.is_of_part:
        yield Text("* Not the sites' model: they keep a part of it to themselves.", "dim")
    if rows:
        yield from footnotes(["balanced accuracy"] * ("balanced" in " ".join(columns)))
        yield from footnotes(["label skew"] * ("label skew" in columns) + ["NMI", "drift band"])


def _lowest(histories: Sequence[ClientHistory], everything: bool) -> Iterator[RenderableType]:
    shown = histories if everything else histories[:_CLIENTS]
    rows = [
        [
            show_name(history.name),
            str(history.turns[-1][0]),
            show_nmi(history.last.nmi),
            show_nmi(history.mean),
            history.skew_text,
            history.state,
        ]
        for history in shown
    ]
    title = f"Lowest clients, at their latest round ({len(shown):,} of {len(histories):,})"
    yield from table(title, ("client", "round", "NMI", "mean", "skew", ""), rows)
    unexplained = (h for place, h in enumerate(shown) if place >= MOST_EXPLAINED or not h.trouble)
    yield from _reasons((show_name(history.name), history.last) for history in unexplained)


def _sites(rounds: Sequence[RoundReport], everything: bool) -> Iterator[RenderableType]:
    if sites := site_table(rounds, _SITE_COLUMNS):
        rows = sites.rows if everything else sites.rows[:_SITES]
        cut = f" (the worst {len(rows)} of {len(sites.rows):,})" * (len(rows) < len(sites.rows))
        yield from table(sites.title + cut, sites.columns, rows, numbers=sites.columns[1:])


def _story(log: Log, history: ClientHistory) -> Iterator[RenderableType]:
    """The client's latest turn beside its peers', and what is known of its classes."""
    number, score = history.turns[-1]
    report = next(report for report in reversed(log.rounds) if report.round == number)
    peers = [other for name, other in report.clients.items() if name != history.name]
    rows = []
    for signal in STORY_SIGNALS:
        others = [value for peer in peers if (value := getattr(peer, signal.name)) is not None]
        if (own := getattr(score, signal.name)) is not None:
            usual = figure(median(others) if others else None, ".3g")
            rows.append([signal.title, figure(own, ".3g"), usual, signal.meaning])
    yield from table(
        f"In round {number}, beside its median peer", ("", "its own", "peers", ""), rows
    )
    note, mix = label_mix(log, history)
    facts = {
        "It seems to label": ", ".join(confusions(history, log.class_names)),
        f"Its label mix ({note})": ", ".join(
            f"{name} {share:.0%}" for name, share in mix[:_CLASSES]
        ),
        "NMI with its peers": ", ".join(
            f"{show_name(name)} {show_nmi(value)}"
            for name, value in sorted((score.peer_nmi or {}).items(), key=lambda item: -item[1])
        ),
    }
    yield from (Text(f"\n{title}: {text}.") for title, text in facts.items() if text)
    if lines := own_figures(history):
        yield Text("\nIts own figures", "bold")
        yield from map(Text, lines)


def _round_clients(report: RoundReport) -> Iterator[RenderableType]:
    scores = [(show_name(name), score) for name, score in lowest_first(report)]
    yield from _scores(f"Clients in round {report.round}", "client", scores)


def _turns(history: ClientHistory, number: int | None) -> Iterator[RenderableType]:
    turns = [(str(n), score) for n, score in history.turns if number in (None, n)]
    yield from _scores("Rounds", "round", turns)
    if not turns:
        yield Text(f"It was not sampled in round {number}.")


def _scores(
    title: str, key: str, scores: list[tuple[str, ClientScore]]
) -> Iterator[RenderableType]:
    rows = [
        [
            label,
            show_nmi(score.nmi),
            score.band or score.status,
            *map(figure, (score.ami, score.cka)),
            figure(score.update_norm, ".3g"),
            figure(score.num_examples, ","),
        ]
        for label, score in scores
    ]
    yield from table(title, (key, *_SCORE_COLUMNS), rows)
    yield from footnotes(("NMI", "AMI", "CKA", "update norm") if rows else ())
    yield from _reasons((f"{key} {label}", score) for label, score in scores)


def _reasons(scores: Iterable[tuple[str, ClientScore]]) -> Iterator[Text]:
    """Each distinct reason once, with the first who had it."""
    labels: dict[str, list[str]] = {}
    for label, score in scores:
        if score.reason:
            labels.setdefault(_why_not(score), []).append(label)
    for reason, (first, *rest) in labels.items():
        yield Text(f"{first}{f' and {len(rest):,} more' if rest else ''}: {reason}")


def _events(events: Sequence[Event], everything: bool) -> Iterator[RenderableType]:
    shown = events if everything else events[-_EVENTS:]
    title = "Alerts and other events"
    title += f" (the last {len(shown)} of {len(events):,})" if len(shown) < len(events) else ""
    rows = [[str(e.round), e.term, e.text] for e in shown]
    yield from table(title, ("round", "kind", ""), rows)
    yield from footnotes(event.alert.kind for event in shown if event.alert)


def _why_not(score: ClientScore) -> str:
    return f"{score.status}: {printable(score.reason or '')}"
