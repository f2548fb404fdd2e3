"""The numbers that are watched, each on a scale where a sound client's noise is constant."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from flwr_nmi import thresholds as th
from flwr_nmi.findings.client_table import ClientTable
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
USUAL_NOISE = np.array([th.USUAL_NOISE[name] for name in NAMES])
PROFILE_PARTS = ("offsets", "own_change")
_NO_UPDATE = -20.0  # a log update norm below this is an update of 0
_LEAST_CHANGE = 0.05  # below this, a change in a class's probability hardly counts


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
