"""Alarms for a client whose model fails the public labels of the classes that it holds."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.special import ndtr

from flwr_nmi.findings.behaviour.alarms import Alarm
from flwr_nmi.findings.behaviour.baselines import medians_of_the_others
from flwr_nmi.metrics.arrays import Mask
from flwr_nmi.metrics.pairs import OwnPairs
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import Evidence

_MEDIAN_PEER = "the median client has"

_MIXED_UP = (0.45, 0.6)  # standard deviations by which a pair of classes is the wrong way round
_LAG = (0.08, 0.16)  # by which its AUC falls short of its peers'
_LAG_OF_ONE_PAIR = (0.2, 0.75)  # the same with two classes, where no other pair evens out the noise
_TRAINED_AUC = 0.75  # that the peers need before the labels judge anyone
_HELD = 0.3  # a pair's weight from which the client counts as holding both classes
_NO_GAIN = 0.02  # in AUC: a client that gains more does not lag
_FEW_SAMPLES = 75  # a smaller client gets higher thresholds


def by_labels(
    clients: Mapping[str, OwnPairs], sizes: Mapping[str, float], strictness: float
) -> dict[str, Alarm]:
    """Judge whether each client's model is good at the classes that it holds.

    That takes no past, and only one peer. A client whose peers have learned little is not judged:
    their pairs are still arbitrary, or it is our own data that is wrong. A size that is not known
    is NaN.
    """
    if len(clients) < 2:
        return {}
    aucs = np.array([own.mean_auc(own.client) for own in clients.values()])
    gains = aucs - [own.mean_auc(own.start) for own in clients.values()]
    is_trained = bool(np.median(aucs - gains) > _TRAINED_AUC)
    usual_aucs = medians_of_the_others(aucs)
    usual_gains = medians_of_the_others(gains)
    alarms = {}
    is_public_error = _mixed_up_by_all(clients)
    for row, (name, own) in enumerate(clients.items()):
        usual = usual_aucs[row]
        if not usual > _TRAINED_AUC:
            continue
        needed = strictness * math.sqrt(np.fmax(_FEW_SAMPLES / sizes[name], 1))
        evidence = Evidence(
            "AUC on its own classes (0.5 is a guess)", aucs[row], usual, whose=_MEDIAN_PEER
        )

        lag = 0.0
        if gains[row] < _NO_GAIN and own.weights.max() >= _HELD:
            # Its classes may be hard ones, so it must trail both in its AUC and in what it gained.
            lag = max(min(usual - aucs[row], usual_gains[row] - gains[row]), 0)
        limits = _LAG_OF_ONE_PAIR if len(own.weights) == 1 else _LAG
        text = "its model is poor at telling its own classes apart"
        lagging = Alarm.of(lag / needed, limits, text, evidence)

        turned = np.where(is_public_error[*own.classes.T], 0, own.turned(is_trained))
        text = "its model tells some of its own classes apart the wrong way round"
        mixed_up = Alarm.of(turned.max() / needed, _MIXED_UP, text, evidence)

        alarm = max(lagging, mixed_up, key=lambda each: (each.at_once, each.level))
        alarms[name] = _with_any_swap(alarm, own, usual) if alarm.level > 1 else alarm
    return alarms


_INTACT = 0.7  # the share of its other classes that it answers right, for a pair to be a swap
_FEWEST_INTACT = 5  # such classes


def _with_any_swap(alarm: Alarm, own: OwnPairs, usual: float) -> Alarm:
    """Name a swap, if each of two classes is answered as the other and most others right.

    Among few classes, other faults give that by chance.
    """
    is_held = own.weights > _HELD / 2
    is_swapped = is_held & (own.answers[own.classes] == own.classes[:, ::-1]).all(axis=1)
    others = np.setdiff1d(own.classes[is_held], own.classes[is_swapped])
    intact = (own.answers[others] == others).sum()
    if is_swapped.sum() != 1 or intact < max(_FEWEST_INTACT, _INTACT * len(others)):
        return alarm
    first, second = own.classes[is_swapped][0].tolist()
    auc = round(float(ndtr(own.client[is_swapped][0])), 2)
    evidence = Evidence("AUC on those two classes (0.5 is a guess)", auc, usual, whose=_MEDIAN_PEER)
    pairs = (first, second), (second, first)
    return replace(alarm, evidence=(evidence,), cause=Cause.RELABELLED, classes=pairs)


def _mixed_up_by_all(clients: Mapping[str, OwnPairs]) -> Mask:
    """Find the pairs that several clients hold, and none tells apart as our labels do.

    The result has a row and a column for each class.
    """
    pairs = np.concatenate([own.classes for own in clients.values()])
    is_held = np.concatenate([own.weights for own in clients.values()]) >= _HELD
    is_right = np.concatenate([own.client for own in clients.values()]) > 0
    holders = np.zeros((pairs.max() + 1,) * 2, int)
    np.add.at(holders, (*pairs[is_held].T,), 1)
    holders[*pairs[is_held & is_right].T] = 0
    return holders > 1
