"""Set each reading against the client's own past and against its peers, as z-scores.

A reading is a signal on a scale where a sound client's noise is constant. It is the client's own
level plus one common to the round, so neither convergence nor sampling makes a client stand out.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

import numpy as np

from flwr_nmi.findings.behaviour.readings import NAMES, PROFILE_PARTS, USUAL_NOISE, Readings
from flwr_nmi.findings.client_table import ALL_CLIENTS, ClientTable
from flwr_nmi.metrics.arrays import Floats, Mask

MAD_TO_SD = 1.4826

_LEVEL_TURNS = 4  # over which a client's own level is averaged
_NOISE_ROUNDS = 6  # over which the clients' noise is averaged
_COMMON_ROUNDS = 10  # of which the common level is kept
_LEAST_NOISE = 0.7  # of a reading's usual noise, added to what the clients have shown
_STALENESS = 0.4  # of how far the federation has moved: the doubt in a client's level
_FEWEST_PEERS = 3  # that a client can be set against
_PER_SIZE_GAP = 2.0  # the noise grows by this for each e-fold between its size and its peers'


@dataclass(frozen=True)
class Baselines:
    """Each client's usual readings, and the federation's.

    `common` holds each reading's level in the last rounds, and `noise` how much a client's usually
    moves.
    """

    clients: ClientTable = field(default_factory=ClientTable)
    common: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    noise: Floats = field(default_factory=lambda: USUAL_NOISE)


class ZScores:
    """One round against the baselines. Each array has shape (n_clients, len(NAMES)).

    Attributes
    ----------
    change : how far each reading lies from the client's own level; NaN without a past
    own : the same, as a z-score
    peers : a z-score against the other clients
    turns : how many turns the client's own level rests on
    """

    def __init__(
        self, past: Baselines, readings: Readings, suspects: Container[str | None]
    ) -> None:
        self._past = past
        self.readings = readings
        names = readings.names
        self._level = past.clients.recall("level", names, [len(NAMES)])
        self.turns = past.clients.recall("turns", names, [len(NAMES)])
        # The common level of the rounds that the client's own level is from.
        self._setting = past.clients.recall("setting", names, [len(NAMES)])
        is_trusted = np.array([name not in suspects for name in names])
        is_trusted &= ~readings.is_unchanged  # even if most have stalled
        usual = np.where(self.turns > 0, self._level, np.nan)

        self.common = self._common_level(usual, is_trusted)
        self._relative = readings.values - self.common
        self.change = self._relative - usual
        # A short past is itself uncertain.
        self._residual = self.change / np.sqrt(1 + 1 / np.clip(self.turns, 1, _LEVEL_TURNS))
        noise = np.hypot(past.noise, _LEAST_NOISE * USUAL_NOISE)
        staleness = _STALENESS * (self.common - self._setting)
        self.own = self._residual / np.hypot(noise, staleness)
        self.peers = self._against_peers(is_trusted)

    def growth(self, column: int) -> Floats:
        """Return a reading less the client's usual one or, for a new client, the round's."""
        change = self.change[:, column]
        return np.where(np.isnan(change), self._relative[:, column], change)

    def learned(self, number: int, trusted: Mask, renewed: Mask) -> Baselines:
        """Return the baselines after this round.

        A client that is not `trusted` keeps its past as it was, to tell when it recovers. One that
        is `renewed` starts afresh from this turn.
        """
        turns = np.where(renewed[:, None], 0, self.turns)
        learns = np.isfinite(self._relative) & trusted[:, None]
        rate = learns / np.minimum(turns + 1, _LEVEL_TURNS)
        columns = {
            "level": self._level + rate * np.nan_to_num(self._relative - self._level),
            "setting": self._setting + rate * np.nan_to_num(self.common - self._setting),
            "turns": turns + learns,
        }
        columns = {name: column.astype(np.float32) for name, column in columns.items()}
        columns |= self._class_profiles(trusted, renewed)
        clients = self._past.clients.with_rows(number, self.readings.names, ALL_CLIENTS, **columns)

        common = dict(self._past.common)
        for name, level in zip(NAMES, self.common.tolist(), strict=True):
            if np.isfinite(level):
                common[name] = (*common.get(name, ()), level)[-_COMMON_ROUNDS:]
        latest = _spreads(self._residual[trusted & ~renewed])
        noise = self._past.noise + np.nan_to_num(latest - self._past.noise) / _NOISE_ROUNDS
        return Baselines(clients, common, noise)

    def _common_level(self, usual: Floats, is_trusted: Mask) -> Floats:
        """Return the round's level of each reading.

        It is read from the clients' changes, so it does not depend on who was sampled.
        """
        values = self.readings.values
        votes = (values - usual)[is_trusted]
        counts = np.isfinite(votes).sum(axis=0)
        last = np.array([self._past.common.get(name, [np.nan])[-1] for name in NAMES])
        # Last round breaks the tie between two clients.
        by_change = _medians(np.vstack([votes, np.where(counts < _FEWEST_PEERS, last, np.nan)]))
        trusted = values[is_trusted]
        by_value = _medians(trusted if len(trusted) >= _FEWEST_PEERS else values)
        is_known = (counts > 0) | (~is_trusted.any() & np.isfinite(last))
        return np.where(is_known & np.isfinite(values).any(axis=0), by_change, by_value)

    def _against_peers(self, is_trusted: Mask) -> Floats:
        values = self.readings.values
        # Where too few are trusted, suspects count as peers too.
        peers = values[is_trusted] if is_trusted.sum() >= _FEWEST_PEERS else values
        middle = _medians(peers)
        scores = (values - middle) / np.hypot(_spreads(peers - middle), USUAL_NOISE)
        scores /= np.hypot(1, _PER_SIZE_GAP * _gaps(self.readings.log_sizes)[:, None])
        return np.where(np.isfinite(peers).sum(axis=0) >= _FEWEST_PEERS, scores, np.nan)

    def _class_profiles(self, trusted: Mask, renewed: Mask) -> dict[str, Floats]:
        """Return each client's usual class profile, with this turn averaged in."""
        readings = self.readings
        clients = self._past.clients
        turns = np.where(renewed, 0, clients.recall("profiles", readings.names))
        learns = trusted & np.array([name in readings.profiles for name in readings.names])
        columns = {"profiles": (turns + learns).astype(np.float32)}
        if not readings.profiles:
            return columns
        rate = (learns / np.minimum(turns + 1, _LEVEL_TURNS)).astype(np.float32)
        for part in PROFILE_PARTS:
            usual = clients.recall(part, readings.names, [readings.classes]).astype(np.float32)
            moved = rate[:, None] * (readings.current(part) - usual)
            columns[part] = (usual + moved).astype(np.float16)
        return columns


