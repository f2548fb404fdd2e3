"""Alarms for a client whose readings are unlike its own past, or unlike its peers'."""

import math
from collections.abc import Container, Mapping, Sequence

import numpy as np

from flwr_nmi.findings.behaviour.alarms import Alarm
from flwr_nmi.findings.behaviour.baselines import MAD_TO_SD, ZScores
from flwr_nmi.findings.behaviour.readings import KINDS, NAMES
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import Evidence

_WEIGHTS = np.array([kind.weight for kind in KINDS.values()])
_NORM = NAMES.index("update_norm")
_FIRST_LAYER = NAMES.index("first_layer_share")

AGAINST_ITS_PAST = (3.3, 6.6)  # the score: a weighted sum of z-scores
AGAINST_ITS_PEERS = (5.5, 7.0)  # the same score, against the other clients alone
_LINEAR_UP_TO = 6.0  # standard deviations beyond which a z-score counts ever less


def by_score(
    z_scores: ZScores, strictness: float, accepted: Container[str], *, by_past: bool
) -> dict[str, Alarm]:
    """Score each client against its past or its peers, by a weighted sum of z-scores.

    The sum is Stouffer's, so it means the same with fewer readings. A change counts for more if it
    also sets the client apart, so against its past, its peers make up a third. That is no news of
    the `accepted` clients, which are known to stand apart.
    """
    scores = z_scores.peers
    if by_past:
        is_accepted = np.array([[name in accepted] for name in z_scores.readings.names])
        mixed = (2 * z_scores.own + z_scores.peers) / 3
        scores = np.where(np.isnan(z_scores.peers) | is_accepted, z_scores.own, mixed)
    damped = _LINEAR_UP_TO * np.arcsinh(np.nan_to_num(scores) / _LINEAR_UP_TO)
    terms = _WEIGHTS * np.maximum(damped, 0)
    known = np.sqrt(np.isfinite(scores) @ _WEIGHTS**2)
    limits = AGAINST_ITS_PAST if by_past else AGAINST_ITS_PEERS
    alarms = {}
    for row in np.flatnonzero(known).tolist():
        score = terms[row].sum() / known[row]
        reading = NAMES[terms[row].argmax()]
        text = f"{KINDS[reading].words}, compared with {'its own past' if by_past else 'its peers'}"
        if by_past and reading == "update_norm":
            text = f"its update is {math.exp(z_scores.growth(_NORM)[row]):.3g} times its usual size"
        alarms[z_scores.readings.names[row]] = _unusual(score, limits, strictness, text)
    return alarms


_ROUNDS_BEFORE = 3  # that a jump in the common level is set against
_SHIFTED = (3.5, 6.0)  # standard deviations by which the level common to all clients jumps


def by_common_level(
    levels: Mapping[str, Sequence[float]], z_scores: ZScores, strictness: float
) -> Alarm:
    """Score a jump in the level that all clients share, which no comparison of them shows."""
    rises = []
    for name in ("update_norm", "reversal"):  # one bad client cannot move these for the others
        *before, now = levels.get(name, [0.0])
        if len(before) >= _ROUNDS_BEFORE and np.isfinite(z_scores.common[NAMES.index(name)]):
            usual_step = MAD_TO_SD * np.median(np.abs(np.diff(before)))
            rise = now - np.median(before[-_ROUNDS_BEFORE:])
            rises.append(max(rise, 0.0) / math.hypot(usual_step, KINDS[name].noise))
    return _unusual(math.hypot(*rises), _SHIFTED, strictness, "most clients moved at once")


def _unusual(score: float, limits: tuple[float, float], strictness: float, text: str) -> Alarm:
    evidence = Evidence("how unusual, in standard deviations", score, limits[0] * strictness, True)
    return Alarm.of(score / strictness, limits, text, evidence)


_STALLED = 0.01  # of its usual update norm: a client has stopped training
_BLANK = 0.05  # of the first layer's usual odds against the last: a client's inputs are blank
_PLAIN_LEVEL = 3.0  # what either of those counts as, where quarantine takes the worst first


def plain_faults(z_scores: ZScores) -> dict[str, Alarm]:
    """Find the clients whose model did not change, or whose first layer did not."""
    faults = {}
    readings = z_scores.readings
    if readings.is_unchanged.all():  # as at the end of a schedule: that is for the run's checks
        return {}
    rows = zip(readings.names, z_scores.growth(_NORM), z_scores.growth(_FIRST_LAYER), strict=True)
    for row, (name, norm, share) in enumerate(rows):
        is_new = math.isnan(z_scores.change[row, _NORM])  # a new client may just be very small
        if norm < math.log(_STALLED) * (2 if is_new else 1):
            evidence = Evidence("its update, over its usual one", math.exp(norm), 1)
            text = "it has all but stopped training"
            cause = Cause.STALLED
        elif max(share, readings.values[row, _FIRST_LAYER]) < math.log(_BLANK):
            evidence = Evidence("its first layer's update, over its usual one", math.exp(share), 1)
            text = "its first layer does not train, as with blank inputs"
            cause = Cause.INPUTS
        else:
            continue
        faults[name] = Alarm(_PLAIN_LEVEL, True, text, (evidence,), cause)
    return faults
