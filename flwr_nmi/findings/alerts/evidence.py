"""From each client's z-scores: is something wrong and, if so, what?

Classifiers are judged by the fitted tables. Any other model is judged by how far its signals rose.
The thresholds were chosen on the validation study's tuning runs.
"""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass

import numpy as np
from scipy.special import logsumexp, softmax

from flwr_nmi.findings.alerts.baselines import ZScores
from flwr_nmi.findings.alerts.features import (
    deviation_of,
    features_as_new_clients,
    features_of,
    symptoms_of,
)
from flwr_nmi.findings.alerts.readings import NAMES, Readings
from flwr_nmi.findings.linear import fitted
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.metrics.arrays import Floats, Mask
from flwr_nmi.records.causes import BY_BEHAVIOUR, Cause


@dataclass(frozen=True)
class Thresholds:
    """A lower threshold holds for two turns in a row, as a single noisy round of SGD is common."""

    if_repeated: float
    at_once: float


# In log-odds, for a client with a profile and for one that sent its scalars alone.
FITTED = {
    "changed": Thresholds(1.0, 4.2),
    "changed-scalars": Thresholds(1.5, 4.5),
    "outlier": Thresholds(2.2, 3.6),
    "outlier-scalars": Thresholds(2.6, 4.0),
}
# In standard deviations.
RISE = {"changed": Thresholds(4.0, 10.0), "outlier": Thresholds(6.0, 11.0)}
# An update that is scaled to its usual size may show in nothing but a reversal near 1.
REVERSAL_ALONE, _HIGH_REVERSAL = Thresholds(3.5, 10.0), math.atanh(0.5)
_RISE_BESIDE_A_TABLE = 1.9  # times as far: for faults unlike any in the study
_WEIGHTS = {signal.name: signal.scale.weight for signal in SIGNALS if signal.scale}
_WEIGHTS |= {"unexplained_shift": 1.0, "top flow": 0.7}
_RISE_WEIGHTS = np.array([_WEIGHTS.get(name, 0.0) for name in NAMES])
CALM = 0.8  # of an alarm's level: the gap to 1 keeps a borderline case from flickering
_CALM_ODDS = -5.0  # a usual healthy turn's, from which `sensitivity` scales the thresholds

_EARLY_ROUNDS, _EARLY_STRICTNESS = 5, 1.25  # the first rounds are noisier

_STANDSTILL = math.log(1 / 100)  # of the usual update norm
_BLANK = math.log(1 / 20)  # of the first layer's usual odds against the last
_PLAIN_LEVEL = 3.0
_OVERWRITTEN = math.log(0.87)  # an output shift of 0.85, on its alert scale
_BLOWN_UP = math.log(8)
_CLEAR_RISE = 3.0
_NORM, _REVERSAL = NAMES.index("update_norm"), NAMES.index("reversal")
_FIRST_LAYER = NAMES.index("first_layer_share")
_IS_HARMFUL = np.array([cause.is_harmful for cause in BY_BEHAVIOUR])


@dataclass(frozen=True)
class Alarm:
    """`level` is the score over its threshold: from 1, a second such turn raises an alert."""

    level: float
    alerts_at_once: bool


@dataclass(frozen=True)
class Suspicion:
    """`chances` has one for each `Cause`, and `harm` is the chance that the update does harm."""

    chances: Floats
    harm: float
    flow: Floats | None


@dataclass(frozen=True)
class TurnVerdict:
    """One turn of one client. An alarm is `None` if it had no past, or too few peers."""

    changed: Alarm | None
    outlier: Alarm | None
    suspicion: Suspicion | None  # if either alarm's level is at least CALM


def weigh(z_scores: ZScores, strictness: float, rounds: int) -> dict[str, TurnVerdict]:
    """`strictness` multiplies every threshold. `rounds` were scored before this one."""
    readings = z_scores.readings
    own, as_new_clients = features_of(z_scores), features_as_new_clients(z_scores)
    changed = _scores_over_thresholds("changed", z_scores.own, own, z_scores)
    changed = np.maximum(changed, _by_reversal_alone(z_scores)) / strictness
    outlier = (
        _scores_over_thresholds("outlier", z_scores.peers, as_new_clients, z_scores) / strictness
    )
    if rounds < _EARLY_ROUNDS:
        changed, outlier = changed / _EARLY_STRICTNESS, outlier / _EARLY_STRICTNESS
    if not rounds:  # in the first round, the usual spread between clients is unknown
        outlier[1] = 0
    plain = _plain_faults(z_scores)
    for rows in plain.values():
        for ratios in (changed, outlier):
            ratios[:, rows] = np.maximum(ratios[:, rows], _PLAIN_LEVEL)

    def suspicion(row: int) -> Suspicion | None:
        if not (changed[0, row] >= CALM or outlier[0, row] >= CALM):
            return None
        if cause := next((cause for cause, rows in plain.items() if rows[row]), None):
            return Suspicion(_only(cause), float(cause.is_harmful), None)
        by_past = bool(changed[0, row] >= np.fmin(outlier[0, row], 1))
        features = {name: float(f[row]) for name, f in (own if by_past else as_new_clients).items()}
        return _by_table(readings, row, features, by_past) or _by_rule(z_scores, row, by_past)

    return {
        name: TurnVerdict(_alarm(*changed[:, row]), _alarm(*outlier[:, row]), suspicion(row))
        for row, name in enumerate(readings.names)
    }


