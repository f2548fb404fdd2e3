"""Read each round's scores and raise the alerts. It only reports; training is not changed."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from flwr_nmi.findings.alerts import sentences
from flwr_nmi.findings.alerts.episodes import Episode, Episodes, Thresholds, update_episodes
from flwr_nmi.findings.alerts.levels import USUAL_TURNS, LevelMemory, Levels
from flwr_nmi.findings.alerts.sentences import Figures, figures_of
from flwr_nmi.measuring.signals import SIGNALS, Signal
from flwr_nmi.records import WITHHELD, Alert, ClientScore, RoundReport, Status

# Chosen on the validation study's tuning seeds and faults.
_CHANGED = Thresholds(at_once=10.0, if_repeated=4.0)
_OUTLIER = Thresholds(at_once=6.0, if_repeated=4.0)
_SHIFTED = Thresholds(at_once=5.0, if_repeated=3.0)
_OUTLIER_TURNS_QUOTED = 3
_EVERYONE = ""

Clients = Mapping[str, ClientScore]
RoundLevels = Mapping[Signal, Levels]


@dataclass(frozen=True)
class AlertMemory:
    """`levels` is by signal. `figures`, `last_round` and `log_sizes` are by client."""

    levels: Mapping[str, LevelMemory] = field(default_factory=dict)
    changed: Episodes = field(default_factory=Episodes)
    outliers: Episodes = field(default_factory=Episodes)
    shifted: Episodes = field(default_factory=Episodes)
    figures: Mapping[str, tuple[Figures, ...]] = field(default_factory=dict)
    last_round: tuple[str, ...] = ()
    log_sizes: Mapping[str, float] = field(default_factory=dict)
    reference: str | None = None


@dataclass
class AlertDetector:
    """Call `review` with each round in turn.

    Parameters
    ----------
    sensitivity : float
        Divides every threshold. 0 turns alerts off.
    name_clients : bool
        If false, an alert gives no name and no figure.
    signals : sequence of Signal
        Those with a `scale` are watched.
    memory : AlertMemory
        The rounds so far. `review` puts a new one in its place, and never changes the old.
    """

    sensitivity: float = 1.0
    name_clients: bool = True
    signals: Sequence[Signal] = SIGNALS
    memory: AlertMemory = field(default_factory=AlertMemory)

    def review(self, report: RoundReport) -> RoundReport:
        """The report with its new alerts, and the clients whose alerts are still open."""
        clients = _comparable(report, self.memory.reference)
        alerts: list[Alert] = []
        if clients:
            self.memory, alerts = self._find(self.memory, report.round, clients)
            if report.status is Status.OK:
                self.memory = replace(self.memory, reference=report.reference)
        episodes = [*self.memory.outliers.open.items(), *self.memory.changed.open.items()]
        ongoing: dict[str, int] = {}
        for name, episode in sorted(episodes, key=lambda item: item[1].since):
            ongoing.setdefault(name if self.name_clients else WITHHELD, episode.since)
        if not self.name_clients:
            alerts = [sentences.withheld(alert.kind, report.round) for alert in alerts]
        return replace(report, alerts=tuple(alerts), ongoing=ongoing)

    def recall(self, report: RoundReport) -> None:
        """Learn from a logged round. What the log says is open, is open."""
        self.review(report)
        found, apart = self.memory.changed.open, self.memory.outliers.open
        changed = {
            name: found.get(name) or Episode(since, (1e6,))
            for name, since in report.ongoing.items()
            if name != WITHHELD and (name in found or name not in apart)
        }
        self.memory = replace(self.memory, changed=replace(self.memory.changed, open=changed))

    def _find(
        self, past: AlertMemory, number: int, clients: Clients
    ) -> tuple[AlertMemory, list[Alert]]:
        levels = self._levels(past, clients)
        memory = _with_clients(past, clients)
        shifted, shifts = self._find_shift(past, number, levels, clients)
        changed, changes = self._find_changes(past, number, levels, clients)
        memory = replace(memory, shifted=shifted, changed=changed)
        outliers, apart = self._find_outliers(memory, number, levels)
        remembered = {signal.name: level.memory(changed) for signal, level in levels.items()}
        return replace(memory, levels=remembered, outliers=outliers), shifts + changes + apart

    def _levels(self, past: AlertMemory, clients: Clients) -> RoundLevels:
        levels = {}
        for signal in self.signals:
            if scale := signal.scale:
                measured = {name: getattr(score, signal.name) for name, score in clients.items()}
                values = {n: scale.to_drift(v) for n, v in measured.items() if v is not None}
                earlier = past.levels.get(signal.name, LevelMemory())
                levels[signal] = Levels(earlier, values, scale.noise, suspects=past.changed)
        return levels

    def _find_shift(
        self, past: AlertMemory, number: int, levels: RoundLevels, clients: Clients
    ) -> tuple[Episodes, list[Alert]]:
        # One bad client drags the aggregate away from all the others, so prefer the signals
        # that are measured from the round's starting model.
        own = [signal for signal in levels if signal.from_start and levels[signal].is_measured]
        surprise = _combine((signal, levels[signal].shift()) for signal in own or levels)
        episodes, opened = self._update(past.shifted, number, {_EVERYONE: surprise}, _SHIFTED)
        if not opened:
            return episodes, []
        now = [figures_of(score) for score in clients.values()]
        before = [past.figures[name][-1] for name in past.last_round]
        return episodes, [sentences.shifted(number, now, before)]

    def _find_changes(
        self, past: AlertMemory, number: int, levels: RoundLevels, clients: Clients
    ) -> tuple[Episodes, list[Alert]]:
        surprises = _surprises(levels, Levels.changes)
        episodes, opened = self._update(past.changed, number, surprises, _CHANGED)
        return episodes, [
            sentences.changed(
                name, episodes.open[name].since, figures_of(clients[name]), past.figures[name]
            )
            for name in opened
        ]

    def _find_outliers(
        self, memory: AlertMemory, number: int, levels: RoundLevels
    ) -> tuple[Episodes, list[Alert]]:
        surprises = _surprises(levels, lambda level: level.standings(memory.log_sizes))
        episodes, opened = self._update(memory.outliers, number, surprises, _OUTLIER)
        # A client that changed after a settled past has been reported for this already.
        told = {n for n, episode in memory.changed.open.items() if episode.since >= USUAL_TURNS}
        return episodes, [
            sentences.outlier(
                name,
                memory.figures[name][-_OUTLIER_TURNS_QUOTED:],
                [turns[-1] for peer, turns in memory.figures.items() if peer != name],
            )
            for name in opened
            if name not in told
        ]

    def _update(
        self, episodes: Episodes, number: int, surprises: Mapping[str, float], usual: Thresholds
    ) -> tuple[Episodes, list[str]]:
        if not self.sensitivity:
            return Episodes(), []
        needed = Thresholds(usual.at_once / self.sensitivity, usual.if_repeated / self.sensitivity)
        return update_episodes(episodes, number, surprises, needed)


def _comparable(report: RoundReport, usual_reference: str | None) -> Clients:
    """The measured clients, less any signal against another reference than the usual one."""
    is_usual = usual_reference in (None, report.reference)
    apart = report.scored_apart if is_usual else report.clients
    unknown: dict[str, Any] = {signal.name: None for signal in SIGNALS if not signal.from_start}
    return {
        name: replace(score, **unknown) if name in apart else score
        for name, score in report.clients.items()
        if score.is_measured
    }


def _with_clients(past: AlertMemory, clients: Clients) -> AlertMemory:
    figures, log_sizes = dict(past.figures), dict(past.log_sizes)
    for name, score in clients.items():
        figures[name] = (*figures.get(name, ()), figures_of(score))[-USUAL_TURNS:]
        if score.num_examples:
            log_sizes[name] = math.log(score.num_examples)
    return replace(past, figures=figures, last_round=tuple(clients), log_sizes=log_sizes)


def _surprises(
    levels: RoundLevels, z_scores: Callable[[Levels], Mapping[str, float]]
) -> dict[str, float]:
    by_client = defaultdict(list)
    for signal, level in levels.items():
        for name, z in z_scores(level).items():
            by_client[name].append((signal, z))
    return {name: _combine(found) for name, found in by_client.items()}


def _combine(z_scores: Iterable[tuple[Signal, float]]) -> float:
    """One surprise from several signals. Less drift than usual is no surprise."""
    return math.hypot(*(s.scale.weight * max(z, 0.0) for s, z in z_scores if s.scale))
