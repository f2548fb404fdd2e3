"""Put the clients' signals on scales that rise with drift, and on which noise is constant."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from flwr_nmi.findings.client_table import ClientTable
from flwr_nmi.metrics.arrays import Floats, Mask
from flwr_nmi.metrics.profile import Profile
from flwr_nmi.records.reports import ClientScore


@dataclass(frozen=True)
class Kind:
    """One kind of reading."""

    weight: float  # of its z-score in a client's score
    noise: float  # how far a sound client's reading moves between two rounds
    words: str  # for a client in which it stands out


KINDS = {
    "nmi": Kind(0.15, 0.2, "its model groups the public data less as the global one does"),
    "update_norm": Kind(1.5, 0.11, "its update is larger"),
    "reversal": Kind(1.25, 0.15, "its training undoes more of what the global model has learned"),
    "first_layer_share": Kind(0.5, 0.08, "more of its update lies in the first layer"),
    "new own classes": Kind(
        1.25, 0.25, "its model does worse on the classes that it used to favour"
    ),
}
NAMES = tuple(KINDS)
USUAL_NOISE = np.array([kind.noise for kind in KINDS.values()])
PROFILE_PARTS = ("offsets", "own_change")

# All but the last reading are signals. Fisher's transform stretches both ends of the reversal, as
# sound clients crowd near -1 early on.
_SCALES: dict[str, Callable[[float], float]] = {
    "nmi": lambda nmi: math.log(1.01 - nmi),
    "update_norm": lambda norm: math.log(norm + 1e-12),
    "reversal": lambda reversal: math.atanh(reversal / 1.01),
    "first_layer_share": lambda share: math.log((share + 0.01) / (1.01 - share)),
}
_NO_UPDATE = -20.0  # a log update norm below this is an update of 0
_LEAST_CHANGE = 0.05  # below this, a change in a class's probability hardly counts


@dataclass(frozen=True)
class Readings:
    """One round's readings.

    `values` has shape (n_clients, len(NAMES)), with NaN where a reading is missing.
    """

    names: Sequence[str]
    values: Floats
    log_sizes: Floats
    profiles: Mapping[str, Profile]

    @property
    def is_unchanged(self) -> Mask:
        return self.values[:, NAMES.index("update_norm")] < _NO_UPDATE

    @property
    def classes(self) -> int:
        return next((len(profile.offsets) for profile in self.profiles.values()), 0)

    def current(self, part: str) -> Floats:
        """Return a part of each client's profile. A client without one has zeros."""
        zeros = np.zeros(self.classes)
        parts = [getattr(self.profiles.get(name), part, zeros) for name in self.names]
        return np.array(parts, np.float32)


def read(
    clients: Mapping[str, ClientScore], profiles: Mapping[str, Profile], past: ClientTable
) -> Readings:
    """Return the clients' readings. `past` has their usual class profiles."""
    names = list(clients)
    values = np.full((len(names), len(NAMES)), np.nan)
    values[:, :-1] = [_on_scales(score) for score in clients.values()]
    log_sizes = np.log([score.num_examples or np.nan for score in clients.values()])
    known = {name: profiles[name] for name in names if name in profiles}
    readings = Readings(names, values, log_sizes, known)
    if known:
        has_both = (past.recall("profiles", names) > 0) & [name in known for name in names]
        values[has_both, -1] = _loss_of_own_classes(readings, past)[has_both]
    return readings


def _on_scales(score: ClientScore) -> list[float]:
    found = ((scale, getattr(score, name)) for name, scale in _SCALES.items())
    return [np.nan if value is None else scale(value) for scale, value in found]


def _loss_of_own_classes(readings: Readings, past: ClientTable) -> Floats:
    """Return how much more than usual each client takes from the classes that it has favoured."""
    offsets = past.recall("offsets", readings.names, [readings.classes])
    usual = past.recall("own_change", readings.names, [readings.classes])
    mixes = softmax(offsets.astype(np.float32), axis=1)
    lost = (mixes * (usual - readings.current("own_change"))).sum(axis=1)
    return np.asarray(np.arcsinh(lost / _LEAST_CHANGE))
