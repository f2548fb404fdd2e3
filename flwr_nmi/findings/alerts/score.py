"""One score for how oddly a client behaves: a weighted sum of named z-scores."""

from dataclasses import dataclass

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.findings.alerts.readings import NAMES, TITLES
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.records.reports import Evidence

_WEIGHTS = np.array([th.SCORE_WEIGHTS.get(name, 0.0) for name in NAMES])
_FALLS_TOO = np.array([name == "entropy_change" for name in NAMES])  # of others, rises count


@dataclass(frozen=True)
class Alarm:
    """`level` is a measurement over its threshold: above 1, a second such turn raises an alert."""

    level: float
    alerts_at_once: bool
    evidence: tuple[Evidence, ...] = ()

    @property
    def turns_to_open(self) -> int:
        return 1 if self.alerts_at_once else 2


@dataclass(frozen=True)
class Thresholds:
    """A lower threshold holds for two turns in a row, as a single noisy round of SGD is common."""

    if_repeated: float
    at_once: float

    def alarm(self, value: float, *evidence: Evidence) -> Alarm:
        return Alarm(float(value / self.if_repeated), bool(value > self.at_once), evidence)


AGAINST_ITS_PAST, AGAINST_ITS_PEERS = (
    Thresholds(*th.AGAINST_ITS_PAST),
    Thresholds(*th.AGAINST_ITS_PEERS),
)


def blend(own: Floats, peers: Floats) -> Floats:
    """A change counts for more if it also sets the client apart, so its peers have a third."""
    return np.where(np.isnan(peers), own, (2 * own + peers) / 3)


def combine(z_scores: Floats) -> Floats:
    """Each row's score, by Stouffer's method, so it means the same with fewer readings."""
    known = np.sqrt(np.isfinite(z_scores) @ _WEIGHTS**2)
    scores: Floats = _terms(z_scores).sum(axis=-1) / np.where(known > 0, known, np.nan)
    return scores


def alarms(z_scores: Floats, needed: Thresholds, strictness: float, of: str) -> list[Alarm | None]:
    """`None` for a row with no reading. `of` says what the z-scores are against."""
    repeated, at_once = strictness * needed.if_repeated, strictness * needed.at_once

    def alarm(score: float, row: Floats) -> Alarm:
        if score < th.CALM * repeated:
            return Alarm(score / repeated, alerts_at_once=False)
        terms = _terms(row)
        largest = (column for column in np.argsort(-terms)[:2] if terms[column])
        readings = (Evidence(f"z-score of {TITLES[NAMES[c]]}", row[c], 0) for c in largest)
        total = Evidence(f"score against {of}", score, at_once if score > at_once else repeated)
        return Alarm(score / repeated, score > at_once, (*readings, total))

    rows = zip(combine(z_scores).tolist(), z_scores, strict=True)
    return [None if np.isnan(score) else alarm(score, row) for score, row in rows]


def damped(z_scores: Floats) -> Floats:
    values: Floats = th.LINEAR_UP_TO * np.arcsinh(np.nan_to_num(z_scores) / th.LINEAR_UP_TO)
    return values


def _terms(z_scores: Floats) -> Floats:
    values = damped(z_scores)
    terms: Floats = _WEIGHTS * np.where(_FALLS_TOO, np.abs(values), np.maximum(values, 0))
    return terms
