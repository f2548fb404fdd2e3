"""A page to send to one client. It holds no other client's name, and no value of a single one.

So it is built from the client's own records alone. Alerts' sentences are left out, as they quote
peers, and so are medians and quartiles, each of which is some client's value.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from flwr_nmi.log.contents import Log
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import AlertKind, Evidence, Problem
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.records.statuses import Status
from flwr_nmi.records.verdict import trouble_in_words
from flwr_nmi.runtime.text import printable, sentence, show_name
from flwr_nmi.views.answers import Answer, about_the_model, confusions, label_mix
from flwr_nmi.views.client_figures import latest_figure_lines, serving_text
from flwr_nmi.views.clients import STORY_SIGNALS, ClientHistory
from flwr_nmi.views.events import Event
from flwr_nmi.views.html.charts import Series, mark_events, series_chart
from flwr_nmi.views.html.sections import Section
from flwr_nmi.views.phrases import RETURNS_WHEN, show_time
from flwr_nmi.views.verdict import Tone

FEWEST_PEERS = 5  # their middle half is then three clients

_MOST_LINES = 50
_MOST_CLASSES = 10
_PEERS = (
    "Your peers' line is the mean of the middle half of the other clients, in rounds with at least "
    f"{FEWEST_PEERS} of them."
)
_TOO_FEW = "The other clients are too few to sum up without giving one away, so they are not shown."
_NOTHING_TO_DO = "None is needed. If the model disappoints you, tell whoever runs the server."
_IF_SERVED_BADLY = (
    "Check whether your data has changed, or is prepared in another way than was agreed. If not, "
    "tell whoever runs the server."
)
_IF_UNCLEAR = "Check your labels, then your inputs, then your learning rate."
_NEXT_STEPS: dict[Cause | Status | None, str] = {
    Cause.RELABELLED: "Check your mapping from class names to numbers, and any recent relabelling.",
    Cause.INPUTS: "Look at a few of your samples after preprocessing: scale, order and blanks.",
    Cause.OTHER_INPUTS: "If you have a new device or new preprocessing on purpose, none is needed.",
    Cause.STALLED: "Check your data loader and rate, and that you send back the model you train.",
    Cause.WRONG_START: "Load the weights that you receive into the model that you then train.",
    Cause.EXAMPLE_COUNT: "Report the number of your samples as num-examples.",
    Cause.DIVERGED: "Lower your learning rate, and check the scale of your inputs and for NaN.",
    Status.FAILED: "Check that your node is up and reachable, and read its log.",
    Status.INCOMPATIBLE: "Check that you run the same version of the app as the server.",
}
_EVENTS = {
    "quarantine": "Your weights are left out of the aggregate",
    "return": "Your weights are back in the aggregate",
    "recovery": "You have recovered",
    "departure": "You have been away for long, so what was open is closed",
    "suspicion": "A suspicion has ended, unproven",
}


@dataclass(frozen=True)
class ClientPage:
    tone: Tone
    headline: str
    as_of: str
    answers: Sequence[Answer]
    sections: Sequence[Section]
    closing_remark: str


def client_page(log: Log, history: ClientHistory) -> ClientPage:
    """Gather what the page for one client shows."""
    last = log.rounds[-1]
    as_of = f"As of round {last.round}"
    if last.time:
        as_of += f", which ended on {show_time(last.time)}"
    signals, has_peers = _signals(log.rounds, history)
    return ClientPage(
        *_verdict(history),
        as_of=f"{as_of}.",
        answers=list(_answers(log, history)),
        sections=[*_lists(log, history), *_evaluation(history), *signals],
        closing_remark=_PEERS if has_peers else _TOO_FEW,
    )


def _verdict(history: ClientHistory) -> tuple[Tone, str]:
    if history.problems:
        problem = history.problems[0]
        trouble = f"you have {trouble_in_words(problem)} since round {problem.since}"
        if problem.confirmed:
            return "bad", f"Needs attention: {trouble}."
        return "unknown", sentence(f"{trouble}, but no fault is proven")
    if not history.last.is_measured:
        return "unknown", "Cannot tell: you were not scored in your last round."
    if history.is_served_badly:
        return "unknown", "The model works badly on your data, and no cause has been found."
    if history.judged_in is None:
        return "unknown", "Cannot tell: you were in no round that could be judged."
    return "good", f"No fault was found in your training{history.dated(history.judged_in)}."


def _answers(log: Log, history: ClientHistory) -> Iterator[Answer]:
    last = log.rounds[-1]
    problem = next(iter(history.problems), None)
    yield Answer("Your next step", _next_step(history, problem))
    if problem and problem.status:
        yield Answer("What is wrong", printable(history.last.reason or problem.message))
    elif problem and problem.evidence:
        topic = f"What was measured in round {problem.as_of}"
        yield Answer(topic, sentence(_own_figures(problem.evidence)))
    if history.name in last.quarantined:
        yield Answer("Quarantine", f"Your weights are left out; {RETURNS_WHEN}.", "quarantine")
    if served := serving_text(history, whose="your"):
        if history.name in last.served_worst:
            served += ". That is far worse than at most clients"
        yield Answer("How well the model serves you", sentence(served))
    if history.band:
        yield Answer("How far your data lies from the rest", history.band_text, "heterogeneity")
    for cause, since in last.run_faults.items():
        yield Answer("The whole run is at fault", f"{cause}, since round {since}")
    model = about_the_model(log.rounds)
    yield Answer("The global model", sentence(model.text), model.term)


def _next_step(history: ClientHistory, problem: Problem | None) -> str:
    if problem is None:
        return _IF_SERVED_BADLY if history.is_served_badly else _NOTHING_TO_DO
    if problem.kind is AlertKind.CLIENT_UNDERSERVED:
        return _IF_SERVED_BADLY
    return _NEXT_STEPS.get(problem.cause or problem.status, _IF_UNCLEAR)


def _own_figures(evidence: Sequence[Evidence]) -> str:
    """Quote evidence without what it is compared with, which may be another client's figure."""
    figures = (f"{each.name.replace('its ', 'your ')}: {each.value:z.3g}" for each in evidence)
    return "; ".join(figures)


