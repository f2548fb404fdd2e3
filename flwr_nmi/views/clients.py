"""Each client's history over a run."""

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from flwr_nmi.log.format import LogError
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.records.bands import Band
from flwr_nmi.records.figures import by_metric, direction
from flwr_nmi.records.problems import Problem
from flwr_nmi.records.reports import ClientScore, RoundReport
from flwr_nmi.records.statuses import Status
from flwr_nmi.records.verdict import trouble_in_words
from flwr_nmi.runtime.text import show_name
from flwr_nmi.views.events import Event, events_of

_IN_A_STORY = (
    "prediction_nmi",
    "nmi",
    "update_norm",
    "output_shift",
    "reversal",
    "unexplained_shift",
)
STORY_SIGNALS = [signal for signal in SIGNALS if signal.name in _IN_A_STORY]
_FAR_WORSE = 0.75  # of the best that a client's own evaluation has been


@dataclass
class ClientHistory:
    """All that a run has shown of one client.

    `problems` are those that are open now, the most pressing first.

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
        return f"{self._standing}, quarantined" if self._is_quarantined else self._standing

    @property
    def _is_quarantined(self) -> bool:
        kinds = (event.kind for event in reversed(self.events))
        moves = (kind for kind in kinds if kind in ("quarantine", "return", "departure"))
        return next(moves, None) == "quarantine"

    @property
    def _standing(self) -> str:
        if self.problems:
            problem = self.problems[0]
            what = f"has {trouble_in_words(problem)}" if problem.confirmed else "suspected"
            return f"{what} since round {problem.since}"
        if not self.last.is_measured:
            return f"{self.last.status}{self.dated(self.turns[-1][0])}"
        if self.judged_in is None:
            return "too early to tell"
        text = f"no fault found{self.dated(self.judged_in)}"
        last_round_of = {event.kind: event.round for event in self.events}
        if "recovery" in last_round_of:
            text += f", recovered in round {last_round_of['recovery']}"
        elif "suspicion" in last_round_of:
            text += f", suspected until round {last_round_of['suspicion'] - 1}"
        if self.is_served_badly:
            text += ", but served badly"
        return text

    @property
    def is_served_badly(self) -> bool:
        """Whether the model works far worse there than at the others, or than it once did."""
        if self.is_served_worst:
            return True
        if self.evaluation_series is None:
            return False
        metric, series = self.evaluation_series
        values = [value for _, value in series]
        return direction(metric) > 0 and values[-1] < _FAR_WORSE * max(values)

    @property
    def evaluation_series(self) -> tuple[str, list[tuple[int, float]]] | None:
        """The main figure by which it evaluates the global model, and that figure by round."""
        latest = self.evaluations[-1][1] if self.evaluations else {}
        metric = next(iter(by_metric({self.name: latest})), None)
        if metric is None:
            return None
        return metric, [(number, own[metric]) for number, own in self.evaluations if metric in own]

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
        bands = ((number, score.band) for number, score in reversed(self.turns) if score.band)
        return next(bands, None)

    @property
    def band_text(self) -> str:
        return f"{self.band[1]}{self.dated(self.band[0])}" if self.band else "-"

    @property
    def skew(self) -> tuple[int, float] | None:
        """The round of its last estimate, and that estimate."""
        for number, score in reversed(self.turns):
            if score.skew is not None:
                return number, score.skew
        return None

    @property
    def skew_text(self) -> str:
        return f"{self.skew[1]:.2f}{self.dated(self.skew[0])}" if self.skew else "-"

    @property
    def has_nmi(self) -> bool:
        return any(score.nmi is not None for _, score in self.turns)


def client_histories(rounds: Sequence[RoundReport]) -> list[ClientHistory]:
    """Return each client's history: first those in trouble, then those that differ most."""
    if not rounds:
        return []
    last = rounds[-1]
    histories: dict[str, ClientHistory] = {}
    for report in rounds:
        is_judged = report.open_alerts is not None and not (report.unjudged or report.run_faults)
        for name, score in report.clients.items():
            if name not in histories:
                histories[name] = ClientHistory(name, now=last.round)
            history = histories[name]
            history.turns.append((report.round, score))
            if is_judged and score.is_measured:
                history.judged_in = report.round
        for name in report.evaluations.keys() & histories.keys():
            histories[name].evaluations.append((report.round, report.evaluations[name]))
    for name in histories.keys() & last.served_worst:
        histories[name].is_served_worst = True
    troubled = {}
    for problem in last.problems:
        if problem.client in histories:
            histories[problem.client].problems.append(problem)
            troubled[problem.client] = histories[problem.client]
    for event in events_of(rounds):
        if event.client in histories:
            histories[event.client].events.append(event)
    others = (history for history in histories.values() if not history.problems)
    return [*troubled.values(), *sorted(others, key=_most_urgent_first)]


def find_client(histories: Sequence[ClientHistory], name: str) -> ClientHistory:
    """Find a client by its name as logged or as shown, or raise `LogError`."""
    known = {show_name(history.name): history for history in histories}
    known |= {history.name: history for history in histories}
    if name in known:
        return known[name]
    closest = ", ".join(map(show_name, difflib.get_close_matches(name, known, cutoff=0)))
    hint = f"closest: {closest}" if closest else "it names no clients"
    raise LogError(f'client "{show_name(name)}" is not in this log; {hint}')


def lowest_first(report: RoundReport) -> list[tuple[str, ClientScore]]:
    """Return a round's clients, from the one that differs most."""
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
