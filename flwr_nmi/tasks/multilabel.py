"""Any number of labels a sample, each compared on its own."""

from typing import Self

import numpy as np
from scipy.special import expit

from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.predictions import Outputs
from flwr_nmi.tasks.task import Scale, Task


class LabelChances(Outputs):
    """Logits of shape (n_samples, n_labels), one for each label being present."""

    def __init__(self, logits: Floats) -> None:
        self.values = np.array(logits.T, order="C")
        self.chances: Floats = expit(self.values)

    def shift(self, start: Self) -> float:
        """The mean change in a label's probability."""
        return float(np.abs(self.chances - start.chances).mean())


def read_labels(values: Floats, scale: Scale) -> LabelChances:
    return LabelChances(scale.to_logits(values))


MULTILABEL = Task("multilabel", "sample", read_labels)
