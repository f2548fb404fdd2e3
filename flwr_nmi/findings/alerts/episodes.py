"""Follow one client from its first suspect turn to its recovery, with one alert in between."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from flwr_nmi.causes import Cause
from flwr_nmi.findings.alerts.diagnosis import Diagnosis, diagnose
from flwr_nmi.findings.alerts.evidence import CALM, Alarm, TurnVerdict
from flwr_nmi.records import AlertKind

_CALM_TURNS = 2
_TURNS_TO_BE_NORMAL = 5
_ESCALATION = 2.5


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
