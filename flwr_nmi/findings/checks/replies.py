"""Checks on each client's reply: its count, its statistics, its size and where it started from."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from flwr_nmi.findings.attendance import Attendance
from flwr_nmi.findings.differences import UNEQUAL_VARIANCES
from flwr_nmi.measuring.measurements import (
    AT_A_MODEL,
    ENOUGH_TO_COMPARE,
    HARD_TRAINING,
    NO_UPDATE,
    Measurements,
)
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.weight_samples import cosine, norm
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import Check, Evidence
from flwr_nmi.runtime.text import show_name
from flwr_nmi.tracker import SOUND_TURNS, Observation, Tracker

_TINY = 1e-30


@dataclass(frozen=True)
class Fault:
    """`text` says what is wrong, with its figure. It counts once it shows `turns` times running.

    With `is_harmful`, the client's reply spoils the average.
    """

    cause: Cause
    text: str
    evidence: tuple[Evidence, ...]
    turns: int = 1
    is_harmful: bool = False


Found = Iterator[tuple[str, Fault | None]]  # a client that could not be checked is left out


_ALL_THE_WEIGHT = 1_000  # times the examples of all the others together


def count_is_impossible(now: Measurements) -> Found:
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


_FAR_LARGER = 20.0  # times its peers' BatchNorm variance; a sound client stays under 5


def inputs_are_far_larger(now: Measurements) -> Found:
    """The first BatchNorm layer's variance is a client's own measure of its inputs' scale.

    A client that takes few steps keeps much of the starting model's, so it must exceed that too.
    For the same reason its peers catch up once it is averaged in, which does not clear it.
    Larger weights raise the variance too, so their growth is taken out.
    """
    updates = now.updates
    if updates is None or len(updates.names) < 2 or not len(updates.start_sample.variances):
        return
    variances = {}
    for name, sample in updates.samples.items():
        growth = max(norm(sample.first_matrix) / (norm(updates.start_sample.first_matrix) or 1), 1)
        variances[name] = float(np.median(sample.variances)) / growth**2
    start = float(np.median(updates.start_sample.variances))
    ordered = sorted(variances.values())
    usual = max(ordered[(len(ordered) - 2) // 2], _TINY)
    for name, variance in variances.items():
        if variance <= max(UNEQUAL_VARIANCES * usual, start):
            yield name, None
        if variance <= max(_FAR_LARGER * usual, start):
            continue
        text = (
            "its inputs seem to be on another scale, as the variance in its first BatchNorm "
            f"layer is {variance / usual:,.0f} times its peers'"
        )
        evidence = (
            Evidence(
                "variance in the first BatchNorm layer", variance, usual, whose="its peers have"
            ),
        )
        yield name, Fault(Cause.INPUTS, text, evidence, is_harmful=True)


_SHRUNK = 0.1  # of the first model's weights: smaller ones have decayed, and are no new model
_UNRELATED = 0.12  # a cosine with the global weights: a new model's lies within this of 0


def started_from_a_new_model(now: Measurements) -> Found:
    """Training turns the weights a little. A new model is unrelated, and of a usual size."""
    for name, start, reply in _trained_weights(now):
        first = next(iter(now.recent.starts.values()), start)
        if abs(alike := cosine(reply, start)) >= _UNRELATED:
            yield name, None
        elif _SHRUNK * first.std() < reply.std() <= HARD_TRAINING * start.std():
            text = (
                "training seems to start from a new model, as the weights sent back have a "
                f"cosine of {alike:z.2f} with the global ones"
            )
            evidence = (Evidence("cosine with the global weights", alike, 1),)
            yield name, Fault(Cause.WRONG_START, text, evidence, is_harmful=True)


_BLOWN_UP = 10.0  # times the norm of the starting weights: local training has blown up


def weights_blow_up(now: Measurements) -> Found:
    for name, start, reply in _trained_weights(now):
        if (growth := norm(reply) / norm(start)) <= _BLOWN_UP:
            yield name, None
            continue
        text = f"local training blows up, and makes the weights {growth:.3g} times as large"
        evidence = (Evidence("growth of the weights in one round", growth, 1),)
        yield name, Fault(Cause.DIVERGED, text, evidence, is_harmful=True)


def only_statistics_move(now: Measurements) -> Found:
    """A function's update norm counts any statistics among its arrays, which move untrained."""
    updates = now.updates
    if (
        updates is None
        or len(updates.start) < ENOUGH_TO_COMPARE
        or not now.scorer.backend.unchecked
    ):
        return
    most_train = 2 * np.count_nonzero(updates.norms) > len(updates.names)
    for name, moved in zip(updates.names, updates.norms, strict=True):
        if moved:
            yield name, None
        elif most_train and now.clients[name].score.update_norm:
            text = "it has stopped training, as none of its weight matrices has moved"
            yield name, Fault(Cause.STALLED, text, (Evidence("weight matrices that moved", 0, 1),))


