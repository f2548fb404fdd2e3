"""One client's trouble, from the first doubt to its end, with one alert in between."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from flwr_nmi.causes import Cause
from flwr_nmi.findings.alerts.diagnosis import Diagnosis, diagnose
from flwr_nmi.findings.alerts.evidence import CALM, Alarm, Evidence
from flwr_nmi.records import AlertKind

_CALM_TURNS = 2
_TURNS_TO_BE_NORMAL = 5
_ESCALATION = 2.5


class Event(Enum):
    """What a turn did to a client's episode."""

    NOTHING = auto()
    OPENED = auto()
    EXPLAINED = auto()  # the cause became clear, or turned out to be another
    RECOVERED = auto()
    BECAME_NORMAL = auto()


@dataclass(frozen=True)
class Episode:
    """Until it `is_open`, it is only a doubt. `level` is the last loud turn's."""

    kind: AlertKind
    since: int
    level: float
    diagnosis: Diagnosis
    is_open: bool = False
    told: Cause | None = None
    calm_turns: int = 0


def follow(
    episode: Episode | None, number: int, evidence: Evidence
) -> tuple[Episode | None, Event]:
    """The episode after the client's turn in round `number`."""
    if episode is None or not episode.is_open:
        return _begin(episode, number, evidence)
    alarm = evidence.outlier if episode.kind is AlertKind.CLIENT_OUTLIER else evidence.changed
    alarm = alarm or evidence.changed or evidence.outlier
    if alarm is None:
        return episode, Event.NOTHING
    if alarm.level < CALM or evidence.suspicion is None:
        calm_turns = episode.calm_turns + 1
        if calm_turns >= min(_CALM_TURNS, episode.diagnosis.turns):
            return None, Event.RECOVERED
        return replace(episode, calm_turns=calm_turns), Event.NOTHING
    if alarm.is_grave and alarm.level > _ESCALATION * max(episode.level, 1):
        return _begin(None, number, evidence)  # a mild episode must not hide a grave fault

    diagnosis = diagnose(episode.diagnosis, evidence.suspicion)
    if diagnosis.is_benign and diagnosis.turns >= _TURNS_TO_BE_NORMAL:
        return None, Event.BECAME_NORMAL
    told = diagnosis.cause or episode.told
    event = Event.NOTHING if told is episode.told else Event.EXPLAINED
    return replace(episode, level=alarm.level, diagnosis=diagnosis, told=told, calm_turns=0), event


def _begin(doubt: Episode | None, number: int, evidence: Evidence) -> tuple[Episode | None, Event]:
    alarms = {
        AlertKind.CLIENT_CHANGED: evidence.changed,
        AlertKind.CLIENT_OUTLIER: evidence.outlier,
    }
    loud: dict[AlertKind, Alarm] = {k: a for k, a in alarms.items() if a and a.level > 1}
    if not loud or evidence.suspicion is None:
        return None, Event.NOTHING
    kind = next(iter(loud))
    diagnosis = diagnose(doubt.diagnosis if doubt else None, evidence.suspicion)
    episode = Episode(kind, doubt.since if doubt else number, loud[kind].level, diagnosis)
    if doubt or any(alarm.is_grave for alarm in loud.values()):
        return replace(episode, is_open=True, told=diagnosis.cause), Event.OPENED
    return episode, Event.NOTHING
