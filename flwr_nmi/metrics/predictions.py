"""What a round of local training did to a model's outputs."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Self

import numpy as np

from flwr_nmi.metrics.arrays import Floats


class Outputs(ABC):
    """A model's outputs on the public data. `values` has shape (n_outputs, n_samples)."""

    values: Floats

    @abstractmethod
    def shift(self, start: Self) -> float:
        """How far the outputs moved from those of `start`: 0 to 1."""

    def reversal(self, start: Self) -> float | None:
        """How far the change points against what `start` had learned: -1 to 1.

        Minus the cosine between the start's values and their change, each centred over the
        samples. It sees direction alone, so scaling an update does not hide it.
        """
        before = start._contrast.ravel().astype(np.float64)
        change = self._contrast.ravel() - before
        size = float(np.sqrt((before @ before) * (change @ change)))
        return min(max(-float(before @ change) / size, -1.0), 1.0) if 0 < size < np.inf else None

    @cached_property
    def _contrast(self) -> Floats:
        contrast: Floats = self.values - self.values.mean(axis=1, keepdims=True)
        return contrast


class Predictions(Outputs):
    """Logits of shape (n_samples, n_classes), where each sample is of one class."""

    def __init__(self, logits: Floats) -> None:
        values = np.array(logits.T, order="C")
        if len(values) == 1:  # one logit stands for two classes
            values = np.concatenate([np.zeros_like(values), values])
        values -= values.max(axis=0)
        self.shares: Floats = np.exp(values)
        self.shares /= self.shares.sum(axis=0)
        values -= values.mean(axis=0)
        self.values = values

    def shift(self, start: Self) -> float:
        """The share of predicted probability that moved to other classes."""
        return min(float(np.abs(self.shares - start.shares).sum()) / self.shares.shape[1] / 2, 1.0)
