"""The numbers that alerts watch, each on a scale where a healthy client's noise is constant."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from flwr_nmi.findings.client_table import ClientTable
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.profile import FLOW_CELLS, Profile
from flwr_nmi.records.reports import ClientScore

_SCALES = {signal.name: signal.scale for signal in SIGNALS if signal.scale}

# Read from the class flow, each with its usual noise and its words.
# The "new" ones are against the client's past.
_BY_CLASS = {
    "flow out": (0.12, "what the classes lose to each other"),
    "new offsets": (0.25, "the change in its lean toward classes"),
    "new own classes": (0.25, "the new loss of its own classes"),
}

NAMES = (*_SCALES, *_BY_CLASS)
USUAL_NOISE = np.array([*(s.noise for s in _SCALES.values()), *(n for n, _ in _BY_CLASS.values())])
TITLES = {signal.name: signal.title for signal in SIGNALS} | {
    name: title for name, (_, title) in _BY_CLASS.items()
}
TITLES |= {"nmi": "the fall in NMI", "cka": "the fall in CKA"}

_CELLS_AT_ONCE = 1 << 20
_LEAST_FLOW = 0.05  # below this, a change in a class's probability hardly counts


@dataclass(frozen=True)
class ClassProfiles:
    """What each client does to the classes: `flow`, `shares` and `offsets`, as in a `Profile`."""

    flow: Floats
    shares: Floats
    offsets: Floats


@dataclass(frozen=True)
class Readings:
    """One round.

    Parameters
    ----------
    values : array of shape (n_clients, len(NAMES))
        NaN where a reading is missing.
    profiles, past
        A classifier's profiles in this round, and what is kept of the clients' earlier turns.
    """

    names: Sequence[str]
    values: Floats
    log_sizes: Floats
    profiles: Mapping[str, Profile]
    past: ClientTable

    def __getitem__(self, name: str) -> Floats:
        return self.values[:, NAMES.index(name)]

    @property
    def classes(self) -> int:
        return next((len(profile.offsets) for profile in self.profiles.values()), 0)

    @property
    def keeps_flow(self) -> bool:
        return self.classes**2 <= FLOW_CELLS

    def current(self, part: str, names: Sequence[str]) -> Floats:
        """A part of these clients' profiles. A client without one has zeros."""
        field = "share_change" if part == "shares" else part
        rows = np.zeros((len(names), *[self.classes] * (2 if part == "flow" else 1)), np.float32)
        for row, name in enumerate(names):
            if name in self.profiles:
                rows[row] = getattr(self.profiles[name], field)
        return rows

    def usual(self, names: Sequence[str]) -> ClassProfiles:
        """With many classes no flow is kept, and each is taken to gain from all others alike."""
        shape = [self.classes]
        shares, offsets = (self.past.recall(part, names, shape) for part in ("shares", "offsets"))
        flow = self.past.recall("flow", names, 2 * shape) if self.keeps_flow else shares[:, None]
        return ClassProfiles(*(part.astype(np.float32) for part in (flow, shares, offsets)))


def read(
    clients: Mapping[str, ClientScore], profiles: Mapping[str, Profile], past: ClientTable
) -> Readings:
    names = list(clients)
    values = np.full((len(names), len(NAMES)), np.nan)
    values[:, : len(_SCALES)] = [_on_scales(score) for score in clients.values()]
    log_sizes = np.log([score.num_examples or np.nan for score in clients.values()])
    found = {name: profiles[name] for name in names if name in profiles}
    readings = Readings(names, values, log_sizes, found, past)
    rows = [row for row, name in enumerate(names) if name in found]
    at_once = _CELLS_AT_ONCE // max(readings.classes, 1) ** 2
    for part in (rows[first : first + at_once] for first in range(0, len(rows), at_once)):
        values[part, len(_SCALES) :] = _by_class(readings, [names[row] for row in part])
    return readings


def between_classes(flow: Floats) -> Floats:
    """A class that gains from all the others alike is only more common, so that is taken out."""
    classes = flow.shape[-1]
    others = flow * (1 - np.eye(classes, dtype=flow.dtype))
    if classes > 2:
        from_the_rest = (others.sum(axis=-2, keepdims=True) - others) / (classes - 2)
        others -= np.maximum(from_the_rest, 0)
    moved: Floats = np.maximum(others, 0)
    return moved


def gains(flow: Floats) -> Floats:
    """At [a, b], what another class b gained where the starting model saw a."""
    gained: Floats = np.maximum(flow - np.diag(flow.diagonal()), 0)
    return gained


def relabellings(flow: Floats) -> Floats:
    """At [a, b], how far b has taken the place of a. Only a class that lost can be a source."""
    lost = np.maximum(-np.einsum("...kk->...k", flow), 0)
    moved: Floats = np.sqrt(np.maximum(flow, 0) * lost[..., None])
    return moved


def _on_scales(score: ClientScore) -> list[float]:
    found = ((scale, getattr(score, name)) for name, scale in _SCALES.items())
    return [np.nan if value is None else scale.to_drift(value) for scale, value in found]


def _by_class(readings: Readings, names: Sequence[str]) -> Floats:
    now = ClassProfiles(*(readings.current(part, names) for part in ("flow", "shares", "offsets")))
    usual = readings.usual(names)
    change = now.flow - usual.flow
    lost, held = -np.einsum("nkk->nk", change), softmax(usual.offsets, axis=1)
    values = np.column_stack(
        [
            np.arcsinh(-np.einsum("nkk->nk", now.flow).mean(axis=1) / _LEAST_FLOW / 2),
            np.log((now.offsets - usual.offsets).std(axis=1) + 2 * _LEAST_FLOW),
            np.arcsinh((held * lost).sum(axis=1) / _LEAST_FLOW),
        ]
    )
    values[readings.past.recall("profiles", names) == 0, 1:] = np.nan
    return values
