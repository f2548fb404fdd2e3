"""With public labels: is a client's model good at the classes that it holds?

That takes no past and a single peer, so it finds a client that was wrong from its first round.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from flwr_nmi import thresholds as th
from flwr_nmi.findings.alerts.score import Alarm, Thresholds
from flwr_nmi.metrics.arrays import Floats, Mask
from flwr_nmi.metrics.pairs import OwnPairs
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.reports import Evidence


@dataclass(frozen=True)
class LabelVerdict:
    """`pair` is the two classes that it mixes up, if that is the alarm. `relabelled` are the
    (from, to) classes that would explain any mix-up.

    A client `keeps_up` with its peers if its AUC does. It `is_mended` if it also loses little of
    its separations, and `is_good` if it loses none.
    """

    alarm: Alarm
    keeps_up: bool
    is_mended: bool
    is_good: bool
    cause: Cause | None
    relabelled: tuple[tuple[int, int], ...]
    pair: tuple[int, int] | None


@dataclass(frozen=True)
class _Figures:
    """A client's mean AUC on its own pairs, its gain over the start's, and its best response."""

    auc: float
    gain: float
    clarity: float


def judge_by_labels(
    clients: Mapping[str, OwnPairs], sizes: Mapping[str, float], strictness: float
) -> dict[str, LabelVerdict]:
    """A size that is not known is NaN.

    A client whose peers have learned little has no verdict: their pairs are still arbitrary, or it
    is our own data that is wrong.
    """
    if len(clients) < 2:
        return {}
    table = np.array([_figures(own) for own in clients.values()])
    is_trained = bool(np.median(table[:, 0] - table[:, 1]) > th.TRAINED_AUC)
    peers = np.column_stack([_medians_of_the_others(column) for column in table.T])
    verdicts, is_public_error = {}, _mixed_up_by_all(clients)
    for row, (name, own) in enumerate(clients.items()):
        its, usual = _Figures(*table[row].tolist()), _Figures(*peers[row].tolist())
        if usual.auc > th.TRAINED_AUC:
            needed = strictness * math.sqrt(np.fmax(th.FEW_SAMPLES / sizes[name], 1))
            turned = own.turned(is_trained) * ~is_public_error[*own.classes.T]
            verdicts[name] = _judge(own, turned, its, usual, is_trained, needed)
    return verdicts


def _mixed_up_by_all(clients: Mapping[str, OwnPairs]) -> Mask:
    """At [a, b], whether several clients hold both, and none tells them apart as our labels do."""
    size = max(int(own.classes.max()) for own in clients.values()) + 1
    holders, right = np.zeros((2, size, size), int)
    for own in clients.values():
        holders[*own.classes.T] += own.weights >= th.HELD
        right[*own.classes.T] += (own.weights >= th.HELD) & (own.client > 0)
    is_common: Mask = (holders > 1) & (right == 0)
    return is_common


def _figures(own: OwnPairs) -> tuple[float, float, float]:
    auc = own.mean_auc(own.client)
    return auc, auc - own.mean_auc(own.start), own.responses.to_best


def _judge(
    own: OwnPairs,
    turned: Floats,
    its: _Figures,
    peers: _Figures,
    is_trained: bool,
    strictness: float,
) -> LabelVerdict:
    lagging = _lag(own, its, peers, strictness)
    mixed_up, pair = _worst_pair(own, turned, peers, is_trained, strictness)
    is_mixed_up = mixed_up.level > th.TOLD_AS_MIXED_UP
    alarm = max(lagging, mixed_up, key=lambda each: (each.alerts_at_once, each.level))

    keeps_each = (own.client > th.KEPT * np.maximum(own.start, 0))[own.weights >= th.HELD].all()
    change = float(np.average(own.client - own.start, weights=own.weights**2))
    keeps_up = bool(keeps_each and min(peers.gain, th.CLEAR_LAG) - its.gain < th.CLEAR_LAG)
    is_mended = keeps_up and change > -th.SLIGHT_LOSS
    is_good = keeps_up and change > (
        -th.NO_LOSS if own.weights.max() > th.HOLDS_TWO else th.SLIGHT_LOSS
    )
    cause = _cause(own, its, peers, is_mixed_up)
    relabelled = _relabelled(own, pair) if is_mixed_up and cause is not Cause.INPUTS else ()
    return LabelVerdict(
        alarm, keeps_up, is_mended, is_good, cause, relabelled, pair if alarm is mixed_up else None
    )


def _lag(own: OwnPairs, its: _Figures, peers: _Figures, strictness: float) -> Alarm:
    """Its classes may be hard ones, so it must trail both in its AUC and in what it gained."""
    shortfall = max(min(peers.auc - its.auc, peers.gain - its.gain), 0)
    applies = its.gain < th.NO_GAIN and own.weights.max() >= th.HELD
    needed = Thresholds(*th.LAG_OF_ONE_PAIR if len(own.weights) == 1 else th.LAG)
    evidence = Evidence("AUC on its own classes", its.auc, its.auc + shortfall)
    return needed.alarm(applies * shortfall / strictness, evidence)


def _worst_pair(
    own: OwnPairs, turned: Floats, peers: _Figures, is_trained: bool, strictness: float
) -> tuple[Alarm, tuple[int, int]]:
    worst, needed = (
        int(turned.argmax()),
        Thresholds(*th.MIXED_UP if is_trained else th.MIXED_UP_UNTRAINED),
    )
    evidence = Evidence("AUC on two of its classes", ndtr(own.client[worst]), peers.auc)
    first, second = own.classes[worst].tolist()
    return needed.alarm(turned[worst] / strictness, evidence), (first, second)


def _cause(own: OwnPairs, its: _Figures, peers: _Figures, is_mixed_up: bool) -> Cause | None:
    """Other labels leave a model as sharp as its peers'. Random ones leave it no opinion."""
    is_negated = len(own.weights) > 1 and own.responses.to_own < th.NEGATED * its.clarity
    is_sharp = its.clarity > th.SHARP * peers.clarity
    if is_negated:
        return Cause.INPUTS
    if is_sharp:
        return Cause.RELABELLED if is_mixed_up else None
    return Cause.LABEL_NOISE if own.responses.contrast < th.FLAT else None


def _relabelled(own: OwnPairs, worst: tuple[int, int]) -> tuple[tuple[int, int], ...]:
    """A young model also lumps like classes together, but that does not turn their pair round."""
    kept_apart = {frozenset(pair) for pair in own.classes[own.client > 0].tolist()}
    found = [pair for pair in own.responses.relabelled if frozenset(pair) not in kept_apart]
    return tuple(found) or (worst, worst[::-1])


def _medians_of_the_others(values: Floats) -> Floats:
    """The higher middle value, so that one wrong peer of two does not set the standard."""
    ordered, ranks = np.sort(values), values.argsort().argsort()
    middle = (len(values) - 1) // 2
    medians: Floats = np.where(ranks <= middle, ordered[middle + 1], ordered[middle])
    return medians
