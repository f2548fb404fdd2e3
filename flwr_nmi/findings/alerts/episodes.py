"""Follow one client from its first suspect turn to its recovery, and name the cause.

While a class's only holder is at fault or left out, the model forgets that class. The client then
deviates more and more, even once it is repaired. `restores_classes` tells it from a faulty one.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from flwr_nmi.findings.alerts.readings import gains, relabellings
from flwr_nmi.findings.alerts.score import AGAINST_ITS_PAST, AGAINST_ITS_PEERS, CALM, Alarm
from flwr_nmi.findings.alerts.symptoms import Suspicion
from flwr_nmi.findings.alerts.turns import TurnVerdict
from flwr_nmi.measuring.measurements import Profiles
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.profile import FLOW_CELLS
from flwr_nmi.records.causes import BY_BEHAVIOUR, Cause
from flwr_nmi.records.reports import AlertKind

_LEAST_CHANCE = 0.55
_TURNS_POOLED = 3
_BENIGN, _HARMFUL = 0.6, 0.6
# The flow that is needed, as a share of the clearest pair's: to name another pair, and a swap.
_ANOTHER_PAIR, _SWAP = 0.8, 0.25
_MOST_PAIRS = 10
_IS_BENIGN = np.array([cause.is_benign for cause in BY_BEHAVIOUR])

_CALM_TURNS = 2
_TURNS_TO_BE_NORMAL = 5
_ESCALATION = 2.5
_STALE_ROUNDS = 15  # a past that has been frozen for this long says nothing of today
_SOUND_TURNS = 2  # before a fault that the labels show, for it to be a change

_FORGOTTEN = 0.5  # of how often the class used to be predicted
_UNKNOWN = 0.1  # of an even share
_MOSTLY = 0.5
_PRIOR_ROUNDS = 3


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """The means of a client's last few `Suspicion`s, and the latest `relabelled` classes."""

    turns: int
    chances: Floats
    harm: float
    new_flow: Floats | None
    relabelled: tuple[tuple[int, int], ...] = ()

    @property
    def cause(self) -> Cause | None:
        return BY_BEHAVIOUR[self.chances.argmax()] if self.chances.max() >= _LEAST_CHANCE else None

    @property
    def is_benign(self) -> bool:
        return bool(self.chances @ _IS_BENIGN >= _BENIGN)

    @property
    def is_harmful(self) -> bool:
        return self.harm >= _HARMFUL

    @property
    def classes(self) -> tuple[tuple[int, int], ...]:
        """The (from, to) pairs of a relabelling, the clearest first."""
        return self.relabelled if self.cause is Cause.RELABELLED else ()


def diagnose(before: Diagnosis | None, suspicion: Suspicion) -> Diagnosis:
    """What the labels have shown is not averaged away."""
    before = before or Diagnosis(0, suspicion.chances, suspicion.harm, None)
    flow, share = suspicion.flow, 1 / min(before.turns + 1, _TURNS_POOLED)
    if flow is not None and before.new_flow is not None:
        flow = (1 - share) * before.new_flow + share * flow
    told_share = 1.0 if suspicion.relabelled else share * suspicion.chances.any()
    relabelled = suspicion.relabelled or (before.relabelled if flow is None else _pairs_in(flow))
    return Diagnosis(
        before.turns + 1,
        (1 - told_share) * before.chances + told_share * suspicion.chances,
        (1 - share) * before.harm + share * suspicion.harm,
        flow.astype(np.float16) if flow is not None and flow.size <= FLOW_CELLS else None,
        relabelled[:_MOST_PAIRS],
    )


def _pairs_in(flow: Floats) -> tuple[tuple[int, int], ...]:
    moved = relabellings(flow.astype(np.float32))
    sizes, top = moved.max(axis=1), moved.max()
    sources = np.argsort(-sizes, kind="stable")[:_MOST_PAIRS].tolist()
    pairs = [(a, int(moved[a].argmax())) for a in sources if sizes[a] > _ANOTHER_PAIR * top]
    returns = [(b, a) for a, b in pairs if moved[b, a] > _SWAP * top]
    return tuple(dict.fromkeys(pairs + returns))


class Transition(Enum):
    """What a turn did to a client's episode."""

    NOTHING = auto()
    OPENED = auto()
    EXPLAINED = auto()  # the cause became clear, or turned out to be another
    RECOVERED = auto()
    BECAME_NORMAL = auto()


@dataclass(frozen=True)
class Episode:
    """A run of suspect turns. It `is_open` once it has been alerted.

    `level` is that of its last turn over the threshold, and `told` the cause in its last alert.
    One that is `by_labels` lasts until they clear the client. If it `is_explained`, a named check
    has given the cause.
    """

    kind: AlertKind
    since: int
    level: float
    diagnosis: Diagnosis
    is_open: bool = False
    told: Cause | None = None
    calm_turns: int = 0
    by_labels: bool = False
    is_explained: bool = False

    def has_no_usable_past(self, number: int) -> bool:
        """An outlier's past may hold the very fault. Any other's goes stale."""
        return self.kind is AlertKind.CLIENT_OUTLIER or number - self.since >= _STALE_ROUNDS


