"""What a suspect turn looks like, and the cause that this points to."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from flwr_nmi import thresholds as th
from flwr_nmi.findings.alerts.baselines import ZScores
from flwr_nmi.findings.alerts.readings import NAMES, between_classes, gains
from flwr_nmi.findings.alerts.score import damped
from flwr_nmi.findings.linear import fitted
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.records.causes import BY_BEHAVIOUR, Cause

# The readings that the table takes as z-scores, and as they are.
_AS_Z_SCORES = (
    "update_norm",
    "reversal",
    "entropy_change",
    "first_layer_share",
    "unexplained_shift",
)
_AS_THEY_ARE = ("reversal", "entropy_change")
_NORM, _REVERSAL = NAMES.index("update_norm"), NAMES.index("reversal")
_OF_LOSS = [NAMES.index("new own classes"), NAMES.index("entropy_change")]
_IS_HARMFUL = np.array([cause.is_harmful for cause in BY_BEHAVIOUR])
_TINY = 1e-9


@dataclass(frozen=True)
class Suspicion:
    """`chances` has one for each cause in `BY_BEHAVIOUR`, and `harm` is the chance of any harm.

    `flow` is what is new in the client's class flow. `relabelled` is what the labels show.
    """

    chances: Floats
    harm: float
    flow: Floats | None = None
    relabelled: tuple[tuple[int, int], ...] = ()


def certain(cause: Cause | None) -> Floats:
    return np.array([each is cause for each in BY_BEHAVIOUR], float)


def suspect(z_scores: ZScores, row: int, by_past: bool) -> Suspicion:
    """A larger update that undoes nothing is harder training. Other causes take a classifier."""
    has_blown_up = z_scores.growth(_NORM)[row] > math.log(th.NOT_JUST_TRAINING)
    scores = (z_scores.own if by_past else z_scores.peers)[row]
    undoes_nothing = scores[_REVERSAL] < 1 and not (scores[_OF_LOSS] > th.SLIGHT_RISE).any()
    if scores[_NORM] > th.CLEAR_RISE and undoes_nothing and not has_blown_up:
        return Suspicion(certain(Cause.TRAINING), 0.0)
    if (found := symptoms_of(z_scores, row, by_past)) is None:
        return Suspicion(certain(None), float(scores[_REVERSAL] > th.CLEAR_RISE or has_blown_up))
    table = fitted("cause")
    odds = dict(zip(table.outputs, table(found[0]).tolist(), strict=True))
    allowed = {c: odds[c] for c in BY_BEHAVIOUR if c in odds and (c.is_harmful or not has_blown_up)}
    chances = softmax([allowed.get(cause, -np.inf) for cause in BY_BEHAVIOUR])
    return Suspicion(chances, float(chances @ _IS_HARMFUL), found[1])


def symptoms_of(
    z_scores: ZScores, row: int, by_past: bool
) -> tuple[dict[str, float], Floats] | None:
    """What the table of causes reads, and the new flow. Unless `by_past`, all of it is new."""
    readings = z_scores.readings
    if (profile := readings.profiles.get(readings.names[row])) is None:
        return None
    flow, shares = profile.flow.astype(np.float32), profile.share_change
    usual_shares = np.zeros_like(shares)
    if by_past:
        usual = readings.usual([readings.names[row]])
        flow, usual_shares = flow - usual.flow[0], usual.shares[0]
    scores = damped((z_scores.own if by_past else z_scores.peers)[row]) / th.CLEAR_RISE
    symptoms = {f"z-score of {name}": float(scores[NAMES.index(name)]) for name in _AS_Z_SCORES}
    symptoms |= {name: float(np.nan_to_num(readings[name][row])) for name in _AS_THEY_ARE}
    symptoms["growth of update_norm"] = math.tanh(np.nan_to_num(z_scores.growth(_NORM)[row]))
    return symptoms | _shape(flow, shares - usual_shares, usual_shares), flow


def _shape(flow: Floats, shares: Floats, usual_shares: Floats) -> dict[str, float]:
    lost, moved, gained = np.maximum(-flow.diagonal(), 0), between_classes(flow), gains(flow)
    to_one = lost @ (gained.max(axis=1) / (gained.sum(axis=1) + _TINY)) / (lost.sum() + _TINY)
    lengths = float(np.linalg.norm(shares) * np.linalg.norm(usual_shares)) + _TINY
    return {
        "each class goes to one other": float(to_one),
        "one class loses": float(lost.max() / (lost.sum() + _TINY)),
        "classes trade places": float(np.sqrt(moved * moved.T).sum() / (moved.sum() + _TINY)),
        "log of the number of classes": math.log(len(flow)),
        "it leans further its usual way": float(shares @ usual_shares) / lengths,
    }
