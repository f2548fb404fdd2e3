"""The numbers that alerts watch, each on a scale where a healthy client's noise is constant."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from flwr_nmi.findings.client_table import ClientTable
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.metrics.arrays import Floats, Mask
from flwr_nmi.metrics.profile import Profile
from flwr_nmi.records.reports import ClientScore

_SCALES = {signal.name: signal.scale for signal in SIGNALS if signal.scale}

# Read from the class flow, with their usual noise. The "new" ones are against the client's past.
_BY_CLASS = {
    "top flow": 0.2,
    "flow out": 0.12,
    "new top flow": 0.25,
    "new flow out": 0.12,
    "new worst class": 0.25,
    "new flow focus": 0.3,
    "new shares": 0.25,
    "new offsets": 0.25,
    "new top pair": 0.25,
    "new own classes": 0.25,
    "new worst own class": 0.25,
}

NAMES = (*_SCALES, *_BY_CLASS)
USUAL_NOISE = np.array([*(scale.noise for scale in _SCALES.values()), *_BY_CLASS.values()])

_LEAST_FLOW = 0.05  # below this, a change in a class's probability hardly counts
_TINY = 1e-12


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
    class_profiles, usual : ClassProfiles, optional
        A classifier's in this round, and in the clients' past turns. Unknown rows are zeros.
    """

    names: Sequence[str]
    values: Floats
    log_sizes: Floats
    has_profile: Mask
    class_profiles: ClassProfiles | None = None
    usual: ClassProfiles | None = None

    def __getitem__(self, name: str) -> Floats:
        return self.values[:, NAMES.index(name)]


def read(
    clients: Mapping[str, ClientScore], profiles: Mapping[str, Profile], past: ClientTable
) -> Readings:
    names = list(clients)
    values = np.full((len(names), len(NAMES)), np.nan)
    values[:, : len(_SCALES)] = [_on_scales(score) for score in clients.values()]
    log_sizes = np.log([score.num_examples or np.nan for score in clients.values()])
    has_profile = np.array([name in profiles for name in names])
    if not has_profile.any():
        return Readings(names, values, log_sizes, has_profile)

    now = _class_profiles([profiles.get(name) for name in names])
    usual = ClassProfiles(
        *(past.recall(part, names, new.shape[1:]) for part, new in vars(now).items())
    )
    has_past = past.recall("profiles", names) > 0
    ever, new = _of_flow(now.flow), _of_change(now, usual)
    new[~has_past] = np.nan
    values[has_profile, len(_SCALES) :] = np.hstack([ever, new])[has_profile]
    return Readings(names, values, log_sizes, has_profile, now, usual)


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


def _class_profiles(profiles: Sequence[Profile | None]) -> ClassProfiles:
    classes = next(len(profile.offsets) for profile in profiles if profile)
    flow = np.zeros((len(profiles), classes, classes), np.float32)
    shares, offsets = np.zeros((2, len(profiles), classes), np.float32)
    for row, profile in enumerate(profiles):
        if profile:
            flow[row], shares[row], offsets[row] = (
                profile.flow,
                profile.share_change,
                profile.offsets,
            )
    return ClassProfiles(flow, shares, offsets)


def _of_flow(flow: Floats) -> Floats:
    top, out = between_classes(flow).max(axis=(1, 2)), -np.einsum("nkk->nk", flow).mean(axis=1)
    return np.column_stack([np.log(top + _LEAST_FLOW), np.arcsinh(out / _LEAST_FLOW / 2)])


def _of_change(now: ClassProfiles, usual: ClassProfiles) -> Floats:
    change = now.flow - usual.flow
    new_flow = between_classes(change)
    top, lost = new_flow.max(axis=(1, 2)), -np.einsum("nkk->nk", change)
    focus = top**2 / ((new_flow**2).sum(axis=(1, 2)) + _TINY)
    held = softmax(usual.offsets.astype(np.float32), axis=1)
    own_losses = np.maximum(lost, 0) * np.sqrt(held / held.max(axis=1, keepdims=True))
    return np.column_stack(
        [
            np.log(top + _LEAST_FLOW),
            np.arcsinh(lost.mean(axis=1) / _LEAST_FLOW / 2),
            np.log(np.maximum(lost.max(axis=1), 0) + _LEAST_FLOW),
            np.log(focus + _LEAST_FLOW),
            np.log(np.abs(now.shares - usual.shares).sum(axis=1) / 2 + _LEAST_FLOW / 2),
            np.log((now.offsets - usual.offsets).std(axis=1) + 2 * _LEAST_FLOW),
            np.log(relabellings(change).max(axis=(1, 2)) + _LEAST_FLOW),
            np.arcsinh((held * lost).sum(axis=1) / _LEAST_FLOW),
            np.log(own_losses.max(axis=1) + _LEAST_FLOW / 2),
        ]
    )