def follow(
    episode: Episode | None, number: int, turn: TurnVerdict
) -> tuple[Episode | None, Transition]:
    """The episode after the client's turn in round `number`."""
    if episode is None or not episode.is_open:
        return _begin(episode, number, turn)
    if (alarm := _alarm_of_today(episode, number, turn)) is None:
        return episode, Transition.NOTHING
    if alarm.level < CALM:
        if episode.by_labels and turn.labels and not turn.labels.is_mended:
            return replace(episode, calm_turns=0), Transition.NOTHING
        calm_turns = episode.calm_turns + 1
        if calm_turns >= min(_CALM_TURNS, episode.diagnosis.turns):
            return None, Transition.RECOVERED
        return replace(episode, calm_turns=calm_turns), Transition.NOTHING
    if turn.suspicion is None:
        return replace(episode, calm_turns=0), Transition.NOTHING
    if alarm.alerts_at_once and alarm.level > _ESCALATION * max(episode.level, 1):
        fresh, event = _begin(None, number, turn)  # a mild episode must not hide a far worse fault
        if fresh and fresh.is_open and not (episode.by_labels or episode.diagnosis.is_harmful):
            return fresh, event

    diagnosis = diagnose(episode.diagnosis, turn.suspicion)
    by_labels = episode.by_labels or _labels_alarm(turn)
    if by_labels and turn.labels and not turn.labels.is_mended:
        diagnosis = replace(diagnosis, harm=1.0)
    is_cleared = turn.labels is not None and turn.labels.is_good and not diagnosis.is_harmful
    if (
        (diagnosis.is_benign or is_cleared)
        and diagnosis.turns >= _TURNS_TO_BE_NORMAL
        and not by_labels
    ):
        return None, Transition.BECAME_NORMAL
    is_settled = episode.by_labels and episode.told is Cause.RELABELLED
    told = episode.told if is_settled else diagnosis.cause or episode.told
    if by_labels and told and not told.is_harmful:
        told = episode.told
    event = Transition.NOTHING if told is episode.told else Transition.EXPLAINED
    changes = {"level": alarm.level, "diagnosis": diagnosis, "told": told, "by_labels": by_labels}
    return replace(episode, calm_turns=0, **changes), event  # type: ignore[arg-type]


def strongest(turn: TurnVerdict) -> Alarm | None:
    """The alarm that an alert quotes. The labels' is the easiest to check."""
    if turn.labels and _labels_alarm(turn):
        return turn.labels.alarm
    return max(filter(None, (turn.changed, turn.outlier)), key=lambda a: a.level, default=None)


def _labels_alarm(turn: TurnVerdict) -> bool:
    return turn.labels is not None and turn.labels.alarm.level > 1


def _alarm_of_today(episode: Episode, number: int, turn: TurnVerdict) -> Alarm | None:
    """A client is set against its own past only while that is fresh, and was sound."""
    alarm = turn.outlier if episode.kind is AlertKind.CLIENT_OUTLIER else turn.changed
    if turn.outlier and alarm is turn.changed and number - episode.since >= _STALE_ROUNDS:
        leniency = AGAINST_ITS_PEERS.if_repeated / AGAINST_ITS_PAST.if_repeated
        level = min(leniency * turn.outlier.level, alarm.level if alarm else math.inf)
        alarm = replace(turn.outlier, level=level)
    found = (alarm or turn.changed or turn.outlier, turn.by_labels)
    if episode.by_labels and turn.labels:
        return turn.labels.alarm
    return max(filter(None, found), key=lambda each: each.level, default=None)


def _begin(
    unalerted: Episode | None, number: int, turn: TurnVerdict
) -> tuple[Episode | None, Transition]:
    alarms = turn.changed, turn.outlier, turn.by_labels
    raised = [alarm for alarm in alarms if alarm and alarm.level > 1]
    if not raised or turn.suspicion is None:
        return None, Transition.NOTHING
    has_changed = raised[0] is turn.changed or (
        _labels_alarm(turn) and turn.earlier_turns >= _SOUND_TURNS and raised[0] is not turn.outlier
    )
    kind = AlertKind.CLIENT_CHANGED if has_changed else AlertKind.CLIENT_OUTLIER
    diagnosis = diagnose(unalerted.diagnosis if unalerted else None, turn.suspicion)
    since, level = unalerted.since if unalerted else number, max(alarm.level for alarm in raised)
    if _labels_alarm(turn):
        diagnosis = replace(diagnosis, harm=1.0)
    episode = Episode(kind, since, level, diagnosis, by_labels=_labels_alarm(turn))
    if unalerted or any(alarm.alerts_at_once for alarm in raised):
        return replace(episode, is_open=True, told=diagnosis.cause), Transition.OPENED
    return episode, Transition.NOTHING


def usual_prior(before: Floats | None, now: Floats | None, is_calm: bool) -> Floats | None:
    """The model's mean prediction, over the last rounds in which no client was suspect."""
    if before is None or now is None:
        return now if before is None else before
    return before + (now - before) / _PRIOR_ROUNDS if is_calm else before


def restores_classes(name: str, profiles: Profiles, usual: Floats | None) -> bool:
    """Whether most of what a client moves goes to classes that the model has lost or lacks."""
    profile, prior = profiles.clients.get(name), profiles.prior
    if profile is None or prior is None or usual is None:
        return False
    gained = prior @ gains(profile.flow)
    is_missing = prior < np.maximum(_FORGOTTEN * usual, _UNKNOWN / len(prior))
    return bool(gained[is_missing].sum() > _MOSTLY * gained.sum())
