"""`flwr-nmi show`: a log as Rich tables. Every cell is `Text`, so nothing is read as markup."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from flwr_nmi.log.reader import Log, LogError
from flwr_nmi.records import ClientScore, RoundReport, Status
from flwr_nmi.text import plural, printable, show_name, show_nmi
from flwr_nmi.views.clients import ClientHistory, all_alerts, client_histories, lowest_first
from flwr_nmi.views.console import alert_lines, quarantine_lines, round_lines
from flwr_nmi.views.verdict import Verdict, give_verdict

_FIRST_ROUNDS, _LAST_ROUNDS, _CLIENTS, _ALERTS = 3, 12, 5, 10
_STYLES = {"good": "bold green", "bad": "bold red", "unknown": "bold yellow"}
_NUMBERS = {"round", "NMI", "min", "max", "mean", "AMI", "CKA", "update", "examples", "scored"}
_SCORE_COLUMNS = ("NMI", "band", "AMI", "CKA", "update", "examples")


def render(
    log: Log, client: str | None = None, number: int | None = None, everything: bool = False
) -> Iterator[RenderableType]:
    """The whole log, or what concerns one client, one round or both."""
    rounds = log.rounds if number is None else _up_to(log.rounds, number)
    histories = client_histories(rounds)
    shown = rounds if number is None else rounds[-1:]
    if client is not None:
        history = _find_client(histories, client)
        yield _verdict(_client_verdict(history))
        yield from _turns(history, number)
        yield from _alerts([_only_client(report, history.name) for report in shown], everything)
    else:
        yield _verdict(give_verdict(replace(log, rounds=rounds), histories))
        yield from _rounds(shown, everything)
        yield from _lowest(histories, everything) if number is None else _round_clients(shown[0])
        yield from _alerts(shown, everything)
    yield Text(f"\nLog: {printable(str(log.path))}", "dim")


def render_news(
    report: RoundReport, before: RoundReport | None, client: str | None
) -> Iterator[Text]:
    """One more round of a log that is being followed."""
    if client is None:
        yield from map(Text, round_lines(report, before))
    elif score := report.clients.get(client):
        outcome = f"{show_nmi(score.nmi)} ({score.band})" if score.band else _why_not(score)
        yield Text(f"NMI round {report.round}: {show_name(client)} {outcome}")
    alerts = alert_lines(report if client is None else _only_client(report, client))
    alerts += quarantine_lines(report) if client is None else []
    yield from (Text(line, _STYLES["bad"]) for line in alerts)


def _only_client(report: RoundReport, name: str) -> RoundReport:
    return replace(report, alerts=tuple(a for a in report.alerts if a.client == name))


def _up_to(rounds: Sequence[RoundReport], number: int) -> list[RoundReport]:
    places = [index for index, report in enumerate(rounds) if report.round == number]
    if not places:
        held = f"rounds {rounds[0].round} to {rounds[-1].round}" if rounds else "no rounds yet"
        raise LogError(f"round {number} is not in this log, which holds {held}")
    return list(rounds[: places[-1] + 1])


def _find_client(histories: Sequence[ClientHistory], name: str) -> ClientHistory:
    known = {show_name(history.name): history for history in histories} | {
        s.name: s for s in histories
    }
    if name in known:
        return known[name]
    closest = ", ".join(map(show_name, difflib.get_close_matches(name, known, cutoff=0)))
    hint = f"closest: {closest}" if closest else "it names no clients"
    raise LogError(f'client "{show_name(name)}" is not in this log; {hint}')


def _client_verdict(history: ClientHistory) -> Verdict:
    name = show_name(history.name)
    if history.trouble:
        return Verdict(
            "bad", f"{name} needs attention since round {history.since} ({history.trouble}).", []
        )
    if history.last.nmi is None:
        return Verdict("unknown", f"Cannot tell: {name} was not scored in its last round.", [])
    return Verdict("good", f"{name} has no open alert.", [])


def _verdict(verdict: Verdict) -> Text:
    return Text("\n").join(
        [Text(verdict.headline, _STYLES[verdict.tone]), *map(Text, verdict.details)]
    )


def _rounds(rounds: Sequence[RoundReport], everything: bool) -> Iterator[RenderableType]:
    calibrated = any(report.calibrated_band or report.calibration_reason for report in rounds)

    def row(report: RoundReport) -> list[str]:
        scored = f"{report.counts.get(Status.OK, 0)}/{sum(report.counts.values())}"
        return [
            str(report.round),
            show_nmi(report.nmi),
            report.band or report.status,
            *([report.calibrated_band or "-"] if calibrated else []),
            *map(show_nmi, (report.nmi_min, report.nmi_max)),
            scored,
            plural(len(report.alerts), "alert") if report.alerts else "",
        ]

    title, rows = "Rounds", [row(report) for report in rounds]
    if not everything and len(rows) > _FIRST_ROUNDS + _LAST_ROUNDS + 1:
        title = f"Rounds (of {len(rows):,}; --all lists them)"
        rows[_FIRST_ROUNDS:-_LAST_ROUNDS] = [["..."]]
    columns = (
        "round",
        "NMI",
        "band",
        *(["calibrated"] if calibrated else []),
        "min",
        "max",
        "scored",
        "",
    )
    yield from _table(title, columns, rows)


def _lowest(histories: Sequence[ClientHistory], everything: bool) -> Iterator[RenderableType]:
    shown = histories if everything else histories[:_CLIENTS]
    rows = [
        [
            show_name(history.name),
            str(history.turns[-1][0]),
            show_nmi(history.last.nmi),
            history.last.band or history.last.status,
            show_nmi(history.mean),
            f"{history.trouble} since round {history.since}" if history.trouble else "",
        ]
        for history in shown
    ]
    title = f"Lowest clients, at their latest round ({len(shown):,} of {len(histories):,})"
    yield from _table(title, ("client", "round", "NMI", "band", "mean", ""), rows)
    yield from _reasons((show_name(s.name), s.last) for s in shown if s.trouble)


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
            *map(_figure, (score.ami, score.cka)),
            _figure(score.update_norm, ".3g"),
            _figure(score.num_examples, ","),
        ]
        for label, score in scores
    ]
    yield from _table(title, (key, *_SCORE_COLUMNS), rows)
    yield from _reasons((f"{key} {label}", score) for label, score in scores)


def _reasons(scores: Iterable[tuple[str, ClientScore]]) -> Iterator[Text]:
    """Each distinct reason once, with the first who had it."""
    labels: dict[str, list[str]] = {}
    for label, score in scores:
        if score.reason:
            labels.setdefault(_why_not(score), []).append(label)
    for reason, (first, *rest) in labels.items():
        yield Text(f"{first}{f' and {len(rest):,} more' if rest else ''}: {reason}")


def _alerts(rounds: Sequence[RoundReport], everything: bool) -> Iterator[RenderableType]:
    alerts = all_alerts(rounds)
    shown = alerts if everything else alerts[-_ALERTS:]
    title = "Alerts" if shown == alerts else f"Alerts (the last {len(shown)} of {len(alerts):,})"
    rows = [[str(number), alert.kind, printable(alert.message)] for number, alert in shown]
    yield from _table(title, ("round", "kind", ""), rows)


def _table(title: str, names: Sequence[str], rows: list[list[str]]) -> Iterator[RenderableType]:
    if not rows:
        return
    columns = (
        Column(
            name,
            justify="right" if name in _NUMBERS else "left",
            no_wrap=name not in ("client", ""),
            overflow="fold",
        )
        for name in names
    )
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    yield Text(f"\n{title}", "bold")
    yield table


def _why_not(score: ClientScore) -> str:
    return f"{score.status}: {printable(score.reason or '')}"


def _figure(value: float | None, style: str = ".2f") -> str:
    return "-" if value is None else format(value, style)
