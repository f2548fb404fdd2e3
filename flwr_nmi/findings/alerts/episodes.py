"""Follow one client from its first suspect turn to its recovery, and name the cause.

While a class's only holder is at fault or left out, the model forgets that class. The client then
deviates more and more, even once it is repaired. `restores_classes` tells it from a faulty one.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from flwr_nmi.findings.alerts.evidence import CALM, Alarm, Suspicion, TurnVerdict
from flwr_nmi.findings.alerts.readings import gains, relabellings
from flwr_nmi.measuring.measurements import Profiles
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.records.causes import BY_BEHAVIOUR, Cause
from flwr_nmi.records.reports import AlertKind

_LEAST_CHANCE = 0.6
_TURNS_POOLED = 3
_BENIGN, _HARMFUL = 0.6, 0.6
# The flow that is needed, as a share of the clearest pair's: to name another pair, and a swap.
_ANOTHER_PAIR, _SWAP = 0.8, 0.25
_MOST_PAIRS = 10
_IS_BENIGN = np.array([cause.is_benign for cause in BY_BEHAVIOUR])

_CALM_TURNS = 2
_TURNS_TO_BE_NORMAL = 5
_ESCALATION = 2.5

_FORGOTTEN = 0.5  # of how often the class used to be predicted
_MOSTLY = 0.5
_PRIOR_ROUNDS = 3


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """The means of a client's last few `Suspicion`s."""

    turns: int
    chances: Floats
    harm: float
    new_flow: Floats | None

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
        if self.cause is not Cause.RELABELLED or self.new_flow is None:
            return ()
        moved = relabellings(self.new_flow.astype(np.float32))
        sizes, top = moved.max(axis=1), moved.max()
        sources = np.argsort(-sizes, kind="stable")[:_MOST_PAIRS].tolist()
        pairs = [(a, int(moved[a].argmax())) for a in sources if sizes[a] > _ANOTHER_PAIR * top]
        returns = [(b, a) for a, b in pairs if moved[b, a] > _SWAP * top]
        return tuple(dict.fromkeys(pairs + returns))


def diagnose(before: Diagnosis | None, suspicion: Suspicion) -> Diagnosis:
    flow = suspicion.flow
    if before is None:
        return Diagnosis(1, suspicion.chances, suspicion.harm, _compact(flow))
    share = 1 / min(before.turns + 1, _TURNS_POOLED)
    if flow is not None and before.new_flow is not None:
        flow = (1 - share) * before.new_flow + share * flow
    return Diagnosis(
        before.turns + 1,
        (1 - share) * before.chances + share * suspicion.chances,
        (1 - share) * before.harm + share * suspicion.harm,
        _compact(flow),
    )


def _compact(flow: Floats | None) -> Floats | None:
    return None if flow is None else flow.astype(np.float16)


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
    """

    kind: AlertKind
    since: int
    level: float
    diagnosis: Diagnosis
    is_open: bool = False
    told: Cause | None = None
    calm_turns: int = 0


def follow(
    episode: Episode | None, number: int, evidence: TurnVerdict
) -> tuple[Episode | None, Transition]:
    """The episode after the client's turn in round `number`."""
    if episode is None or not episode.is_open:
        return _begin(episode, number, evidence)
    alarm = evidence.outlier if episode.kind is AlertKind.CLIENT_OUTLIER else evidence.changed
    alarm = alarm or evidence.changed or evidence.outlier
    if alarm is None:
        return episode, Transition.NOTHING
    if alarm.level < CALM or evidence.suspicion is None:
        calm_turns = episode.calm_turns + 1
        if calm_turns >= min(_CALM_TURNS, episode.diagnosis.turns):
            return None, Transition.RECOVERED
        return replace(episode, calm_turns=calm_turns), Transition.NOTHING
    if alarm.alerts_at_once and alarm.level > _ESCALATION * max(episode.level, 1):
        return _begin(None, number, evidence)  # a mild episode must not hide a far worse fault

    diagnosis = diagnose(episode.diagnosis, evidence.suspicion)
    if diagnosis.is_benign and diagnosis.turns >= _TURNS_TO_BE_NORMAL:
        return None, Transition.BECAME_NORMAL
    told = diagnosis.cause or episode.told
    event = Transition.NOTHING if told is episode.told else Transition.EXPLAINED
    return replace(episode, level=alarm.level, diagnosis=diagnosis, told=told, calm_turns=0), event


def _begin(
    unalerted: Episode | None, number: int, evidence: TurnVerdict
) -> tuple[Episode | None, Transition]:
    alarms = {
        AlertKind.CLIENT_CHANGED: evidence.changed,
        AlertKind.CLIENT_OUTLIER: evidence.outlier,
    }
    raised: dict[AlertKind, Alarm] = {k: a for k, a in alarms.items() if a and a.level > 1}
    if not raised or evidence.suspicion is None:
        return None, Transition.NOTHING
    kind = next(iter(raised))
    diagnosis = diagnose(unalerted.diagnosis if unalerted else None, evidence.suspicion)
    episode = Episode(kind, unalerted.since if unalerted else number, raised[kind].level, diagnosis)
    if unalerted or any(alarm.alerts_at_once for alarm in raised.values()):
        return replace(episode, is_open=True, told=diagnosis.cause), Transition.OPENED
    return episode, Transition.NOTHING


def usual_prior(before: Floats | None, now: Floats | None, is_calm: bool) -> Floats | None:
    """The model's mean prediction, over the last rounds in which no client was suspect."""
    if before is None or now is None:
        return now if before is None else before
    return before + (now - before) / _PRIOR_ROUNDS if is_calm else before


def restores_classes(name: str, profiles: Profiles, usual: Floats | None) -> bool:
    """Whether most of what a client moves goes to classes that the model has forgotten."""
    profile, prior = profiles.clients.get(name), profiles.prior
    if profile is None or prior is None or usual is None:
        return False
    gained = prior @ gains(profile.flow)
    return bool(gained[prior < _FORGOTTEN * usual].sum() > _MOSTLY * gained.sum())
