"""The three steps that judge a client's turn: suspect, confirm and explain. Each is pure."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from flwr_nmi.findings.behaviour.alarms import (
    AGAINST_ITS_PAST,
    AGAINST_ITS_PEERS,
    NOTHING,
    Alarm,
    no_harm,
)
from flwr_nmi.findings.behaviour.turns import Turn
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.reports import AlertKind, Evidence
from flwr_nmi.runtime.text import show_class
from flwr_nmi.tracker import Track


@dataclass(frozen=True)
class Explanation:
    """What is said of a client: `text` in words, and a `cause` only where one is singled out."""

    text: str
    evidence: tuple[Evidence, ...]
    cause: Cause | None
    classes: tuple[tuple[int, int], ...]


def suspect(turn: Turn, track: Track | None, number: int, harm_is_a_sign: bool) -> Alarm | None:
    """Return the strongest sign that the client is unusual, or `None` if none could be measured."""
    scores = [turn.changed, turn.outlier]
    if track and track.is_open:
        scores = [_score_while_open(track, turn, number)]
    signs = [turn.plain, turn.labels, *scores]
    if harm_is_a_sign or (track and track.is_confirmed):
        signs.append(turn.harm)
    return max(
        filter(None, signs),
        key=lambda sign: (sign.level > 1, sign is turn.plain, sign.at_once, sign.level),
        default=None,
    )


_LESS_HARM = 0.65  # of either limit is enough for a client that fails the labels or changed sharply


def confirm(turn: Turn, model_is_near_chance: bool) -> Alarm | None:
    """Return what would prove a suspicion right. Strong grounds need less harm.

    A model near chance proves nothing by itself, nor does harm to classes that the model lacks.
    """
    if model_is_near_chance and not turn.fails_the_labels:
        return None
    if turn.plain or turn.teaches_a_class:
        return turn.plain
    is_strong = (turn.labels or NOTHING).level > 1 or (turn.changed or NOTHING).at_once
    if turn.harm and turn.harm.level > (_LESS_HARM if is_strong else 1):
        return turn.harm
    if turn.own_loss and turn.own_loss.level > 1:
        return turn.own_loss
    return None


def explain(
    turn: Turn,
    sign: Alarm,
    proof: Alarm | None,
    is_confirmed: bool,
    track: Track | None,
    class_names: Sequence[str],
) -> Explanation:
    """A cause is named only of a confirmed problem, and then stays."""
    causes = (turn.plain, turn.labels) if is_confirmed else ()
    named = next((each for each in causes if each and each.cause), None)
    latest = named or (track.last if track else NOTHING)
    text = f"{(proof or sign).text}."
    if latest.classes:
        pair = " and ".join(show_class(label, class_names) for label in latest.classes[0])
        text += f" Its model mixes up {pair}, as if their labels were swapped."
    elif not (is_confirmed or proof):
        text += f" {no_harm(turn.harm is not None)}"
    evidence = dict.fromkeys((*(proof or sign).evidence, *(named or sign).evidence))
    return Explanation(text, tuple(evidence), latest.cause, latest.classes)


_STALE_ROUNDS = 15  # after which a suspect's frozen baseline says nothing of today


def has_no_usable_past(track: Track, number: int) -> bool:
    """Ignore the baseline if it may include the fault, or has been frozen for too long."""
    return track.last.kind is AlertKind.CLIENT_OUTLIER or number - track.since >= _STALE_ROUNDS


def _score_while_open(track: Track, turn: Turn, number: int) -> Alarm | None:
    """Without a usable past, it must stand apart from its peers, by as much as a change needs."""
    if turn.outlier and has_no_usable_past(track, number):
        factor = AGAINST_ITS_PEERS[0] / AGAINST_ITS_PAST[0] if track.is_confirmed else 1
        return replace(turn.outlier, level=turn.outlier.level * factor)
    return turn.changed or turn.outlier
