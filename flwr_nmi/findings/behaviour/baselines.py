"""Set each reading against the client's own past and against its peers, as z-scores.

A reading is a signal on a scale where a sound client's noise is constant. It is the client's own
level plus one common to the round, so neither convergence nor sampling makes a client stand out.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import softmax

from flwr_nmi.findings.client_table import ALL_CLIENTS, ClientTable
from flwr_nmi.metrics.arrays import Floats, Mask
from flwr_nmi.metrics.profile import Profile
from flwr_nmi.records.reports import ClientScore

# Signals, on scales that rise with drift. Fisher's transform stretches both ends of the reversal,
# as sound clients crowd near -1 early on.
_SCALES: dict[str, Callable[[float], float]] = {
    "nmi": lambda nmi: math.log(1.01 - nmi),
    "cka": lambda cka: math.log(1.001 - cka),
    "update_norm": lambda norm: math.log(norm + 1e-12),
    "reversal": lambda reversal: math.atanh(reversal / 1.01),
    "entropy_change": lambda change: math.asinh(change / 0.1),
    "first_layer_share": lambda share: math.log((share + 0.01) / (1.01 - share)),
}
NAMES = (*_SCALES, "new offsets", "new own classes")  # the last two are against the client's past
NOISE_OF = {  # how far a sound client's reading moves between two rounds
    "update_norm": 0.11,
    "reversal": 0.15,
    "new own classes": 0.25,
    "new offsets": 0.25,
    "entropy_change": 0.15,
    "first_layer_share": 0.08,
    "nmi": 0.2,
    "cka": 0.3,
}
USUAL_NOISE = np.array([NOISE_OF[name] for name in NAMES])
PROFILE_PARTS = ("offsets", "own_change")
_NO_UPDATE = -20.0  # a log update norm below this is an update of 0
_LEAST_CHANGE = 0.05  # below this, a change in a class's probability hardly counts
_COMMON_ROUNDS = 10
_WIDTH = [len(NAMES)]

MAD_TO_SD = 1.4826
_SLOPE_POINTS = 24


@dataclass(frozen=True)
class Readings:
    """One round. `values` has shape (n_clients, len(NAMES)), with NaN where one is missing."""

    names: Sequence[str]
    values: Floats
    log_sizes: Floats
    profiles: Mapping[str, Profile]

    def __getitem__(self, name: str) -> Floats:
        return self.values[:, NAMES.index(name)]

    @property
    def is_unchanged(self) -> Mask:
        return self["update_norm"] < _NO_UPDATE

    @property
    def classes(self) -> int:
        return next((len(profile.offsets) for profile in self.profiles.values()), 0)

    def current(self, part: str) -> Floats:
        """A part of each client's profile. A client without one has zeros."""
        zeros = np.zeros(self.classes)
        return np.array(
            [getattr(self.profiles.get(n), part, zeros) for n in self.names], np.float32
        )


def read(
    clients: Mapping[str, ClientScore], profiles: Mapping[str, Profile], past: ClientTable
) -> Readings:
    names = list(clients)
    values = np.full((len(names), len(NAMES)), np.nan)
    values[:, : len(_SCALES)] = [_on_scales(score) for score in clients.values()]
    log_sizes = np.log([score.num_examples or np.nan for score in clients.values()])
    readings = Readings(names, values, log_sizes, {n: profiles[n] for n in names if n in profiles})
    if readings.profiles:
        has_both = (past.recall("profiles", names) > 0) & [name in profiles for name in names]
        values[has_both, len(_SCALES) :] = _by_class(readings, past)[has_both]
    return readings


def _on_scales(score: ClientScore) -> list[float]:
    found = ((scale, getattr(score, name)) for name, scale in _SCALES.items())
    return [np.nan if value is None else scale(value) for scale, value in found]


def _by_class(readings: Readings, past: ClientTable) -> Floats:
    """How far its pull toward classes has changed, and how much its own classes newly lose."""
    usual = [past.recall(part, readings.names, [readings.classes]) for part in PROFILE_PARTS]
    offsets, own = (
        readings.current(p) - each for p, each in zip(PROFILE_PARTS, usual, strict=True)
    )
    lost = -(softmax(usual[0].astype(np.float32), axis=1) * own).sum(axis=1)
    return np.column_stack(
        [np.log(offsets.std(axis=1) + 2 * _LEAST_CHANGE), np.arcsinh(lost / _LEAST_CHANGE)]
    )


@dataclass(frozen=True)
class Baselines:
    """`common` holds each reading's level in the last rounds, and `noise` the clients' usual."""

    clients: ClientTable = field(default_factory=ClientTable)
    common: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    noise: Floats = field(default_factory=lambda: USUAL_NOISE)


