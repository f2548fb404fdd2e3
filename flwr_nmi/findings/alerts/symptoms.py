"""What the table of causes sees of one suspect turn. Causes differ in the shape of the change."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from flwr_nmi.findings.alerts.readings import Readings, between_classes, gains
from flwr_nmi.metrics.arrays import Floats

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
