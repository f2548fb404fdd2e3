"""Read each round's scores and raise the alerts. It only reports; nothing is changed."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from flwr_nmi.findings.alerts import sentences
from flwr_nmi.findings.alerts.episodes import Episodes
from flwr_nmi.findings.alerts.signals import SIGNALS, Signal, combine
from flwr_nmi.findings.alerts.tracker import MEMORY, Tracker
from flwr_nmi.records import WITHHELD, Alert, ClientScore, RoundReport, Status

# The surprise that each kind needs: at once, and twice running.
_CHANGED, _OUTLIER, _SHIFTED = (10.0, 4.0), (6.0, 4.0), (5.0, 3.0)
_EVERYONE = ""

Clients = Mapping[str, ClientScore]


class AlertDetector:
    """Every threshold is divided by `sensitivity`; 0 turns alerts off."""

    def __init__(
        self,
        sensitivity: float = 1.0,
        name_clients: bool = True,
        signals: Sequence[Signal] = SIGNALS,
    ) -> None:
        self._name_clients = name_clients
        self._trackers = [Tracker(signal) for signal in signals]
        self._changed, self._outliers, self._shifted = (
            Episodes(*(needed / sensitivity if sensitivity else math.inf for needed in pair))
            for pair in (_CHANGED, _OUTLIER, _SHIFTED)
        )
        self._past: dict[str, deque[ClientScore]] = defaultdict(lambda: deque(maxlen=MEMORY))
        self._last_round: Clients = {}
        self._log_sizes: dict[str, float] = {}

    def review(self, report: RoundReport) -> RoundReport:
        """The report with its new alerts, and the clients whose alerts are still open."""
        clients = {n: score for n, score in report.clients.items() if score.status is Status.OK}
        alerts = self._find(report.round, clients) if clients else []
        episodes = [*self._outliers.open.items(), *self._changed.open.items()]
        ongoing: dict[str, int] = {}
        for name, episode in sorted(episodes, key=lambda item: item[1].since):
            ongoing.setdefault(name if self._name_clients else WITHHELD, episode.since)
        if not self._name_clients:
            alerts = [sentences.withheld(alert.kind, report.round) for alert in alerts]
        return replace(report, alerts=tuple(alerts), ongoing=ongoing)

    def _find(self, number: int, clients: Clients) -> list[Alert]:
        for tracker in self._trackers:
            tracker.begin(tracker.signal.read(clients), self._changed)
        alerts = self._find_shift(number, clients) + self._find_changes(number, clients)
        for tracker in self._trackers:
            tracker.finish(self._changed)
        for name, score in clients.items():
            self._past[name].append(score)
            if score.num_examples:
                self._log_sizes[name] = math.log(score.num_examples)
        self._last_round = clients
        return alerts + self._find_outliers(number)

    def _find_shift(self, number: int, clients: Clients) -> list[Alert]:
        # One bad client drags the aggregate away from all the others, so prefer the signals
        # that are measured from the round's starting model.
        own = [t for t in self._trackers if t.signal.from_start and t.signal.read(clients)]
        surprise = combine((tracker.signal, tracker.shift()) for tracker in own or self._trackers)
        begun = self._shifted.update(number, {_EVERYONE: surprise})
        return [
            sentences.shifted(number, clients.values(), self._last_round.values()) for _ in begun
        ]

    def _find_changes(self, number: int, clients: Clients) -> list[Alert]:
        begun = self._changed.update(number, self._surprises(Tracker.changes))
        return [
            sentences.changed(name, self._changed.open[name].since, clients[name], self._past[name])
            for name in begun
        ]

    def _find_outliers(self, number: int) -> list[Alert]:
        surprises = self._surprises(lambda tracker: tracker.standings(self._log_sizes))
        # A client that changed after a settled past has been reported for this already.
        told = {name for name, episode in self._changed.open.items() if episode.since >= MEMORY}
        return [
            sentences.outlier(
                name,
                list(self._past[name])[-3:],
                [past[-1] for peer, past in self._past.items() if peer != name],
            )
            for name in self._outliers.update(number, surprises)
            if name not in told
        ]

    def _surprises(self, measure: Callable[[Tracker], Mapping[str, float]]) -> dict[str, float]:
        rises = defaultdict(list)
        for tracker in self._trackers:
            for name, z in measure(tracker).items():
                rises[name].append((tracker.signal, z))
        return {name: combine(found) for name, found in rises.items()}
