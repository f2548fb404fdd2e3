"""Any number of labels a sample, each compared on its own."""

from typing import Self

import numpy as np
from scipy.special import expit

from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.predictions import Grade, Outputs
from flwr_nmi.tasks.task import Scale, Task

_TINY = 1e-30


class LabelChances(Outputs):
    """Logits of shape (n_samples, n_labels), one for each label being present."""

    def __init__(self, logits: Floats) -> None:
        self.values = np.array(logits.T, order="C")
        self.chances: Floats = expit(self.values)

    def shift(self, start: Self) -> float:
        """The mean change in a label's probability."""
        return float(np.abs(self.chances - start.chances).mean())

    def grade(self, labels: Floats) -> Grade:
        """The accuracy counts each label of each sample. The skill is their correlation."""
        is_numbered = labels.shape[1] != len(self.values)
        truth = np.arange(len(self.values))[:, None] == labels.T if is_numbered else labels.T
        accuracy = float(((self.values > 0) == (truth > 0.5)).mean())
        loss = float((np.logaddexp(0, self.values) - truth * self.values).mean())
        said, true = (each - each.mean(axis=1, keepdims=True) for each in (self.chances, truth))
        skill = float(np.vdot(said, true) / (np.linalg.norm(said) * np.linalg.norm(true) + _TINY))
        return Grade(accuracy, abs(loss), skill, skill)


def read_labels(values: Floats, scale: Scale) -> LabelChances:
    return LabelChances(scale.to_logits(values))


MULTILABEL = Task("multilabel", "sample", read_labels)
