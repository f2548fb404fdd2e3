"""Real values, compared in units of their own spread."""

from typing import Self

import numpy as np

from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.predictions import Grade, Outputs
from flwr_nmi.tasks.task import Scale, Task

_TINY = 1e-30


class Estimates(Outputs):
    """Values of shape (n_samples, n_outputs). Each output may have its own unit."""

    def __init__(self, values: Floats) -> None:
        self.values = np.array(values.T, np.float64, order="C")

    def shift(self, start: Self) -> float:
        """d / (1 + d), for a mean change of d standard deviations of the start's outputs."""
        return _bounded(self.values - start.values, start.values)

    def grade(self, labels: Floats) -> Grade:
        """The loss is the mean squared error, and the skill the share of variance explained."""
        errors, variance = self.values - labels.T, float(labels.var(axis=0).mean()) + _TINY
        loss, scatter = float((errors**2).mean()), float(errors.var(axis=1).mean())
        return Grade(None, loss, max(1 - loss / variance, 0.0), max(1 - scatter / variance, 0.0))


def _bounded(change: Floats, start: Floats) -> float:
    """Bounded output by output, so that one which was constant cannot dominate the mean."""
    moved = np.abs(change).mean(axis=1)
    return float((moved / (moved + start.std(axis=1) + _TINY)).mean())


def read_estimates(values: Floats, scale: Scale) -> Estimates:
    return Estimates(values)


REGRESSION = Task("regression", "sample", read_estimates)