def _lists(log: Log, history: ClientHistory) -> Iterator[Section]:
    mix_note, mix = label_mix(log, history)
    if len(log.rounds[-1].clients) <= FEWEST_PEERS:  # a mix is estimated against the peers'
        mix = []
    lists = {
        "You seem to label": confusions(history, log.class_names),
        "Your own figures": latest_figure_lines(history),
        "Alerts and other events": [_event(event) for event in history.events],
        "Missed rounds": [
            f"Round {number}, {score.status}: {printable(score.reason or '')}"
            for number, score in history.missed
        ],
        f"Your label mix ({mix_note})": [f"{n} {share:.0%}" for n, share in mix[:_MOST_CLASSES]],
    }
    for title, lines in lists.items():
        if lines:
            yield Section(title, title, lines=lines[-_MOST_LINES:])


def _event(event: Event) -> str:
    if event.alert is None:
        return f"Round {event.round}: {_EVENTS[event.kind]}."
    text = f"Round {event.round}: An alert was raised."
    if evidence := _own_figures(event.alert.evidence):
        text += f" Evidence: {evidence}."
    return text


def _evaluation(history: ClientHistory) -> Iterator[Section]:
    if found := history.evaluation_series:
        metric, values = found
        line = [number for number, _ in values], [value for _, value in values]
        figure = mark_events(series_chart({"you": line}, ".2f", metric), history.events)
        yield Section("evaluation", f"The model's {show_name(metric)} on your data", figure=figure)


def _signals(rounds: Sequence[RoundReport], history: ClientHistory) -> tuple[list[Section], bool]:
    """Return a chart of each signal, and whether any shows the peers."""
    sections = []
    has_peers = False
    others = [
        [score for name, score in report.clients.items() if name != history.name]
        for report in rounds
    ]
    for signal in STORY_SIGNALS:
        own = [getattr(score, signal.name) for _, score in history.turns]
        if all(value is None for value in own):
            continue
        lines: dict[str, Series] = {"you": ([number for number, _ in history.turns], own)}
        peers = [_middle([getattr(score, signal.name) for score in each]) for each in others]
        if any(value is not None for value in peers):
            lines["your peers"] = [report.round for report in rounds], peers
            has_peers = True
        figure = mark_events(series_chart(lines, ".3g", signal.title), history.events)
        title = sentence(signal.title)[:-1]
        sections.append(Section(signal.name, title, signal.title, figure=figure))
    return sections, has_peers


def _middle(values: Sequence[float | None]) -> float | None:
    """Return the mean of the middle half, if there are enough values to hide each one."""
    known = sorted(value for value in values if value is not None)
    quarter = len(known) // 4
    return fmean(known[quarter:-quarter]) if len(known) >= FEWEST_PEERS else None