def _gaps(values: Floats) -> Floats:
    """Return how far each value lies outside the range of all the others; 0 where unknown."""
    known = np.sort(values[np.isfinite(values)])
    if len(known) < _FEWEST_PEERS:
        return np.zeros(len(values))
    gaps: Floats = np.nan_to_num(np.abs(values - np.clip(values, known[1], known[-2])))
    return gaps


def _medians(rows: Floats) -> Floats:
    """Return each column's median without NaN, far quicker than `np.nanmedian` does."""
    if not len(rows):
        return np.full(rows.shape[1], np.nan)
    ordered = np.sort(rows, axis=0)
    counts = np.isfinite(rows).sum(axis=0)
    columns = np.arange(rows.shape[1])
    middle: Floats = (ordered[(counts - 1) // 2, columns] + ordered[counts // 2, columns]) / 2
    return middle


def _spreads(deviations: Floats) -> Floats:
    """Return each column's standard deviation around 0."""
    return MAD_TO_SD * _medians(np.abs(deviations))


def medians_of_the_others(values: Floats) -> Floats:
    """Return, for each value, the median of the others.

    Of two middle values it takes the higher, so that one wrong peer of two does not set the
    standard.
    """
    ordered = np.sort(values)
    ranks = values.argsort().argsort()
    middle = (len(values) - 1) // 2
    medians: Floats = np.where(ranks <= middle, ordered[middle + 1], ordered[middle])
    return medians
