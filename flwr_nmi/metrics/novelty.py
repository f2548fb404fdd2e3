"""Tell from a layer's update whether a client's inputs are like the public ones.

The gradient of a layer's weight matrix is a weighted sum of that layer's inputs, whatever the
labels are. So the update of a client with other inputs points in directions in which the public
inputs hardly vary, and that of a client with wrong labels does not.
"""

import numpy as np

from flwr_nmi.metrics.arrays import Floats

_RIDGE = 0.003  # of the mean variance: no direction counts as rarer than this
_SAMPLES_A_FEATURE = 2  # with fewer, the public inputs leave many directions empty by chance


class NoveltyMeter:
    """Measures updates against a layer's public `inputs`, of shape (n_samples, n_features)."""

    def __init__(self, inputs: Floats) -> None:
        step = _SAMPLES_A_FEATURE * inputs.shape[1] // (len(inputs) + 1) + 1
        self._features = slice(None, None, step)
        kept = inputs[:, self._features].astype(np.float64)
        moments = kept.T @ kept
        moments /= moments.diagonal().mean() or 1.0
        self._precision = np.linalg.inv(moments + _RIDGE * np.eye(len(moments)))

    def __call__(self, update: Floats) -> float | None:
        """Return the squared Mahalanobis length of the update's rows, over their plain one."""
        rows = update[:, self._features].astype(np.float64)
        length = np.vdot(rows, rows)
        return float(np.vdot(rows @ self._precision, rows) / length) if length else None
