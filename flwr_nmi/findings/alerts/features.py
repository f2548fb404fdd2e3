"""What the fitted tables see: of every turn, and of the shape of a suspect one."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from flwr_nmi.findings.alerts.baselines import ZScores
from flwr_nmi.findings.alerts.readings import NAMES, USUAL_NOISE, Readings, between_classes, gains
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.metrics.arrays import Floats

_LINEAR_UP_TO, _MOST = 2.0, 3.5  # beyond two standard deviations, a z-score counts ever less

# They depend on the aggregate and on the watched layer, so no fitted weight would carry over.
_LEFT_OUT = {signal.name for signal in SIGNALS if not signal.from_start}
_LARGE, _LEAST_UNREST = 1.5, 0.2
_CORE = [NAMES.index(name) for name in ("update_norm", "reversal", "unexplained_shift")]
_NEEDS_A_PAST = np.array([name.startswith("new ") for name in NAMES])
_LEVELS = (
    "output_shift",
    "reversal",
    "unexplained_shift",
    "entropy_change",
    "top flow",
    "flow out",
)

_SIGNED = (
    "update_norm",
    "reversal",
    "entropy_change",
    "first_layer_share",
    "unexplained_shift",
    "new top flow",
)
_CENTRES = {"reversal": 0.0, "entropy_change": 0.0, "top flow": -1.5, "unexplained_shift": -1.5}
_PRODUCT_SCALE = 0.5  # so that the fit's penalty holds products back more than plain features
_TINY = 1e-9


def features_of(z_scores: ZScores) -> dict[str, Floats]:
    """Arrays of shape (n_clients,), by the clients' own pasts and by their peers."""
    own = np.where(np.isnan(z_scores.own), z_scores.peers, z_scores.own)
    scores = _rises_and_falls("own", own) | _rises_and_falls("peers", z_scores.peers)
    return scores | _levels(z_scores) | _uncertainty(z_scores, z_scores.turns.max(axis=1))


def features_as_new_clients(z_scores: ZScores) -> dict[str, Floats]:
    """The same, as if no client had a past. It is needed for one that was always at fault."""
    peers = np.where(_NEEDS_A_PAST, 0, z_scores.peers)
    scores = _rises_and_falls("own", peers) | _rises_and_falls("peers", peers)
    return scores | _levels(z_scores) | _uncertainty(z_scores, np.zeros(len(peers)))


def _rises_and_falls(view: str, scores: Floats) -> dict[str, Floats]:
    scaled = np.clip(np.arcsinh(np.nan_to_num(scores) / _LINEAR_UP_TO), -_MOST, _MOST)
    rises, falls = np.maximum(scaled, 0), np.maximum(-scaled, 0)
    features = {}
    for column, name in enumerate(NAMES):
        if name not in _LEFT_OUT:
            features[f"{view}: {name} up"] = rises[:, column]
            features[f"{view}: {name} down"] = falls[:, column]
    sizes = np.abs(scaled[:, ~np.isin(NAMES, list(_LEFT_OUT))])
    return features | {f"{view}: largest": np.maximum(sizes.max(axis=1) - _LARGE, 0)}


def _uncertainty(z_scores: ZScores, turns: Floats) -> dict[str, Floats]:
    """What makes a z-score less sure: a short past, and a noisy federation ("unrest")."""
    unrest = np.log(z_scores.usual_noise[_CORE] / USUAL_NOISE[_CORE] + _LEAST_UNREST).mean()
    return {"short past": 1 / np.maximum(turns, 1), "unrest": np.full(len(turns), unrest)}


def _levels(z_scores: ZScores) -> dict[str, Floats]:
    """The readings whose size means the same for any model."""
    return {f"level: {name}": np.nan_to_num(z_scores.readings[name]) for name in _LEVELS}


@dataclass(frozen=True)
class Deviation:
    """How a turn differs from the client's usual one, as in a `Profile`."""

    flow: Floats
    shares: Floats
    usual_shares: Floats


def deviation_of(readings: Readings, row: int, by_past: bool) -> Deviation | None:
    """Unless `by_past`, all that the client does to the classes counts as new."""
    now, usual = readings.class_profiles, readings.usual
    if now is None or usual is None or not readings.has_profile[row]:
        return None
    flow, shares = by_past * usual.flow[row], by_past * usual.shares[row].astype(np.float32)
    return Deviation(now.flow[row] - flow, now.shares[row] - shares, shares)


def symptoms_of(features: Mapping[str, float], deviation: Deviation | None) -> dict[str, float]:
    """The turn's `features`, the shape of its deviation, and the products of the main ones."""
    shape = _shape(deviation) if deviation else {}
    main = {name: features[f"own: {name} up"] - features[f"own: {name} down"] for name in _SIGNED}
    main |= {f"level: {n}": features[f"level: {n}"] - centre for n, centre in _CENTRES.items()}
    main |= shape
    pairs = combinations_with_replacement(main, 2)
    return {**features, **shape} | {
        f"{a} x {b}": _PRODUCT_SCALE * main[a] * main[b] for a, b in pairs
    }


def _shape(deviation: Deviation) -> dict[str, float]:
    """Each lies between -1 and 1."""
    flow, shares, usual = deviation.flow, deviation.shares, deviation.usual_shares
    energy, lost = (flow**2).sum() + _TINY, -flow.diagonal()
    gained, moved = gains(flow), between_classes(flow)
    peaks, targets = moved.max(axis=1), moved.argmax(axis=1)
    parts = {
        "one pattern": np.linalg.norm(flow, 2) ** 2 / energy,
        "alike in every class": len(flow) * (flow.mean(axis=0) ** 2).sum() / energy,
        "one target each": (gained.max(axis=1) ** 2).sum()
        / ((gained.sum(axis=1) ** 2).sum() + _TINY),
        "both ways": (moved * moved.T).sum() / ((moved**2).sum() + _TINY),
        "clear targets": np.tanh(2 * peaks.sum() / (gained.sum() + _TINY)),
        "a target each": (peaks @ (np.bincount(targets, minlength=len(flow))[targets] == 1))
        / (peaks.sum() + _TINY),
        "classes hit": (lost > lost.max() / 3).mean(),
        "one class's share": np.abs(shares).max() / (np.abs(shares).sum() + _TINY),
        "toward its own classes": (
            shares @ usual / (np.linalg.norm(shares) * np.linalg.norm(usual) + _TINY) + 1
        )
        / 2,
    }
    return {name: 2 * float(share) - 1 for name, share in parts.items()}
