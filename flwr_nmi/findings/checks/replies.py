"""Checks on each client's reply: its count, its statistics, its size and where it started from."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.findings.failures import ATTENDANCE
from flwr_nmi.findings.finding import Finding, Observed
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.weight_samples import cosine, norm
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.reports import Check, Evidence, RoundReport
from flwr_nmi.runtime.text import show_name
from flwr_nmi.tracker import Observation

_TINY = 1e-30


@dataclass(frozen=True)
class Fault:
    """`text` says what is wrong, with its figure. It counts once it shows `turns` times running.

    With `is_harmful`, the client's reply spoils the average. Unless it `is_firm`, one client that
    has it is only suspected.
    """

    cause: Cause
    text: str
    evidence: tuple[Evidence, ...]
    turns: int = 1
    is_harmful: bool = False
    is_firm: bool = True


Found = Iterator[tuple[str, Fault | None]]  # a client that could not be checked is left out


def count_is_impossible(now: Measurements) -> Found:
    yield from ((name, None) for name in now.replies.offered)
    for name, claim in now.replies.impossible_counts.items():
        text = f"it reports {claim:g} examples, which spoils a weighted average"
        evidence = (Evidence("replies whose num-examples is no count", 1, 0),)
        yield name, Fault(Cause.EXAMPLE_COUNT, text, evidence, is_harmful=True)


def inputs_are_far_larger(now: Measurements) -> Found:
    """The first BatchNorm layer's variance is a client's own measure of its inputs' scale.

    A client that takes few steps keeps much of the starting model's, so it must exceed that too.
    For the same reason its peers catch up once it is averaged in, which does not clear it.
    """
    updates = now.updates
    if updates is None or len(updates.names) < 2 or not len(updates.start_sample.variances):
        return
    variances = {name: float(np.median(s.variances)) for name, s in updates.samples.items()}
    start, ordered = float(np.median(updates.start_sample.variances)), sorted(variances.values())
    usual = max(ordered[(len(ordered) - 2) // 2], _TINY)
    for name, variance in variances.items():
        if variance <= max(th.UNEQUAL_VARIANCES * usual, start):
            yield name, None
        if variance <= max(th.FAR_LARGER * usual, start):
            continue
        text = (
            "its inputs seem to be on another scale, as the variance in its first BatchNorm "
            f"layer is {variance / usual:,.0f} times its peers'"
        )
        evidence = (Evidence("variance in the first BatchNorm layer", variance, usual),)
        yield name, Fault(Cause.INPUTS, text, evidence, is_harmful=True)


def started_from_a_new_model(now: Measurements) -> Found:
    """Training turns the weights a little. A new model is unrelated, and of a usual size."""
    for name, start, reply in _trained_weights(now):
        first = next(iter(now.recent.starts.values()), start)
        if abs(alike := cosine(reply, start)) >= th.UNRELATED:
            yield name, None
        elif th.SHRUNK * first.std() < reply.std() <= th.HARD_TRAINING * start.std():
            text = (
                "training seems to start from a new model, as the weights sent back have a "
                f"cosine of {alike:z.2f} with the global ones"
            )
            evidence = (Evidence("cosine with the global weights", alike, 1),)
            yield name, Fault(Cause.WRONG_START, text, evidence, is_harmful=True)


def weights_blow_up(now: Measurements) -> Found:
    for name, start, reply in _trained_weights(now):
        if (growth := norm(reply) / norm(start)) <= th.BLOWN_UP:
            yield name, None
            continue
        text = f"local training blows up, and makes the weights {growth:.3g} times as large"
        evidence = (Evidence("growth of the weights in one round", growth, 1),)
        yield name, Fault(Cause.DIVERGED, text, evidence, is_harmful=True)


def _trained_weights(now: Measurements) -> Iterator[tuple[str, Floats, Floats]]:
    """Each client's name, start and reply. Weights that start from 0 have no size to go by."""
    if updates := now.updates:
        start = updates.start[counted := updates.is_trained & (updates.start != 0)]
        if len(start) >= th.ENOUGH_TO_COMPARE:
            for name, sample in updates.samples.items():
                yield name, start, sample.values[counted].astype(np.float64)


def started_from_its_own_model(now: Measurements) -> Found:
    updates, last_start = now.updates, now.recent.last_start
    if updates is None or last_start is None:
        return
    if norm(updates.start - last_start) < th.SERVER_MOVED * norm(updates.mean_change):
        return  # from the same start as before, a sound client returns to the very same place
    for name, change in zip(updates.names, updates.changes, strict=True):
        if name in updates.with_varied_steps and (last := now.recent.replies.get(name)) is not None:
            yield name, _started_from("the client's own last model", last, updates.start, change)


