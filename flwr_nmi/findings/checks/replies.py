"""Run the checks on each client's reply, and tell its own faults from those that most share."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from flwr_nmi.findings.attendance import Attendance
from flwr_nmi.findings.checks.faults import Fault, Found
from flwr_nmi.findings.checks.starts import (
    started_from_a_new_model,
    started_from_an_old_model,
    started_from_its_own_model,
)
from flwr_nmi.findings.checks.weights import (
    inputs_are_far_larger,
    only_statistics_move,
    weights_blow_up,
)
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import Check, Evidence
from flwr_nmi.runtime.text import show_name
from flwr_nmi.tracker import SOUND_TURNS, Observation, Tracker

_ALL_THE_WEIGHT = 1_000  # times the examples of all the others together


def count_is_impossible(now: Measurements) -> Found:
    """Find a `num-examples` that is no count, or that outweighs all the others."""
    replies = now.replies
    counts = {name: replies.num_examples[name] or 0 for name in replies.offered}
    total = sum(counts.values())
    for name, count in counts.items():
        others = total - count
        if (claim := replies.impossible_counts.get(name)) is not None:
            text = f"it reports {claim:g} examples, which spoils a weighted average"
            evidence = Evidence("replies whose num-examples is no count", 1, 0)
            yield name, Fault(Cause.EXAMPLE_COUNT, text, (evidence,), is_harmful=True)
        elif 0 < _ALL_THE_WEIGHT * others < count:
            # The count may be true, and then leaving the client out would lose most of the data.
            text = (
                f"it reports {count:,} examples and all the others {others:,}, so a weighted "
                "average is its model alone"
            )
            evidence = Evidence(
                "its examples, over all others'", count / others, _ALL_THE_WEIGHT, True
            )
            yield name, Fault(Cause.EXAMPLE_COUNT, text, (evidence,))
        else:
            yield name, None


# A client's first fault may explain its later ones.
CHECKS = {
    Check.COUNT: count_is_impossible,
    Check.STALL: only_statistics_move,
    Check.NEW_START: started_from_a_new_model,
    Check.BLOW_UP: weights_blow_up,
    Check.INPUT_SCALE: inputs_are_far_larger,
    Check.OWN_START: started_from_its_own_model,
    Check.OLD_START: started_from_an_old_model,
}
_OF_THE_RUN_TOO = {
    Cause.WRONG_START: (Check.NEW_START, Check.OWN_START, Check.OLD_START),
    Cause.DIVERGED: (Check.BLOW_UP,),
}


@dataclass(frozen=True)
class ReplyChecks:
    """What the checks found of each client, and of most at once.

    A fault that most of a round's clients have is `common`, and the run's checks report it.

    `checked` are the causes that the round could have shown.
    """

    observations: Sequence[Observation] = ()
    common: Fault | None = None
    checked: tuple[Cause, ...] = ()


def check_replies(now: Measurements, tracker: Tracker, attendance: Attendance) -> ReplyChecks:
    """Run every check on the replies. Only a client's first fault can be confirmed."""
    if not now.settings.sensitivity:
        return ReplyChecks(tracker.dismissed(CHECKS))
    found = {check: dict(function(now)) for check, function in CHECKS.items()}
    _keep_the_likelier(found[Check.OWN_START], found[Check.OLD_START])
    first: dict[str, Fault] = {}
    for faults in reversed(found.values()):
        first |= {name: fault for name, fault in faults.items() if fault}
    common = _common_fault(first, len(now.updates.names) if now.updates else 0)
    run_is_suspect = common is not None or start_may_be_spoiled(now, tracker)
    observations = []
    for check, faults in found.items():
        observations += tracker.nothing_found(check, {name for name in faults if not faults[name]})
        may_follow = run_is_suspect and check is not Check.COUNT
        for name, fault in sorted(faults.items()):
            if fault:
                seen = _observe(tracker, attendance, now.scores.round, name, check, fault)
                is_its_own = fault is first[name] and not may_follow
                observations.append(replace(seen, confirmed=is_its_own))
    checked = tuple(
        cause
        for cause, checks in _OF_THE_RUN_TOO.items()
        if 2 * min(len(found[check]) for check in checks) > len(now.clients)
    )
    return ReplyChecks(observations, common, checked)


def _keep_the_likelier(own: dict[str, Fault | None], old: dict[str, Fault | None]) -> None:
    """Where a client seems to start from both its own model and an old one, keep one.

    A client's own last model shares its untrained weights with the model that it began from.
    """
    for name in own.keys() & old.keys():
        if (at_own := own[name]) and (at_old := old[name]):
            less_likely = own if at_own.evidence[0].value < at_old.evidence[0].value else old
            less_likely[name] = None


def start_may_be_spoiled(now: Measurements, tracker: Tracker) -> bool:
    """Return whether the model that the clients got may be to blame for what they send.

    A spoiled model makes sound training blow up, turn it right round or kill it.
    """
    return now.start_has_leapt or bool(tracker.early_signs - {Cause.PUBLIC_DATA})


def _common_fault(faults: Mapping[str, Fault], clients: int) -> Fault | None:
    """Return a fault that most clients share, told by the worst of them."""
    counts = Counter(fault.cause for fault in faults.values() if fault.cause in _OF_THE_RUN_TOO)
    for cause, count in counts.most_common(1):
        shown = {name: fault for name, fault in faults.items() if fault.cause is cause}
        worst = max(shown, key=lambda name: shown[name].evidence[0].value)
        if 2 * count > clients:
            which = "and first of all at" if cause is Cause.DIVERGED else "such as"
            who = f"at {count:,} of {clients:,} clients, {which} {show_name(worst)}"
            return replace(shown[worst], text=f"{who}, {shown[worst].text}")
    return None


def _observe(
    tracker: Tracker, attendance: Attendance, number: int, name: str, check: Check, fault: Fault
) -> Observation:
    (turns,) = attendance.clients.turns_of([name])
    text = f"{fault.text}."
    return replace(
        tracker.drift_observation(name, check, number, turns > SOUND_TURNS, text),
        evidence=fault.evidence,
        cause=fault.cause,
        is_harmful=fault.is_harmful,
        turns_to_open=fault.turns,
    )
