"""What happened in a run: its events, and each client's history and own figures."""

import difflib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from flwr_nmi.log.reader import LogError
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.records.bands import Band
from flwr_nmi.records.figures import by_metric, direction, mean_figures, training_figures
from flwr_nmi.records.problems import Alert, AlertKind, Problem
from flwr_nmi.records.reports import WITHHELD, ClientScore, RoundReport
from flwr_nmi.records.statuses import Status
from flwr_nmi.records.verdict import trouble_in_words
from flwr_nmi.runtime.text import plural, printable, sentence, show_name
from flwr_nmi.views.phrases import MODEL_WAS_RESET

Kind = Literal[
    "alert",
    "recovery",
    "quarantine",
    "return",
    "departure",
    "damage",
    "restart",
    "band change",
    "suspicion",
]

_IN_A_STORY = (
    "prediction_nmi",
    "nmi",
    "update_norm",
    "output_shift",
    "reversal",
    "unexplained_shift",
)
STORY_SIGNALS = [signal for signal in SIGNALS if signal.name in _IN_A_STORY]
_MOST_QUOTED = 3
_FAR_WORSE = 0.75  # of the best that a client's own evaluation has been


@dataclass(frozen=True)
class Event:
    round: int
    kind: Kind
    client: str | None
    text: str
    alert: Alert | None = None

    @property
    def term(self) -> str:
        """An alert goes by its own kind."""
        return self.alert.kind if self.alert else self.kind


def events_of(rounds: Sequence[RoundReport]) -> list[Event]:
    events: list[Event] = []
    held: tuple[str, ...] = ()
    for before, report in zip([None, *rounds], rounds, strict=False):
        newly_held = [name for name in report.quarantined if name not in held]
        if WITHHELD in report.quarantined:  # without names, only their number shows a newcomer
            newly_held = [*report.quarantined[len(before.quarantined) if before else 0 :]]
        events += _of_round(report, before, newly_held)
        held = report.held_after(held)
    return events


def _of_round(
    report: RoundReport, before: RoundReport | None, newly_held: Sequence[str]
) -> Iterator[Event]:
    number = report.round
    if report.restarted:
        resumed = "The server restarted, and the run was resumed."
        yield Event(number, "restart", None, MODEL_WAS_RESET if report.model_was_reset else resumed)
    if report.band_change:
        yield Event(number, "band change", None, str(report.band_change))
    has_run_alert = any(alert.kind is AlertKind.RUN_FAULT for alert in report.alerts)
    if report.damage and not (before and before.damage) and not has_run_alert:  # an old log
        yield Event(number, "damage", None, sentence(printable(report.damage)))
    if before and before.damage and not report.damage:
        yield Event(number, "recovery", None, "The model is repaired.")
    for alert in report.alerts:
        yield Event(number, "alert", alert.client, printable(alert.message), alert)
    if before:
        yield from _lapsed_suspicions(before, report)
    changes: list[tuple[Kind, Sequence[str], str]] = [
        ("quarantine", newly_held, "is left out of the aggregate"),
        ("recovery", report.recovered, "has recovered"),
        ("return", report.returned, "is back in the aggregate"),
        ("departure", report.departed, "has left, so it needs no more attention"),
    ]
    for kind, names, what in changes:
        for name in names:
            who = "A client" if name == WITHHELD else show_name(name)
            yield Event(number, kind, name, f"{who} {what}.")


def _lapsed_suspicions(before: RoundReport, report: RoundReport) -> Iterator[Event]:
    """A suspicion raises no alert, so without this it would leave no trace once it has ended."""
    still_open = {(problem.client, problem.check) for problem in report.problems}
    for problem in before.problems:
        is_named = problem.client not in (None, WITHHELD)
        if is_named and not problem.confirmed and (problem.client, problem.check) not in still_open:
            text = f"A suspicion has ended, unproven. It was: {printable(problem.message)}"
            yield Event(report.round, "suspicion", problem.client, text)