_LEVEL_TURNS = 4  # over which a client's own level is averaged
_NOISE_TURNS = 10  # over which its own noise is averaged
_NOISE_ROUNDS = 6  # over which the clients' common noise is averaged
_BORROWED_TURNS = 3  # the common noise counts as this many turns in a client's own
_LEAST_NOISE = 0.7  # of a reading's usual noise, added to every client's
_WORST_TURN = 3.0  # standard deviations: no one turn adds more to the noise
_STALENESS = 0.4  # of how far the federation has moved: the doubt in a client's level
_FEWEST_PEERS = 3  # that a client can be set against
_MOST_PEERS = 64  # of those seen last, who stand in as peers while they are absent
_STEEPEST = 2.0  # the most that a reading may rise for each e-fold in a client's size
_PER_SIZE_GAP = 2.0  # the noise grows by this for each e-fold between its size and its peers'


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
        self._residual = self.change / np.sqrt(1 + 1 / np.clip(self.turns, 1, _LEVEL_TURNS))
        self._noise = self._own_noise()
        staleness = _STALENESS * (self.common - self._setting)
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
        rate = learns / np.minimum(turns + 1, _LEVEL_TURNS)
        squares = np.minimum(self._residual**2, (_WORST_TURN * self._noise) ** 2)
        scatter = self._scatter + (squares - self._scatter) / np.clip(turns, 1, _NOISE_TURNS)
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
        clients = self._past.clients.with_rows(number, self.readings.names, ALL_CLIENTS, **columns)

        common = dict(self._past.common)
        for name, level in zip(NAMES, self.common.tolist(), strict=True):
            if np.isfinite(level):
                common[name] = (*common.get(name, ()), level)[-_COMMON_ROUNDS:]
        noise, latest = self._past.noise, spreads(self._residual[trusted & ~renewed])
        noise = noise + np.nan_to_num(latest - noise) / _NOISE_ROUNDS
        return Baselines(clients, common, noise)

    def _common_level(self, usual: Floats, is_trusted: Mask) -> Floats:
        """The round's level of each reading, from the clients' changes, so whoever was sampled."""
        values = self.readings.values
        votes = (values - usual)[is_trusted]
        counts = np.isfinite(votes).sum(axis=0)
        last = np.array([self._past.common.get(name, [np.nan])[-1] for name in NAMES])
        # Last round breaks the tie between two clients.
        by_change = medians(np.vstack([votes, np.where(counts < _FEWEST_PEERS, last, np.nan)]))
        trusted = values[is_trusted]
        by_value = medians(trusted if len(trusted) >= _FEWEST_PEERS else values)
        is_known = (counts > 0) | (~is_trusted.any() & np.isfinite(last))
        return np.where(is_known & np.isfinite(values).any(axis=0), by_change, by_value)

    def _own_noise(self) -> Floats:
        seen = np.clip(self.turns - 1, 0, _NOISE_TURNS)
        borrowed = _BORROWED_TURNS * self._past.noise**2
        variance = (seen * self._scatter + borrowed) / (seen + _BORROWED_TURNS)
        noise: Floats = np.sqrt(variance + (_LEAST_NOISE * USUAL_NOISE) ** 2)
        return noise

    def _against_peers(self, is_trusted: Mask, suspects: Container[str | None]) -> Floats:
        clients, present = self._past.clients, set(self.readings.names)
        recent = clients.names[-_MOST_PEERS:]
        absent = [name for name in recent if name not in present and name not in suspects]
        was_read = clients.recall("turns", absent, _WIDTH) > 0
        earlier = np.where(was_read, clients.recall("latest", absent, _WIDTH), np.nan)
        rows = np.vstack([self._relative, earlier])
        earlier_sizes = clients.recall("log size", absent)
        sizes = np.append(
            self.readings.log_sizes, np.where(earlier_sizes < 0, np.nan, earlier_sizes)
        )
        is_peer = np.append(is_trusted, np.ones(len(absent), bool))
        if is_peer.sum() < _FEWEST_PEERS:  # too few are trusted, so suspects count as peers too
            is_peer[:] = True

        slope = np.clip(slopes(sizes[is_peer], rows[is_peer]), -_STEEPEST, _STEEPEST)
        rows = rows - np.nan_to_num(sizes - medians(sizes[:, None]))[:, None] * slope
        rows -= medians(rows[is_peer])
        scores = rows[: len(present)] / np.hypot(spreads(rows[is_peer]), USUAL_NOISE)
        scores /= np.hypot(1, _PER_SIZE_GAP * _gaps(sizes)[: len(present), None])
        return np.where(np.isfinite(rows[is_peer]).sum(axis=0) >= _FEWEST_PEERS, scores, np.nan)

    def _class_profiles(self, trusted: Mask, renewed: Mask) -> dict[str, Floats]:
        readings, clients, names = self.readings, self._past.clients, self.readings.names
        turns = np.where(renewed, 0, clients.recall("profiles", names))
        learns = trusted & np.array([name in readings.profiles for name in names])
        columns = {"profiles": (turns + learns).astype(np.float32)}
        rate = (learns / np.minimum(turns + 1, _LEVEL_TURNS)).astype(np.float32)
        for part in PROFILE_PARTS if readings.profiles else ():
            usual = clients.recall(part, names, [readings.classes]).astype(np.float32)
            moved = rate[:, None] * (readings.current(part) - usual)
            columns[part] = (usual + moved).astype(np.float16)
        return columns


def _gaps(values: Floats) -> Floats:
    """How far each value lies outside the range of all the others. 0 where that is unknown."""
    known = np.sort(values[np.isfinite(values)])
    if len(known) < _FEWEST_PEERS:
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
