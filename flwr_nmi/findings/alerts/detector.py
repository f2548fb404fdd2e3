"""Read each round's scores and raise the alerts. It only reports; training is not changed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.findings.alerts import sentences
from flwr_nmi.findings.alerts.baselines import ZScores
from flwr_nmi.findings.alerts.diagnosis import Diagnosis
from flwr_nmi.findings.alerts.episodes import Episode, Transition, follow
from flwr_nmi.findings.alerts.memory import AlertMemory
from flwr_nmi.findings.alerts.missing_classes import restores_classes, usual_prior
from flwr_nmi.findings.alerts.readings import NAMES, read
from flwr_nmi.findings.alerts.sentences import typical
from flwr_nmi.findings.alerts.shifts import find_shift
from flwr_nmi.findings.alerts.turns import TurnVerdict, allowance_for_noise, judge_turns
from flwr_nmi.findings.finding import Finding
from flwr_nmi.measuring.measurements import Measurements, Profiles
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.records.causes import BY_BEHAVIOUR, Cause
from flwr_nmi.records.reports import WITHHELD, Alert, AlertKind, ClientScore, RoundReport, Status
from flwr_nmi.settings import Settings

_HIGHEST_LEVEL = 1e6  # for an alert that is rebuilt from a log, so that no turn seems worse

Clients = Mapping[str, ClientScore]


@dataclass
class AlertDetector:
    """Call `review` with each round in turn.

    Parameters
    ----------
    sensitivity : float
        Divides every threshold. 0 turns alerts off.
    name_clients : bool
        If false, alerts will lose their cause, so none is repeated when that becomes clear.
    class_names : sequence of str
    memory : AlertMemory
        The rounds so far. `review` puts a new one in its place, and never changes the old.
    """

    sensitivity: float = 1.0
    name_clients: bool = True
    class_names: Sequence[str] = ()
    memory: AlertMemory = field(default_factory=AlertMemory)

    def review(self, report: RoundReport, profiles: Profiles | None = None) -> RoundReport:
        """The report with its new alerts, those still open, and those that have ended.

        A client that is in `report.ongoing` already has been explained by a named check.
        """
        explained = report.ongoing
        memory = self.memory if self.sensitivity else replace(self.memory, episodes={})
        memory = replace(memory, baselines=memory.baselines.upgraded())
        if clients := _comparable(report, memory.reference):
            memory, report = self._judge(memory, report, clients, profiles or Profiles())
        if report.clients:
            memory, report = _close_for_departed(memory, report)
        ongoing = {name: episode.since for name, episode in memory.open.items()} | {**explained}
        recovered = tuple(name for name in dict.fromkeys(report.recovered) if name not in ongoing)
        report = replace(report, recovered=recovered)
        is_known = ongoing or (self.sensitivity and clients and not report.unjudged)
        report = replace(report, ongoing=ongoing, open_alerts=len(ongoing) if is_known else None)
        self.memory = memory
        return report

    def recall(self, report: RoundReport) -> None:
        """Learn from a logged round. The open alerts are taken from the log, not found anew."""
        told = {name: episode.told for name, episode in self.memory.open.items()}
        told |= {alert.client: alert.cause for alert in report.alerts if alert.client}
        self.review(replace(report, ongoing={}))
        found = self.memory.open
        episodes = {
            name: _as_logged(found.get(name), since, told.get(name), name in report.quarantined)
            for name, since in report.ongoing.items()
            if name != WITHHELD
        }
        self.memory = replace(self.memory, episodes=episodes)

    def _judge(
        self,
        past: AlertMemory,
        report: RoundReport,
        clients: Clients,
        profiles: Profiles,
    ) -> tuple[AlertMemory, RoundReport]:
        readings = read(clients, profiles.clients, past.baselines.clients)
        z_scores = ZScores(past.baselines, readings, suspects={*past.episodes, *report.ongoing})
        strictness = self._strictness(len(clients), past.rounds)
        pairs = {name: own for name, own in profiles.pairs.items() if name in clients}
        turns = judge_turns(z_scores, pairs, strictness, past.rounds) if self.sensitivity else {}
        episodes, events = _follow_all(past, report, turns, profiles)

        memory = replace(
            _learn(past, z_scores, episodes, events, report.round),
            figures=typical(clients.values()),
            reference=report.reference if report.status is Status.OK else past.reference,
            prior=usual_prior(past.prior, profiles.prior, is_calm=not past.episodes),
        )
        memory, shifts = self._find_shift(past, memory, z_scores, report.round)
        return memory, replace(
            report,
            alerts=(*report.alerts, *shifts, *self._alerts(memory, report.round, events, turns)),
            recovered=(
                *report.recovered,
                *(n for n, e in events.items() if e is Transition.RECOVERED),
            ),
            unjudged=_why_unjudged(memory, turns) if self.sensitivity else None,
        )

    def _find_shift(
        self, past: AlertMemory, memory: AlertMemory, z_scores: ZScores, number: int
    ) -> tuple[AlertMemory, list[Alert]]:
        names = z_scores.readings.names
        if not self.sensitivity or sum(name not in past.episodes for name in names) < 2:
            return memory, []
        measured = compress(NAMES, np.isfinite(z_scores.common))
        common = {name: memory.baselines.common[name] for name in measured}
        shift, evidence = find_shift(
            past.shift, common, allowance_for_noise(z_scores) / self.sensitivity
        )
        memory = replace(memory, shift=shift)
        if evidence is None:
            return memory, []
        return memory, [
            sentences.shifted(number, len(names), memory.figures, past.figures, evidence)
        ]

    def _strictness(self, clients: int, rounds: int) -> float:
        turns = clients * max(rounds, th.USUAL_ROUNDS)
        allowance = 1 + th.STRICTER_BY * math.log(max(turns / th.USUAL_TURNS, 1))
        return allowance / (self.sensitivity or 1)

    def _alerts(
        self,
        memory: AlertMemory,
        number: int,
        events: Mapping[str, Transition],
        turns: Mapping[str, TurnVerdict],
    ) -> list[Alert]:
        """The highest level first."""
        news = (
            (Transition.OPENED, Transition.EXPLAINED) if self.name_clients else (Transition.OPENED,)
        )
        found = {name: memory.episodes[name] for name, event in events.items() if event in news}
        return [
            sentences.about_client(name, episode, number, turns[name], self.class_names)
            for name, episode in sorted(found.items(), key=lambda item: -item[1].level)
            if not episode.is_explained
        ]


def _follow_all(
    past: AlertMemory, report: RoundReport, turns: Mapping[str, TurnVerdict], profiles: Profiles
) -> tuple[dict[str, Episode], dict[str, Transition]]:
    episodes, events = dict(past.episodes), {}
    for name, turn in turns.items():
        if name in past.accepted:
            turn = replace(turn, outlier=None)
        is_mixed_up = turn.fails_the_labels and turn.labels and turn.labels.pair
        if turn.suspicion and not is_mixed_up and restores_classes(name, profiles, past.prior):
            harmless = replace(turn.suspicion, harm=0.0)
            turn = replace(turn, suspicion=harmless, outlier=None, labels=None)
            if name in episodes:
                episodes[name] = _harmless(episodes[name])
        episode, events[name] = follow(episodes.pop(name, None), report.round, turn)
        if episode and name in report.ongoing:
            episode = replace(episode, is_open=True, is_explained=True)
        if episode:
            episodes[name] = episode
    return episodes, events


def _harmless(episode: Episode) -> Episode:
    return replace(episode, diagnosis=replace(episode.diagnosis, harm=0.0))


def _learn(
    past: AlertMemory,
    z_scores: ZScores,
    episodes: Mapping[str, Episode],
    events: Mapping[str, Transition],
    number: int,
) -> AlertMemory:
    """Add the round to the baselines of all who are not under suspicion."""
    names = z_scores.readings.names
    normal = [name for name, event in events.items() if event is Transition.BECAME_NORMAL]
    recovered = (name for name, event in events.items() if event is Transition.RECOVERED)
    unusable = [name for name in recovered if past.episodes[name].has_no_usable_past(number)]
    is_trusted = np.array([name not in episodes for name in names])
    is_renewed = np.array([name in normal or name in unusable for name in names])
    baselines = z_scores.learned(past.rounds, is_trusted, is_renewed)
    accepted = tuple(n for n in dict.fromkeys([*past.accepted, *normal]) if n in baselines.clients)
    return replace(
        past, baselines=baselines, episodes=episodes, accepted=accepted, rounds=past.rounds + 1
    )


def _close_for_departed(
    memory: AlertMemory, report: RoundReport
) -> tuple[AlertMemory, RoundReport]:
    """Close what is open for a client that has left."""
    present = {name: s for name, s in report.clients.items() if s.status is not Status.FAILED}
    attendance = memory.attendance.after(list(present))
    broken = [name for name in memory.broken if name not in present]
    broken += [name for name, score in present.items() if score.status.is_fault]
    gone = set(attendance.who_left([*memory.episodes, *broken]))
    departed = tuple(sorted(gone & {*memory.open, *broken}))
    episodes = {name: episode for name, episode in memory.episodes.items() if name not in gone}
    still_broken = tuple(name for name in broken if name not in gone)
    memory = replace(memory, attendance=attendance, episodes=episodes, broken=still_broken)
    return memory, replace(report, departed=(*report.departed, *departed))


def _why_unjudged(memory: AlertMemory, turns: Mapping[str, TurnVerdict]) -> str | None:
    if memory.rounds < th.FIRST_VERDICT:
        return f"it takes {th.FIRST_VERDICT} scored rounds to judge the clients"
    if len(turns) == 1 and len(memory.baselines.clients.names) == 1:
        return "one client alone has nobody to be compared with"
    if not any(turn.changed or turn.outlier or turn.labels for turn in turns.values()):
        return "no client had a past, or enough peers, to be compared with"
    return None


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


def _as_logged(found: Episode | None, since: int, told: Cause | None, is_harmful: bool) -> Episode:
    unknown = Diagnosis(turns=2, chances=np.zeros(len(BY_BEHAVIOUR)), harm=0.0, new_flow=None)
    episode = found or Episode(
        AlertKind.CLIENT_CHANGED, since, _HIGHEST_LEVEL, unknown, is_open=True
    )
    diagnosis = replace(episode.diagnosis, harm=1.0) if is_harmful else episode.diagnosis
    return replace(episode, since=since, diagnosis=diagnosis, told=told)


def _find_alerts(
    memory: AlertMemory, now: Measurements, report: RoundReport
) -> tuple[AlertMemory, RoundReport]:
    settings = now.settings
    sensitivity = 0 if now.run_is_at_fault else settings.sensitivity  # no site's data is blamed
    detector = AlertDetector(sensitivity, settings.per_client, settings.class_names, memory)
    report = detector.review(report, now.profiles)
    return detector.memory, report


def _replay(memory: AlertMemory, settings: Settings, report: RoundReport) -> AlertMemory:
    detector = AlertDetector(settings.sensitivity, memory=memory)
    detector.recall(report)
    return detector.memory


ALERTS = Finding(
    "alerts",
    "check for alerts",
    AlertMemory,
    _find_alerts,
    before_aggregation=True,
    decides_health=True,
    replay=_replay,
)