def started_from_an_old_model(now: Measurements) -> Found:
    """Only a few are kept, so a client whose weights lie further back than any is not cleared."""
    if (updates := now.updates) is None or not now.recent.starts:
        return
    olds = np.array(list(now.recent.starts.values()))
    gaps = olds - updates.start
    near = (th.AT_A_MODEL * np.abs(gaps)).astype(np.float32)
    are_past_halfway = (updates.changes @ gaps.T > (gaps**2).sum(axis=1) / 2).all(axis=1)
    for name, change, is_far in zip(updates.names, updates.changes, are_past_halfway, strict=True):
        if name in updates.with_varied_steps:
            likeliest = (np.abs(updates.samples[name].values - olds) < near).sum(axis=1).argmax()
            fault = _started_from("an older global model", olds[likeliest], updates.start, change)
            if fault or not is_far:
                yield name, fault


def _started_from(what: str, other: Floats, start: Floats, change: Floats) -> Fault | None:
    """Training leaves some weights all but exactly where they began, which shows where that was.

    A sound client under skew also ends near its last model, but not exactly at it.
    """
    gaps = other - start
    differ = np.abs(gaps) > th.NO_UPDATE * np.abs(start)
    if (count := np.count_nonzero(differ)) < th.ENOUGH_TO_COMPARE:
        return None
    near = th.AT_A_MODEL * np.abs(gaps) * differ
    usual, stayed = (
        np.count_nonzero(np.abs(each) < near) / count for each in (change, change - gaps)
    )
    if stayed - usual <= th.LEAD_OF_ANOTHER_START:
        return None
    text = (
        f"training seems to start from {what}, as {stayed:.0%} of the weights that tell the two "
        f"apart lie at that model and {usual:.0%} at the global one"
    )
    evidence = (Evidence(f"share of weights at {what}", stayed, usual),)
    return Fault(
        Cause.WRONG_START, text, evidence, turns=2, is_firm=bool(stayed - usual > th.FIRM_LEAD)
    )


# A client's first fault may explain its later ones.
CHECKS = {
    Check.COUNT: count_is_impossible,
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
class CommonFaults:
    """A fault that most of a round's clients have is the run's, and the run's checks report it.

    `checked` are the causes that the round could have shown.
    """

    common: Fault | None = None
    checked: tuple[Cause, ...] = ()


def check_replies(
    _: CommonFaults, now: Measurements, report: RoundReport
) -> Observed[CommonFaults]:
    if not now.settings.sensitivity:
        return CommonFaults(), report, now.tracker.dismissed(CHECKS)
    found = {check: dict(function(now)) for check, function in CHECKS.items()}
    first: dict[str, Fault] = {}
    for faults in reversed(found.values()):
        first |= {name: fault for name, fault in faults.items() if fault}
    common = _common_fault(first, len(now.updates.names) if now.updates else 0)
    at_fault = {seen.client for seen in now.tracker.confirmed if seen.check == Check.BEHAVIOUR}
    observations = []
    for check, faults in found.items():
        observations += now.tracker.nothing_found(check, {n for n in faults if not faults[n]})
        may_follow = check is not Check.COUNT and bool(common or now.start_may_be_spoiled)
        for name, fault in sorted(faults.items()):
            if fault:
                # Training on wrong data can return to the very same weights in each round.
                is_explained = check is Check.OWN_START and name in at_fault
                is_its_own = fault is first[name] and not (is_explained or may_follow)
                observations.append(_observe(now, name, check, fault, is_its_own and fault.is_firm))
    checked = tuple(
        cause
        for cause, checks in _OF_THE_RUN_TOO.items()
        if 2 * min(len(found[check]) for check in checks) > len(now.clients)
    )
    return CommonFaults(common, checked), report, observations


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
    now: Measurements, name: str, check: Check, fault: Fault, confirmed: bool
) -> Observation:
    (turns,) = ATTENDANCE.memory_in(now.memories).clients.turns_of([name])
    number, is_ambiguous = now.replies.round, check is Check.OWN_START
    text = f"{fault.text}." + " Training that is stuck can look the same." * is_ambiguous
    return replace(
        now.tracker.of_drift(name, check, number, turns > th.SOUND_TURNS, text),
        evidence=fault.evidence,
        cause=None if is_ambiguous else fault.cause,
        confirmed=confirmed,
        is_harmful=fault.is_harmful,
        turns_to_open=fault.turns,
    )


REPLIES = Finding(
    "replies",
    "check the replies",
    CommonFaults,
    check_replies,
    before_aggregation=True,
    decides_health=True,
    is_saved=False,
)