@dataclass
class ClientHistory:
    """`problems` are those that are open now, the most pressing first.

    `judged_in` is the last round in which a fault of its would have shown. `now` is the run's last.
    """

    name: str
    turns: list[tuple[int, ClientScore]] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    evaluations: list[tuple[int, Mapping[str, float]]] = field(default_factory=list)
    judged_in: int | None = None
    now: int = 0
    is_served_worst: bool = False

    @property
    def last(self) -> ClientScore:
        return self.turns[-1][1]

    @property
    def trouble(self) -> str | None:
        """The glossary's word for its first confirmed problem."""
        return next((problem.term for problem in self.problems if problem.confirmed), None)

    @property
    def state(self) -> str:
        """How it stands now, in a few words."""
        moves = [e.kind for e in self.events if e.kind in ("quarantine", "return", "departure")]
        held = ", quarantined" if moves and moves[-1] == "quarantine" else ""
        for problem in self.problems[:1]:
            what = f"has {trouble_in_words(problem)}" if problem.confirmed else "suspected"
            return f"{what} since round {problem.since}{held}"
        if not self.last.is_measured:
            return f"{self.last.status}{self.dated(self.turns[-1][0])}{held}"
        if self.judged_in is None:
            return f"too early to tell{held}"
        back = [f", recovered in round {e.round}" for e in self.events if e.kind == "recovery"]
        if not back:
            ended = (e.round for e in self.events if e.kind == "suspicion")
            back = [f", suspected until round {number - 1}" for number in ended]
        served = ", but served badly" if self.is_served_badly else ""
        return "".join([f"no fault found{self.dated(self.judged_in)}", *back[-1:], served, held])

    @property
    def is_served_badly(self) -> bool:
        """Whether the model works far worse there than at the others, or than it once did."""
        found = evaluation_series(self)
        if self.is_served_worst or found is None or direction(found[0]) < 0:
            return self.is_served_worst
        values = [value for _, value in found[1]]
        return values[-1] < _FAR_WORSE * max(values)

    def dated(self, number: int) -> str:
        """Return what follows a finding of that round, unless it is the latest."""
        return "" if number == self.now else f" as of round {number}"

    @property
    def missed(self) -> list[tuple[int, ClientScore]]:
        """The turns in which it was sampled, but not measured."""
        return [(number, score) for number, score in self.turns if not score.is_measured]

    @property
    def band(self) -> tuple[int, Band] | None:
        """The last round in which it had a band, and that band."""
        return next(((n, s.band) for n, s in reversed(self.turns) if s.band), None)

    @property
    def band_text(self) -> str:
        return f"{self.band[1]}{self.dated(self.band[0])}" if self.band else "-"

    @property
    def skew(self) -> tuple[int, float] | None:
        """The round of its last estimate, and that estimate."""
        return next(((n, s.skew) for n, s in reversed(self.turns) if s.skew is not None), None)

    @property
    def skew_text(self) -> str:
        return f"{self.skew[1]:.2f}{self.dated(self.skew[0])}" if self.skew else "-"

    @property
    def has_nmi(self) -> bool:
        return any(score.nmi is not None for _, score in self.turns)


def client_histories(rounds: Sequence[RoundReport]) -> list[ClientHistory]:
    """Clients in trouble first, as the verdict names them, then those that differ most."""
    histories: dict[str, ClientHistory] = {}
    for report in rounds:
        is_judged = _judges_clients(report)
        for name, score in report.clients.items():
            if (history := histories.get(name)) is None:
                history = histories[name] = ClientHistory(name, now=rounds[-1].round)
            history.turns.append((report.round, score))
            if is_judged and score.is_measured:
                history.judged_in = report.round
        for name in report.evaluations.keys() & histories.keys():
            histories[name].evaluations.append((report.round, report.evaluations[name]))
    for name in histories.keys() & (rounds[-1].served_worst if rounds else ()):
        histories[name].is_served_worst = True
    troubled = {}
    for problem in rounds[-1].problems if rounds else ():
        if history := histories.get(problem.client or ""):
            history.problems.append(problem)
            troubled[history.name] = history
    for event in events_of(rounds):
        if event.client in histories:
            histories[event.client].events.append(event)
    others = (history for history in histories.values() if not history.problems)
    return [*troubled.values(), *sorted(others, key=_most_urgent_first)]