def _trained_weights(now: Measurements) -> Iterator[tuple[str, Floats, Floats]]:
    """Yield each client's name, start and reply.

    Weights that start from 0 have no size to go by.
    """
    if updates := now.updates:
        start = updates.start[counted := updates.is_trained & (updates.start != 0)]
        if len(start) >= ENOUGH_TO_COMPARE:
            for name, sample in updates.samples.items():
                yield name, start, sample.values[counted].astype(np.float64)


_SERVER_MOVED = 0.5  # of the clients' mean update, for this round's start to be a new one


_IGNORES_THE_GLOBAL_MODEL = Fault(
    Cause.WRONG_START,
    "training throws the global weights away, as the very same weights came back from another "
    "starting model (in scikit-learn, set warm_start=True)",
    (Evidence("share of weights that are as in its last reply", 1, 0),),
)


def started_from_its_own_model(now: Measurements) -> Found:
    updates = now.updates
    last_start = now.recent.last_start
    if updates is None or last_start is None:
        return
    if norm(updates.start - last_start) < _SERVER_MOVED * norm(updates.mean_change):
        return  # from the same start as before, a sound client returns to the very same place
    for name, change in zip(updates.names, updates.changes, strict=True):
        last = now.recent.replies.get(name)
        if last is None or name not in updates.with_varied_steps:
            continue
        if np.array_equal(last, updates.samples[name].values):
            yield name, _IGNORES_THE_GLOBAL_MODEL
        else:
            yield name, _started_from("the client's own last model", last, updates.start, change)


def started_from_an_old_model(now: Measurements) -> Found:
    """Only a few are kept, so a client whose weights lie further back than any is not cleared."""
    if (updates := now.updates) is None or not now.recent.starts:
        return
    olds = np.array(list(now.recent.starts.values()))
    gaps = olds - updates.start
    near = (AT_A_MODEL * np.abs(gaps)).astype(np.float32)
    are_past_halfway = (updates.changes @ gaps.T > (gaps**2).sum(axis=1) / 2).all(axis=1)
    for name, change, is_far in zip(updates.names, updates.changes, are_past_halfway, strict=True):
        if name in updates.with_varied_steps:
            likeliest = (np.abs(updates.samples[name].values - olds) < near).sum(axis=1).argmax()
            fault = _started_from("an older global model", olds[likeliest], updates.start, change)
            if fault or not is_far:
                yield name, fault


_LEAD_OF_ANOTHER_START = 0.05  # the share of the weights at it, less that at the global model


def _started_from(what: str, other: Floats, start: Floats, change: Floats) -> Fault | None:
    """Training leaves some weights all but exactly where they began, which shows where that was.

    A fit that converges ends near its last result from any start, with all its weights. So a weight
    counts as being at a model only if it lies far nearer to it than most weights do.
    """
    gaps = other - start
    differ = np.abs(gaps) > NO_UPDATE * np.abs(start)
    if np.count_nonzero(differ) < ENOUGH_TO_COMPARE:
        return None
    along = change[differ] / gaps[differ]  # 0 at the global model, and 1 at the other
    from_other = np.abs(along - 1)
    most = 3 * len(along) // 4
    near = AT_A_MODEL * min(np.partition(from_other, most)[most], 1)
    usual = np.count_nonzero(np.abs(along) <= near) / len(along)
    stayed = np.count_nonzero(from_other <= near) / len(along)
    if stayed - usual <= _LEAD_OF_ANOTHER_START:
        return None
    text = (
        f"training seems to start from {what}, as {stayed:.0%} of the weights that tell the two "
        f"apart lie at that model and {usual:.0%} at the global one"
    )
    evidence = (
        Evidence(
            f"share of weights at {what}", stayed, usual, whose="the share at the global model is"
        ),
    )
    return Fault(Cause.WRONG_START, text, evidence, turns=2)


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
    """A fault that most of a round's clients have is `common`, and the run's checks report it.

    `checked` are the causes that the round could have shown.
    """

    observations: Sequence[Observation] = ()
    common: Fault | None = None
    checked: tuple[Cause, ...] = ()


def check_replies(now: Measurements, tracker: Tracker, attendance: Attendance) -> ReplyChecks:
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
        observations += tracker.nothing_found(check, {n for n in faults if not faults[n]})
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
    """A client's own last model shares its untrained weights with the model that it began from."""
    for name in own.keys() & old.keys():
        if (at_own := own[name]) and (at_old := old[name]):
            less_likely = own if at_own.evidence[0].value < at_old.evidence[0].value else old
            less_likely[name] = None


def start_may_be_spoiled(now: Measurements, tracker: Tracker) -> bool:
    """A spoiled model makes sound training blow up, turn it right round or kill it."""
    return now.start_has_leapt or bool(tracker.early_signs - {Cause.PUBLIC_DATA})


def _common_fault(faults: Mapping[str, Fault], clients: int) -> Fault | None:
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