def _scores_over_thresholds(
    kind: str, scores: Floats, features: Mapping[str, Floats], z_scores: ZScores
) -> Floats:
    """Shape (2, n_clients): as shares of the two thresholds. NaN for a client without scores."""
    rises = np.sqrt((np.maximum(np.nan_to_num(scores) * _RISE_WEIGHTS, 0) ** 2).sum(axis=1))
    ratios = _against(rises, RISE[kind])
    # The tables were fitted on clients with peers. Without any, the plain rule is not scaled down.
    beside = np.where(np.isfinite(z_scores.peers).any(axis=1), _RISE_BESIDE_A_TABLE, 1)
    for table, rows in _tables(kind, z_scores.readings).items():
        odds = _against(logsumexp(fitted(table)(features), axis=1), FITTED[table], _CALM_ODDS)
        odds *= not _are_single_class(z_scores.readings)
        ratios = np.where(rows, np.maximum(odds, ratios / beside), ratios)
    return np.where(np.isfinite(scores).any(axis=1), ratios, np.nan)


def _by_reversal_alone(z_scores: ZScores) -> Floats:
    is_high = z_scores.readings["reversal"] > _HIGH_REVERSAL
    return _against(np.nan_to_num(z_scores.own[:, _REVERSAL]) * is_high, REVERSAL_ALONE)


def _are_single_class(readings: Readings) -> bool:
    """The fitted tables never saw single-class clients, so they are not used for them."""
    return bool(np.mean(readings["output_shift"] > _OVERWRITTEN) > 0.5)


def _tables(kind: str, readings: Readings) -> dict[str, Mask]:
    """Each table that is needed, and the clients that it judges."""
    has_scalars = np.isfinite(readings["unexplained_shift"]) & ~readings.has_profile
    tables = {kind: readings.has_profile, f"{kind}-scalars": has_scalars}
    return {name: rows for name, rows in tables.items() if rows.any()}


def _against(surprises: Floats, needed: Thresholds, calm: float = 0.0) -> Floats:
    return np.array([(surprises - calm) / (limit - calm) for limit in astuple(needed)])


def _alarm(level: float, at_once: float) -> Alarm | None:
    return None if math.isnan(level) else Alarm(float(level), bool(at_once > 1))


def _growth(z_scores: ZScores, column: int) -> Floats:
    """A reading less the client's usual one or, for a new client, the round's."""
    change = z_scores.change[:, column]
    beside_others = z_scores.readings.values[:, column] - z_scores.common[column]
    return np.where(np.isnan(change), beside_others, change)


def _plain_faults(z_scores: ZScores) -> dict[Cause, Mask]:
    """Faults that need no statistics: the model did not change, or its first layer did not."""
    is_new = np.isnan(z_scores.change[:, _NORM])  # a new client may just be very small
    is_stalled = _growth(z_scores, _NORM) < np.where(is_new, 2 * _STANDSTILL, _STANDSTILL)
    sees_nothing = (_growth(z_scores, _FIRST_LAYER) < _BLANK) & (
        z_scores.readings.values[:, _FIRST_LAYER] < _BLANK
    )
    return {Cause.STALLED: is_stalled, Cause.INPUTS: sees_nothing}


def _by_table(
    readings: Readings, row: int, features: Mapping[str, float], by_past: bool
) -> Suspicion | None:
    for table, rows in _tables("cause", readings).items():
        if rows[row]:
            departure = deviation_of(readings, row, by_past)
            chances = softmax(fitted(table)(symptoms_of(features, departure)))
            flow = departure.flow if departure else None
            return Suspicion(chances, float(chances @ _IS_HARMFUL), flow)
    return None


def _by_rule(z_scores: ZScores, row: int, by_past: bool) -> Suspicion:
    """Without classes, only a larger update that undoes nothing can be named."""
    scores = (z_scores.own if by_past else z_scores.peers)[row]
    undoes = scores[_REVERSAL] > _CLEAR_RISE or _growth(z_scores, _NORM)[row] > _BLOWN_UP
    trains_harder = scores[_NORM] > _CLEAR_RISE and scores[_REVERSAL] < 1 and not undoes
    return Suspicion(trains_harder * _only(Cause.TRAINING), float(undoes), None)


def _only(cause: Cause) -> Floats:
    return np.array([each is cause for each in BY_BEHAVIOUR], float)
