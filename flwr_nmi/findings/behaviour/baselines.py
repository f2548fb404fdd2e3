"""Set each reading against the client's own past and against its peers, as z-scores.

A reading is taken as the client's own level plus a level common to the round, so that neither
convergence nor which clients were sampled makes a client stand out.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.findings.behaviour.readings import NAMES, PROFILE_PARTS, USUAL_NOISE, Readings
from flwr_nmi.findings.client_table import ALL_CLIENTS, ClientTable
from flwr_nmi.metrics.arrays import Floats, Mask

_COMMON_ROUNDS = 10
_WIDTH = [len(NAMES)]

MAD_TO_SD = 1.4826
_SLOPE_POINTS = 24


@dataclass(frozen=True)
class Baselines:
    """`common` holds each reading's level in the last rounds, and `noise` the clients' usual."""

    clients: ClientTable = field(default_factory=ClientTable)
    common: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    noise: Floats = field(default_factory=lambda: USUAL_NOISE)


class ZScores:
    """One round against the baselines. Each array has shape (n_clients, len(NAMES)).

    Attributes
    ----------
    change : how far each reading lies from the client's own level; NaN without a past
    own : the same, as a z-score
    peers : a z-score against the other clients, less what the client's size explains
    turns : how many turns the client's own level rests on
    """

    def __init__(
        self, past: Baselines, readings: Readings, suspects: Container[str | None]
    ) -> None:
        self._past, self.readings = past, readings
        names, clients = readings.names, past.clients
        self._level = clients.recall("level", names, _WIDTH)
        self.turns = clients.recall("turns", names, _WIDTH)
        self._scatter = clients.recall("scatter", names, _WIDTH)
        self._setting = clients.recall("setting", names, _WIDTH)  # the common level back then
        is_trusted = np.array([name not in suspects for name in names])
        is_trusted &= ~readings.is_unchanged  # even if most have stalled
        usual = np.where(self.turns > 0, self._level, np.nan)

        self.common = self._common_level(usual, is_trusted)
        self._relative = readings.values - self.common
        self.change = self._relative - usual
        # A short past is itself uncertain.
        self._residual = self.change / np.sqrt(1 + 1 / np.clip(self.turns, 1, th.LEVEL_TURNS))
        self._noise = self._own_noise()
        staleness = th.STALENESS * (self.common - self._setting)
        self.own = self._residual / np.hypot(self._noise, staleness)
        self.peers = self._against_peers(is_trusted, suspects)

    def growth(self, column: int) -> Floats:
        """A reading less the client's usual one or, for a new client, the round's."""
        change = self.change[:, column]
        return np.where(np.isnan(change), self._relative[:, column], change)

    def learned(self, number: int, trusted: Mask, renewed: Mask) -> Baselines:
        """The baselines after this round.

        A client that is not `trusted` keeps its past as it was, to tell when it recovers. One that
        is `renewed` starts afresh from this turn.
        """
        turns = np.where(renewed[:, None], 0, self.turns)
        learns = np.isfinite(self._relative) & trusted[:, None]
        rate = learns / np.minimum(turns + 1, th.LEVEL_TURNS)
        squares = np.minimum(self._residual**2, (th.WORST_TURN * self._noise) ** 2)
        scatter = self._scatter + (squares - self._scatter) / np.clip(turns, 1, th.NOISE_TURNS)
        columns = {
            "level": self._level + rate * np.nan_to_num(self._relative - self._level),
            "setting": self._setting + rate * np.nan_to_num(self.common - self._setting),
            "turns": turns + learns,
            "scatter": np.where(learns & (turns > 0), scatter, self._scatter),
            "latest": np.nan_to_num(self._relative),
            "log size": np.nan_to_num(self.readings.log_sizes, nan=-1),
        }
        columns = {name: column.astype(np.float32) for name, column in columns.items()}
        columns |= self._class_profiles(trusted, renewed)
        clients = self._past.clients.written(number, self.readings.names, ALL_CLIENTS, **columns)

        common = dict(self._past.common)
        for name, level in zip(NAMES, self.common.tolist(), strict=True):
            if np.isfinite(level):
                common[name] = (*common.get(name, ()), level)[-_COMMON_ROUNDS:]
        noise, latest = self._past.noise, spreads(self._residual[trusted & ~renewed])
        noise = noise + np.nan_to_num(latest - noise) / th.NOISE_ROUNDS
        return Baselines(clients, common, noise)

    def _common_level(self, usual: Floats, is_trusted: Mask) -> Floats:
        """The round's level of each reading, from the clients' changes, so whoever was sampled."""
        values = self.readings.values
        votes = (values - usual)[is_trusted]
        counts = np.isfinite(votes).sum(axis=0)
        last = np.array([self._past.common.get(name, [np.nan])[-1] for name in NAMES])
        # Last round breaks the tie between two clients.
        by_change = medians(np.vstack([votes, np.where(counts < th.FEWEST_PEERS, last, np.nan)]))
        trusted = values[is_trusted]
        by_value = medians(trusted if len(trusted) >= th.FEWEST_PEERS else values)
        is_known = (counts > 0) | (~is_trusted.any() & np.isfinite(last))
        return np.where(is_known & np.isfinite(values).any(axis=0), by_change, by_value)

    def _own_noise(self) -> Floats:
        seen = np.clip(self.turns - 1, 0, th.NOISE_TURNS)
        borrowed = th.BORROWED_TURNS * self._past.noise**2
        variance = (seen * self._scatter + borrowed) / (seen + th.BORROWED_TURNS)
        noise: Floats = np.sqrt(variance + (th.LEAST_NOISE * USUAL_NOISE) ** 2)
        return noise

    def _against_peers(self, is_trusted: Mask, suspects: Container[str | None]) -> Floats:
        clients, present = self._past.clients, set(self.readings.names)
        recent = clients.names[-th.MOST_PEERS :]
        absent = [name for name in recent if name not in present and name not in suspects]
        was_read = clients.recall("turns", absent, _WIDTH) > 0
        earlier = np.where(was_read, clients.recall("latest", absent, _WIDTH), np.nan)
        rows = np.vstack([self._relative, earlier])
        earlier_sizes = clients.recall("log size", absent)
        sizes = np.append(
            self.readings.log_sizes, np.where(earlier_sizes < 0, np.nan, earlier_sizes)
        )
        is_peer = np.append(is_trusted, np.ones(len(absent), bool))
        if is_peer.sum() < th.FEWEST_PEERS:  # too few are trusted, so suspects count as peers too
            is_peer[:] = True

        slope = np.clip(slopes(sizes[is_peer], rows[is_peer]), -th.STEEPEST, th.STEEPEST)
        rows = rows - np.nan_to_num(sizes - medians(sizes[:, None]))[:, None] * slope
        rows -= medians(rows[is_peer])
        scores = rows[: len(present)] / np.hypot(spreads(rows[is_peer]), USUAL_NOISE)
        scores /= np.hypot(1, th.PER_SIZE_GAP * _gaps(sizes)[: len(present), None])
        return np.where(np.isfinite(rows[is_peer]).sum(axis=0) >= th.FEWEST_PEERS, scores, np.nan)

    def _class_profiles(self, trusted: Mask, renewed: Mask) -> dict[str, Floats]:
        readings, clients, names = self.readings, self._past.clients, self.readings.names
        turns = np.where(renewed, 0, clients.recall("profiles", names))
        learns = trusted & np.array([name in readings.profiles for name in names])
        columns = {"profiles": (turns + learns).astype(np.float32)}
        rate = (learns / np.minimum(turns + 1, th.LEVEL_TURNS)).astype(np.float32)
        for part in PROFILE_PARTS if readings.profiles else ():
            usual = clients.recall(part, names, [readings.classes]).astype(np.float32)
            moved = rate[:, None] * (readings.current(part) - usual)
            columns[part] = (usual + moved).astype(np.float16)
        return columns


def _gaps(values: Floats) -> Floats:
    """How far each value lies outside the range of all the others. 0 where that is unknown."""
    known = np.sort(values[np.isfinite(values)])
    if len(known) < th.FEWEST_PEERS:
        return np.zeros(len(values))
    gaps: Floats = np.nan_to_num(np.abs(values - np.clip(values, known[1], known[-2])))
    return gaps


def medians(rows: Floats) -> Floats:
    """As `np.nanmedian` along the first axis, but far quicker, and silent on an empty column."""
    if not len(rows):
        return np.full(rows.shape[1], np.nan)
    ordered, counts = np.sort(rows, axis=0), np.isfinite(rows).sum(axis=0)
    columns = np.arange(rows.shape[1])
    middle: Floats = (ordered[(counts - 1) // 2, columns] + ordered[counts // 2, columns]) / 2
    return middle


def spreads(deviations: Floats) -> Floats:
    """Standard deviations around 0."""
    return MAD_TO_SD * medians(np.abs(deviations))


def slopes(x: Floats, rows: Floats) -> Floats:
    """Theil and Sen's slope of each column on `x`, over points spread evenly along `x`."""
    order = np.argsort(x)[: np.isfinite(x).sum()]
    chosen = order[:: len(order) // _SLOPE_POINTS + 1]
    low, high = np.nonzero(x[chosen, None] < x[None, chosen])
    low, high = chosen[low], chosen[high]
    return np.nan_to_num(medians((rows[high] - rows[low]) / (x[high] - x[low])[:, None]))
