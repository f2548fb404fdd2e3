"""The three steps that judge a client's turn: suspect, confirm and explain. Each is pure.

Each takes the turn, and the `track` of what has been found of that client before.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from flwr_nmi.findings.behaviour.alarms import NOTHING, Alarm
from flwr_nmi.findings.behaviour.harm import no_harm
from flwr_nmi.findings.behaviour.turns import Turn
from flwr_nmi.findings.behaviour.unusual import AGAINST_ITS_PAST, AGAINST_ITS_PEERS
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import AlertKind, Evidence
from flwr_nmi.runtime.text import show_class
from flwr_nmi.tracker import CLOSE_BELOW_FRACTION, Ending, Track

_STALE_ROUNDS = 15  # after which a suspect's frozen baseline says nothing of today
_TURNS_TO_ADAPT = 8  # that the model gets to learn a client's inputs, where those cannot be seen
_OPPOSITE = 5.0  # times its limit: a client's model has plainly learned other answers

# These are multiples of the limit on harm.
_GREAT_HARM = 3.0  # is a sign by itself, even while the model is near chance
_LESS_HARM = 0.65  # is enough for a client that fails the labels or changed sharply
_LITTLE_HARM = 0.5  # or less, and a client's reply is not worth leaving out


def suspect(turn: Turn, track: Track | None, number: int) -> Alarm | Ending | None:
    """Return the strongest sign that the client is unusual, or else why the suspicion ends.

    The result is `None` if the turn shows neither. Time alone ends no suspicion.
    """
    sign = _strongest_sign(turn, track, number)
    if sign is None:
        return None
    if _is_only_different(turn, track):
        return "accepted"
    is_calm = sign.level <= (CLOSE_BELOW_FRACTION if track and track.is_open else 1)
    if not (track and track.is_confirmed):
        return "recovered" if is_calm else sign
    if not (is_calm or (turn.teaches_a_class and turn.harm_is_under(1))):
        return sign
    # A client also stops standing out once the model has taken on its mistake.
    return None if turn.model_may_share_its_fault else "recovered"


def _strongest_sign(turn: Turn, track: Track | None, number: int) -> Alarm | None:
    signs = [turn.plain, turn.labels, turn.new_inputs]
    if track and track.is_open:
        signs += [_score_while_open(track, turn, number), turn.harm]
    else:
        signs += [turn.changed, turn.outlier]
        if turn.harm:
            needed = 1 if turn.harm_stands_alone else _GREAT_HARM
            signs.append(replace(turn.harm, level=turn.harm.level / needed))
    return max(
        filter(None, signs),
        key=lambda sign: (sign.level > 1, sign is turn.plain, sign.at_once, sign.level),
        default=None,
    )


def _score_while_open(track: Track, turn: Turn, number: int) -> Alarm | None:
    """Return the score that keeps a suspicion open.

    Without a usable past, the client must stand apart from its peers, by as much as a change needs.
    """
    if turn.outlier and has_no_usable_past(track, number):
        factor = AGAINST_ITS_PEERS[0] / AGAINST_ITS_PAST[0] if track.is_confirmed else 1
        return replace(turn.outlier, level=turn.outlier.level * factor)
    return turn.changed or turn.outlier


def has_no_usable_past(track: Track, number: int) -> bool:
    """Return whether a client's baseline may include its fault, or was frozen too long ago."""
    return track.last.kind is AlertKind.CLIENT_OUTLIER or number - track.since >= _STALE_ROUNDS


def _is_only_different(turn: Turn, track: Track | None) -> bool:
    """Return whether there is evidence that the model serves this client, however odd it is."""
    if turn.plain:
        return False
    # A client's last evaluation is from before a change that sets in now.
    is_served = None if turn.has_changed and track is None else turn.is_served
    is_harmless = turn.harm_is_under(1)
    if _has_other_inputs(turn, track):
        if (turn.new_inputs or NOTHING).level > 1:  # that is news, even if it does no harm
            return False
        return is_harmless if is_served is None else is_served
    return bool(is_served and is_harmless and track and track.is_open and not track.is_confirmed)


def _has_other_inputs(turn: Turn, track: Track | None) -> bool:
    was_told = track is not None and track.last.cause is Cause.OTHER_INPUTS
    return was_told or (turn.novelty is not None and turn.novelty.is_other)


@dataclass(frozen=True)
class Ruling:
    """What a suspicion comes to. `proof` is this turn's evidence of harm, whatever it shows."""

    proof: Alarm | None
    is_confirmed: bool
    has_new_inputs: bool = False  # that is worth an alert, and is no fault
    contradicts: bool = False  # its reply spoils the average


