"""What a round of local training did to a model's outputs."""

import numpy as np

from flwr_nmi.metrics.arrays import Floats


class Predictions:
    """A model's outputs, of shape (n_samples, n_classes), read as logits."""

    def __init__(self, output: Floats) -> None:
        logits = np.array(output.T, order="C")
        if len(logits) == 1:  # one logit stands for two classes
            logits = np.concatenate([logits, np.zeros_like(logits)])
        logits -= logits.max(axis=0)
        self._shares = np.exp(logits)
        self._shares /= self._shares.sum(axis=0)
        logits -= logits.mean(axis=0)
        self._contrast = logits - logits.mean(axis=1, keepdims=True)

    def shift(self, start: "Predictions") -> float:
        """The share of predicted probability that moved to other classes: 0 to 1."""
        return min(
            float(np.abs(self._shares - start._shares).sum()) / self._shares.shape[1] / 2, 1.0
        )

    def reversal(self, start: "Predictions") -> float | None:
        """How far the change points against what `start` had learned: -1 to 1.

        Minus the cosine between the start's logits and their change, each centred over
        classes and samples. It sees direction alone, so scaling an update does not hide it.
        """
        before = start._contrast.ravel().astype(np.float64)
        change = self._contrast.ravel() - before
        size = float(np.sqrt((before @ before) * (change @ change)))
        return min(max(-float(before @ change) / size, -1.0), 1.0) if 0 < size < np.inf else None
