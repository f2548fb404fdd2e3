"""What the fitted tables see of each client."""

import numpy as np

from flwr_nmi.findings.alerts.baselines import Standing
from flwr_nmi.findings.alerts.readings import NAMES, USUAL_NOISE
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.metrics.arrays import Floats

_KNEE, _MOST = 2.0, 3.5  # beyond two standard deviations, a z-score counts ever less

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


def features_of(standing: Standing) -> dict[str, Floats]:
    """Arrays of shape (n_clients,), by the clients' own pasts and by their peers."""
    own = np.where(np.isnan(standing.own), standing.peers, standing.own)
    scores = _rises_and_falls("own", own) | _rises_and_falls("peers", standing.peers)
    return scores | _levels(standing) | _doubts(standing, standing.turns.max(axis=1))


def features_as_strangers(standing: Standing) -> dict[str, Floats]:
    """The same, as if no client had a past: one that was always at fault has none to go by."""
    peers = np.where(_NEEDS_A_PAST, 0, standing.peers)
    scores = _rises_and_falls("own", peers) | _rises_and_falls("peers", peers)
    return scores | _levels(standing) | _doubts(standing, np.zeros(len(peers)))


def _rises_and_falls(view: str, scores: Floats) -> dict[str, Floats]:
    scaled = np.clip(np.arcsinh(np.nan_to_num(scores) / _KNEE), -_MOST, _MOST)
    rises, falls = np.maximum(scaled, 0), np.maximum(-scaled, 0)
    features = {}
    for column, name in enumerate(NAMES):
        if name not in _LEFT_OUT:
            features[f"{view}: {name} up"] = rises[:, column]
            features[f"{view}: {name} down"] = falls[:, column]
    sizes = np.abs(scaled[:, ~np.isin(NAMES, list(_LEFT_OUT))])
    return features | {f"{view}: largest": np.maximum(sizes.max(axis=1) - _LARGE, 0)}


def _doubts(standing: Standing, turns: Floats) -> dict[str, Floats]:
    """What makes a z-score less sure: a short past, and a restless federation."""
    unrest = np.log(standing.usual_noise[_CORE] / USUAL_NOISE[_CORE] + _LEAST_UNREST).mean()
    return {"short past": 1 / np.maximum(turns, 1), "unrest": np.full(len(turns), unrest)}


def _levels(standing: Standing) -> dict[str, Floats]:
    """The readings whose size means the same for any model."""
    return {f"level: {name}": np.nan_to_num(standing.readings[name]) for name in _LEVELS}
