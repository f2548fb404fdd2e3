"""With public labels: is a client's model good at the classes that it holds?

That takes no past and a single peer, so it finds a site that was wrong from its first round.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from flwr_nmi.findings.alerts.score import Alarm, Thresholds
from flwr_nmi.metrics.arrays import Floats, Mask
from flwr_nmi.metrics.pairs import OwnPairs
from flwr_nmi.records.reports import Evidence

# How far its gain in AUC falls short of its peers', and a mixed-up pair's separation.
LAG, MIXED_UP = Thresholds(0.16, 0.25), Thresholds(0.5, 1.2)

_HOLDS_TWO, _HELD = 0.55, 0.3  # a pair's weight: for the lag to count, and for the pair itself
_MAIN, _SUREST = 0.8, 0.95  # of the largest weight
_NO_GAIN = 0.02
_TOLD_APART = 0.5  # a separation, by the starting model or a peer
_SLIP = 0.05  # in mean separation
_GOOD_PEER = 0.6  # an AUC
_CLEAR_LAG, _KEPT = 0.03, 0.6  # what a sound client stays under, and keeps of each separation


@dataclass(frozen=True)
class LabelVerdict:
    """`pair` is the two classes that it mixes up, if that is the alarm.

    A client `is_mended` once it keeps up with its peers, and `is_good` if it also spoils nothing.
    """

    alarm: Alarm
    is_mended: bool
    is_good: bool
    relabelled: tuple[tuple[int, int], ...]
    pair: tuple[int, int] | None = None


def judge_by_labels(clients: Mapping[str, OwnPairs], strictness: float) -> dict[str, LabelVerdict]:
    """A client of one class has no verdict. Nor has any where all are bad, as our data may be."""
    clients = {name: own for name, own in clients.items() if own.weights.max() >= _HELD}
    if len(clients) < 2:
        return {}
    aucs = np.array([(o.mean_auc(o.client), o.mean_auc(o.start)) for o in clients.values()])
    peer_gains, best = _medians_of_the_others(aucs[:, 0] - aucs[:, 1]), _best_by_pair(clients)
    if aucs[:, 0].max() < _GOOD_PEER:
        return {}
    rows = zip(clients.items(), aucs.tolist(), peer_gains.tolist(), strict=True)
    return {
        name: _judge(own, auc, start, peer_gain, best, strictness)
        for (name, own), (auc, start), peer_gain in rows
    }


def _judge(
    own: OwnPairs, auc: float, start: float, peer_gain: float, best: Floats, strictness: float
) -> LabelVerdict:
    gain, largest = auc - start, own.weights.max()
    lag = (peer_gain - gain) / strictness if largest > _HOLDS_TWO and gain < _NO_GAIN else 0.0
    evidence = Evidence("AUC on its own classes", auc, min(start + peer_gain, 1))
    alarm, pair = Alarm(max(lag, 0) / LAG.if_repeated, lag > LAG.at_once, (evidence,)), None

    is_main = own.weights >= max(_HELD, _MAIN * largest)
    others = np.maximum(best[*own.classes.T], own.start)
    is_suspect = is_main & (others > _TOLD_APART) & (own.client < own.start - MIXED_UP.if_repeated)
    if is_suspect.any():
        worst = int(np.where(is_suspect, own.client, np.inf).argmin())
        level = -float(own.client[worst]) / strictness / MIXED_UP.if_repeated
        at_once = _is_plainly_mixed_up(own, is_suspect, strictness) or alarm.alerts_at_once
        if level > max(alarm.level, 0):
            first, second = own.classes[worst].tolist()
            found = Evidence("AUC on two of its classes", *ndtr([own.client[worst], others[worst]]))
            alarm, pair = Alarm(level, at_once, (found, evidence)), (first, second)
        else:
            alarm = Alarm(alarm.level, at_once, alarm.evidence)
    keeps_each = (own.client > _KEPT * np.maximum(own.start, 0))[is_main].all()
    is_mended = bool(keeps_each and min(peer_gain, _CLEAR_LAG) - gain < _CLEAR_LAG)
    kept = np.average(own.client - own.start, weights=own.weights**2)
    is_good = is_mended and largest > _HOLDS_TWO and bool(kept > -_SLIP)
    return LabelVerdict(alarm, is_mended, is_good, own.relabelled, pair)


def _is_plainly_mixed_up(own: OwnPairs, is_suspect: Mask, strictness: float) -> bool:
    is_sure = is_suspect & (own.weights >= max(_HOLDS_TWO, _SUREST * own.weights.max()))
    has_turned = own.client < np.minimum(own.start, 0) - strictness * MIXED_UP.at_once
    return bool((is_sure & has_turned).any())


def _best_by_pair(clients: Mapping[str, OwnPairs]) -> Floats:
    """At [a, b], the best separation by any client that holds both."""
    size = max(int(own.classes.max()) for own in clients.values()) + 1
    best = np.full((size, size), -np.inf)
    for own in clients.values():
        held = np.where(own.weights >= _HELD, own.client, -np.inf)
        best[*own.classes.T] = np.maximum(best[*own.classes.T], held)
    return best


def _medians_of_the_others(values: Floats) -> Floats:
    """The higher middle value, so that one wrong peer of two does not set the standard."""
    ordered, ranks = np.sort(values), values.argsort().argsort()
    middle = (len(values) - 1) // 2
    medians: Floats = np.where(ranks <= middle, ordered[middle + 1], ordered[middle])
    return medians
