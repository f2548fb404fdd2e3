"""Follow one client from its first suspect turn to its recovery."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from flwr_nmi import thresholds as th
from flwr_nmi.findings.alerts.diagnosis import Diagnosis, diagnose
from flwr_nmi.findings.alerts.score import AGAINST_ITS_PAST, AGAINST_ITS_PEERS, Alarm
from flwr_nmi.findings.alerts.symptoms import Suspicion
from flwr_nmi.findings.alerts.turns import TurnVerdict
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.reports import AlertKind

_CALM_TURNS = 2
_SOUND_TURNS = 2  # before a fault that the labels show, for it to be a change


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
        return self.kind is AlertKind.CLIENT_OUTLIER or number - self.since >= th.STALE_ROUNDS


def follow(
    episode: Episode | None, number: int, turn: TurnVerdict
) -> tuple[Episode | None, Transition]:
    """The episode after the client's turn in round `number`."""
    if episode is None or not episode.is_open:
        return _begin(episode, number, turn)
    if (alarm := _alarm_of_today(episode, number, turn)) is None:
        return episode, Transition.NOTHING
    is_unmended = episode.by_labels and turn.labels is not None and not turn.labels.is_mended
    if alarm.level < th.CALM and not is_unmended:
        calm_turns = episode.calm_turns + 1
        if calm_turns >= min(_CALM_TURNS, episode.diagnosis.turns):
            return None, Transition.RECOVERED
        return replace(episode, calm_turns=calm_turns), Transition.NOTHING
    if alarm.level < th.CALM or turn.suspicion is None:
        return replace(episode, calm_turns=0), Transition.NOTHING
    is_far_worse = alarm.alerts_at_once and alarm.level > th.ESCALATION * max(episode.level, 1)
    if is_far_worse and not episode.diagnosis.is_harmful:  # a mild episode must not hide a fault
        return _begin(None, number, turn)
    return _go_on(replace(episode, level=alarm.level, calm_turns=0), turn, turn.suspicion)


def _begin(
    unalerted: Episode | None, number: int, turn: TurnVerdict
) -> tuple[Episode | None, Transition]:
    alarms = turn.changed, turn.outlier, turn.by_labels
    raised = [alarm for alarm in alarms if alarm and alarm.level > 1]
    if not raised or turn.suspicion is None:
        return None, Transition.NOTHING
    had_sound_turns = raised[0] is turn.by_labels and turn.earlier_turns >= _SOUND_TURNS
    has_changed = raised[0] is turn.changed or had_sound_turns
    kind = AlertKind.CLIENT_CHANGED if has_changed else AlertKind.CLIENT_OUTLIER
    diagnosis = diagnose(unalerted.diagnosis if unalerted else None, turn.suspicion)
    since, level = unalerted.since if unalerted else number, max(alarm.level for alarm in raised)
    if turn.fails_the_labels:
        diagnosis = replace(diagnosis, harm=1.0)
    episode = Episode(kind, since, level, diagnosis, by_labels=turn.fails_the_labels)
    if unalerted or any(alarm.alerts_at_once for alarm in raised):
        return replace(episode, is_open=True, told=diagnosis.cause), Transition.OPENED
    return episode, Transition.NOTHING


def _go_on(
    episode: Episode, turn: TurnVerdict, suspicion: Suspicion
) -> tuple[Episode | None, Transition]:
    """A further suspect turn may show the cause, or that the client does no harm."""
    diagnosis = diagnose(episode.diagnosis, suspicion)
    by_labels = episode.by_labels or turn.fails_the_labels
    is_cleared = turn.labels is not None and turn.labels.is_good and not diagnosis.is_harmful
    told = diagnosis.cause or episode.told
    if by_labels:
        diagnosis = replace(diagnosis, harm=1.0) if turn.labels else diagnosis
        # A cause that the labels have shown stands, and no harmless one can explain them.
        if (episode.by_labels and episode.told) or (told and not told.is_harmful):
            told = episode.told
    elif (diagnosis.is_benign or is_cleared) and diagnosis.turns >= th.TURNS_TO_BE_NORMAL:
        return None, Transition.BECAME_NORMAL
    event = Transition.NOTHING if told is episode.told else Transition.EXPLAINED
    return replace(episode, diagnosis=diagnosis, told=told, by_labels=by_labels), event


def _alarm_of_today(episode: Episode, number: int, turn: TurnVerdict) -> Alarm | None:
    """A client is set against its own past only while that is fresh, and was sound."""
    if episode.by_labels and turn.labels:
        return turn.labels.alarm
    alarm = turn.changed or turn.outlier
    if turn.outlier and episode.kind is AlertKind.CLIENT_OUTLIER:
        alarm = turn.outlier
    elif turn.outlier and turn.changed and episode.has_no_usable_past(number):
        # It must still stand apart from its peers, by as much as a change needs.
        level = turn.outlier.level * AGAINST_ITS_PEERS.if_repeated / AGAINST_ITS_PAST.if_repeated
        alarm = replace(turn.outlier, level=min(level, turn.changed.level))
    return max(filter(None, (alarm, turn.by_labels)), key=lambda each: each.level, default=None)
