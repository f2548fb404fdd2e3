"""A page to send to one client. It holds no other client's name, and no value of a single one.

So it is built from the client's own records alone. Alerts' sentences are left out, as they quote
peers, and so are medians and quartiles, each of which is some client's value.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean

from flwr_nmi.log.reader import Log
from flwr_nmi.records.reports import Alert, AlertKind, RoundReport
from flwr_nmi.runtime.text import printable, show_name
from flwr_nmi.views import clients, verdict
from flwr_nmi.views.clients import ClientHistory, Event
from flwr_nmi.views.html.charts import Series, mark_events, series_chart
from flwr_nmi.views.markup import banner, card, chart, note, tag, wrap
from flwr_nmi.views.phrases import TERMS, show_time
from flwr_nmi.views.verdict import Answer

FEWEST_PEERS = 5  # their middle half is then three clients

_MOST_LINES, _MOST_CLASSES = 50, 10
_PEERS = (
    "The peers' line is the mean of the middle half of the other clients, in rounds with at least "
    f"{FEWEST_PEERS} of them."
)
_NOTHING_TO_DO = "None is needed. If the model disappoints there, tell whoever runs the server."
_TOO_FEW = "The other clients are too few to sum up without giving one away, so they are not shown."


def client_sections(log: Log, history: ClientHistory) -> Iterator[str]:
    last = log.rounds[-1]
    yield banner(*verdict.client_verdict(history))
    when = f", which ended on {show_time(last.time)}" if last.time else ""
    yield tag("p", f"As of round {last.round}{when}.", "note")
    yield wrap("div", map(card, _answers(log, history)), "answers")
    missed = (f"Round {n}, {s.status}: {printable(s.reason or '')}" for n, s in history.missed)
    mix_note, mix = verdict.label_mix(log, history)
    has_peers = len(last.clients) > FEWEST_PEERS  # a mix is estimated against theirs
    yield from _listed("It seems to label", verdict.confusions(history, log.class_names))
    yield from _listed(
        "Its own figures", clients.own_figures(history)[bool(clients.serving_text(history)) :]
    )
    yield from _listed("Alerts and other events", [*map(_event, history.events)])
    yield from _listed("Missed rounds", [*missed])
    shares = [f"{name} {share:.0%}" for name, share in mix[:_MOST_CLASSES] if has_peers]
    yield from _listed(f"Its label mix ({mix_note})", shares)
    yield from _signals(log.rounds, history)


def _answers(log: Log, history: ClientHistory) -> Iterator[Answer]:
    concern, problem = verdict.about_a_client(history), next(iter(history.problems), None)
    is_badly_served = problem and problem.kind is AlertKind.CLIENT_UNDERSERVED
    if concern and problem and not is_badly_served:
        text = concern.text if problem.status else _without_peers(problem.alert, problem.since)
        yield Answer("What is wrong" if problem.confirmed else "What is unusual", text)
    if history.band:
        yield Answer("How far its data lies from the rest", history.band_text, "heterogeneity")
    if served := clients.serving_text(history):
        is_worst = history.name in log.rounds[-1].served_worst
        since = f" since round {problem.since}" if problem and is_badly_served else ""
        served += f". That is far worse than at most clients{since}" * bool(is_worst or since)
        yield Answer("How well the model serves it", served)
    for cause, since_round in log.rounds[-1].run_faults.items():
        yield Answer("The whole run is at fault", f"{cause}, since round {since_round}")
    model = verdict.about_the_model(log.rounds)
    yield Answer("The global model", model.text, model.term)
    yield Answer("Next step", (concern and concern.advice) or _NOTHING_TO_DO)


def _event(event: Event) -> str:
    if event.alert is None:
        return f"Round {event.round}: {event.text}"
    return _without_peers(event.alert, event.round)


def _without_peers(alert: Alert, number: int) -> str:
    what = TERMS[alert.kind] + f" ({alert.cause})" * bool(alert.cause)
    own = "; ".join(f"{evidence.name}: {evidence.value:z.3g}" for evidence in alert.evidence)
    return f"Round {number}, {alert.kind}: {what}." + f" Evidence: {own}." * bool(own)


def _listed(title: str, lines: Sequence[str]) -> Iterator[str]:
    if lines:
        yield tag("h2", title) + wrap("ul", (tag("li", line) for line in lines[-_MOST_LINES:]))


def _signals(rounds: Sequence[RoundReport], history: ClientHistory) -> Iterator[str]:
    if found := clients.evaluation_series(history):
        metric, series = show_name(found[0]), ([n for n, _ in found[1]], [v for _, v in found[1]])
        figure = series_chart({show_name(history.name): series}, ".2f", metric)
        yield tag("h2", f"The model's {metric} on its own data")
        yield chart(mark_events(figure, history.events))
    has_peers = False
    others = [[s for name, s in r.clients.items() if name != history.name] for r in rounds]
    for signal in clients.STORY_SIGNALS:
        own = [getattr(score, signal.name) for _, score in history.turns]
        if all(value is None for value in own):
            continue
        lines: dict[str, Series] = {show_name(history.name): ([n for n, _ in history.turns], own)}
        peers = [_middle([getattr(score, signal.name) for score in each]) for each in others]
        if any(value is not None for value in peers):
            lines["its peers"], has_peers = ([report.round for report in rounds], peers), True
        title = signal.title[:1].upper() + signal.title[1:]
        figure = mark_events(series_chart(lines, ".3g", signal.title), history.events)
        yield tag("h2", title) + note(signal.title) + chart(figure)
    yield tag("p", _PEERS if has_peers else _TOO_FEW, "note")


def _middle(values: Sequence[float | None]) -> float | None:
    known = sorted(value for value in values if value is not None)
    quarter = len(known) // 4
    return fmean(known[quarter:-quarter]) if len(known) >= FEWEST_PEERS else None