def confirm(turn: Turn, track: Track | None, may_confirm: bool) -> Ruling:
    """Decide whether a suspicion is a fault, new inputs, or neither so far.

    Harm on the public data proves a fault only of a client whose inputs are like that data. Unless
    it `may_confirm`, something else may explain the turn, and nothing new is confirmed.
    """
    proof = _proof(turn)
    is_proven = may_confirm and proof is not None
    was_confirmed = track is not None and track.is_confirmed
    if turn.plain:
        is_confirmed = is_proven or was_confirmed
        is_stalled = turn.plain.cause is Cause.STALLED
        return Ruling(proof, is_confirmed, contradicts=is_confirmed and not is_stalled)

    novelty = turn.novelty
    if track and track.last.cause is Cause.OTHER_INPUTS:
        return Ruling(proof, True, has_new_inputs=True)
    if novelty and turn.has_changed and may_confirm and not was_confirmed:
        has_new_inputs = novelty.alarm.level > 1 or (novelty.has_risen and is_proven)
        if has_new_inputs:
            return Ruling(proof, True, has_new_inputs=True)
    does_harm = proof is not None or not turn.harm_is_under(_LITTLE_HARM)
    # Other inputs seldom make a model give the opposite answers.
    is_opposite = (turn.labels or NOTHING).level > _OPPOSITE
    if novelty:
        is_a_fault = is_proven and (novelty.is_alike or is_opposite)
        is_confirmed = (was_confirmed or is_a_fault) and not novelty.is_other
        return Ruling(proof, is_confirmed, contradicts=is_confirmed and does_harm)

    # Its inputs cannot be seen. But the harm that other inputs do fades as the model learns them.
    is_confirmed = is_proven or (was_confirmed and does_harm)
    is_great = (turn.harm or NOTHING).level > _GREAT_HARM
    has_lasted = is_great and track is not None and track.turns >= _TURNS_TO_ADAPT
    was_left_out = track is not None and track.last.is_harmful
    contradicts = is_confirmed and (is_opposite or has_lasted or was_left_out)
    return Ruling(proof, is_confirmed, contradicts=contradicts)


def _proof(turn: Turn) -> Alarm | None:
    """Return the turn's evidence of harm, if it has any.

    Strong grounds for suspicion are evidence too, so they need less harm. A model near chance
    proves little by itself, nor does harm to classes that the model lacks.
    """
    harm = turn.harm or NOTHING
    if turn.model_is_near_chance and not turn.fails_the_labels and harm.level <= _GREAT_HARM:
        return None
    if turn.plain or (turn.teaches_a_class and not (turn.labels or NOTHING).at_once):
        return turn.plain
    is_strong = (turn.labels or NOTHING).level > 1 or (turn.changed or NOTHING).at_once
    if harm.level > (_LESS_HARM if is_strong else 1):
        return harm
    if turn.own_loss and turn.own_loss.level > 1:
        return turn.own_loss
    return None


@dataclass(frozen=True)
class Explanation:
    """What is said of a client: `text` in words, and a `cause` only where one is singled out."""

    text: str
    evidence: tuple[Evidence, ...]
    cause: Cause | None = None
    classes: tuple[tuple[int, int], ...] = ()


def explain(
    turn: Turn, track: Track | None, sign: Alarm, ruling: Ruling, class_names: Sequence[str]
) -> Explanation:
    """Put a ruling into words. A cause is named only of a confirmed problem, and then stays."""
    main = ruling.proof or sign
    evidence = tuple(dict.fromkeys((*main.evidence, *sign.evidence)))
    of_inputs = (turn.novelty.evidence,) if turn.novelty else ()
    if ruling.has_new_inputs:
        text = (
            "its inputs seem to be of another kind than before, which the model has yet to learn."
        )
        return Explanation(text, (*of_inputs, *evidence), Cause.OTHER_INPUTS)
    if not ruling.is_confirmed:
        if ruling.proof is None:
            return Explanation(f"{main.text}. {no_harm(turn.harm is not None)}", evidence)
        if turn.novelty and not turn.novelty.is_alike:
            text = (
                f"{main.text}. Its inputs may only differ from the public ones, which is no fault."
            )
            return Explanation(text, (*evidence, *of_inputs))
        return Explanation(f"{main.text}.", evidence)

    named = next((each for each in (turn.plain, turn.labels) if each and each.cause), None)
    latest = named or (track.last if track else NOTHING)
    text = f"{main.text}."
    if latest.classes:
        pair = " and ".join(show_class(label, class_names) for label in latest.classes[0])
        text += f" Its model mixes up {pair}, as if their labels were swapped."
    evidence = tuple(dict.fromkeys((*main.evidence, *(named or sign).evidence)))
    return Explanation(text, evidence, latest.cause, latest.classes)
