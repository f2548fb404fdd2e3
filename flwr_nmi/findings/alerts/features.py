"""What the fitted tables see of each client."""

import numpy as np

from flwr_nmi.findings.alerts.baselines import ZScores
from flwr_nmi.findings.alerts.readings import NAMES, USUAL_NOISE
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
