"""Tell when most clients move at once, which no comparison between them can show."""

from collections.abc import Mapping
from statistics import median

from flwr_nmi.findings.behaviour.alarms import Alarm
from flwr_nmi.findings.behaviour.harm import HarmTest, no_harm
from flwr_nmi.records.problems import AlertKind, Check
from flwr_nmi.records.reports import ClientScore
from flwr_nmi.runtime.text import sentence
from flwr_nmi.tracker import TURNS_TO_CLOSE, Observation, Tracker

SHIFT_ROUNDS = 5  # for which such a jump needs attention, if it does harm


def observe_shift(
    alarm: Alarm,
    clients: Mapping[str, ClientScore],
    test: HarmTest,
    tracker: Tracker,
    number: int,
    run_is_suspect: bool,
) -> Observation:
    """Observe a jump that all clients share. It is confirmed if the median client does harm."""
    track = tracker.get(None, Check.SHIFT)
    if alarm.level <= 1 or (track and track.is_open):  # the new level needs time to settle
        return Observation(None, Check.SHIFT)
    harms = [score.harm for score in clients.values() if score.harm is not None]
    is_harmful = median(harms or [0]) > test.limit
    what = "Their training now works against the model." if is_harmful else no_harm(bool(harms))
    since = tracker.since(None, Check.SHIFT, number)
    return Observation(
        None,
        Check.SHIFT,
        alarm.level,
        AlertKind.FEDERATION_SHIFTED,
        f"{sentence(f'{alarm.text} in round {since}')} {what}",
        alarm.evidence,
        confirmed=is_harmful and not run_is_suspect,
        turns_to_open=1 if alarm.at_once else 2,
        turns_to_close=SHIFT_ROUNDS if is_harmful else TURNS_TO_CLOSE,
    )