def _judges_clients(report: RoundReport) -> bool:
    """A log of the first release does not say, but its alerts took two earlier rounds."""
    if report.health is None:
        return report.round > 2
    return report.open_alerts is not None and not (report.unjudged or report.run_faults)


def find_client(histories: Sequence[ClientHistory], name: str) -> ClientHistory:
    known = {show_name(h.name): h for h in histories} | {h.name: h for h in histories}
    if name in known:
        return known[name]
    closest = ", ".join(map(show_name, difflib.get_close_matches(name, known, cutoff=0)))
    hint = f"closest: {closest}" if closest else "it names no clients"
    raise LogError(f'client "{show_name(name)}" is not in this log; {hint}')


def lowest_first(report: RoundReport) -> list[tuple[str, ClientScore]]:
    return sorted(report.clients.items(), key=lambda item: (_low_first(item[1]), item[0]))


def _most_urgent_first(history: ClientHistory) -> tuple[bool, tuple[float, float], str]:
    only_failed = history.last.status is Status.FAILED
    return only_failed, _low_first(history.last), history.name


def _low_first(score: ClientScore) -> tuple[float, float]:
    """Order by the band, the worst first, and within a band from the lowest NMI up."""
    if score.nmi is None:
        return -math.inf if score.status.is_fault else math.inf, 0.0
    nmi = score.nmi if score.prediction_nmi is None else score.prediction_nmi
    return -score.band.level if score.band else 0, nmi


def figures_text(rounds: Sequence[RoundReport]) -> str | None:
    report = latest_figures(rounds)
    if report is None or (found := mean_figures(report)) is None:
        return None
    quoted = list(found.means.items())[:_MOST_QUOTED]
    figures = ", ".join(f"{show_name(name)} {show_figure(value)}" for name, value in quoted)
    when = "in local training" if found.are_from_training else "by their own evaluation"
    clients = plural(found.clients, "client")
    return f"{figures} {when} (the mean of {clients} in round {found.round})"


def own_figures(history: ClientHistory) -> list[str]:
    """Return how the model serves the client, and then its latest figures."""
    served = serving_text(history)
    return ([sentence(served)] if served else []) + latest_figure_lines(history)


def latest_figure_lines(history: ClientHistory) -> list[str]:
    """Return a line for the client's latest evaluation, and one for its latest training."""
    trained = [(number, score.metrics) for number, score in history.turns if score.metrics]
    lines = []
    for when, turns in (("Evaluation", history.evaluations), ("Training", trained)):
        for number, figures in turns[-1:]:
            listed = ", ".join(f"{show_name(n)} {show_figure(v)}" for n, v in figures.items())
            lines.append(f"{when} in round {number}: {listed}")
    return lines


def evaluation_series(history: ClientHistory) -> tuple[str, list[tuple[int, float]]] | None:
    """Return the main figure by which a client evaluates the global model, and its value
    by round.
    """
    latest = history.evaluations[-1][1] if history.evaluations else {}
    for metric in by_metric({history.name: latest}):
        return metric, [(n, own[metric]) for n, own in history.evaluations if metric in own]
    return None


def serving_text(history: ClientHistory, whose: str = "its") -> str | None:
    """Return how the global model does at a client, and did at its best.

    It quotes no other client.
    """
    if (found := evaluation_series(history)) is None:
        return None
    metric, series = found
    (number, now) = series[-1]
    best = max(series, key=lambda item: direction(metric) * item[1])
    text = f"on {whose} own data, the model's {show_name(metric)} is {show_figure(now)}"
    text += f" in round {number}"
    if show_figure(best[1]) == show_figure(now):
        return f"{text}, its best so far"
    way = "down" if now < best[1] else "up"
    return f"{text}, {way} from {show_figure(best[1])} in round {best[0]}"


def show_figure(value: float | None) -> str:
    if value is None:
        return "-"
    return format(value, "z.2f" if abs(value) < 100 else ",.0f" if abs(value) < 1e9 else ".2g")


def latest_figures(rounds: Sequence[RoundReport]) -> RoundReport | None:
    evaluated = (report for report in reversed(rounds) if report.evaluations)
    trained = (report for report in reversed(rounds[-2:]) if training_figures(report))
    return next(evaluated, None) or next(trained, None)
