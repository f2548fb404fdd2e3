"""How a task reads a model's outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.predictions import LEAST_PROBABILITY, Outputs

_LEAST_COMPLEMENT = 2.0**-24  # nearer to 1 than this, a float32 is 1


class Scale(StrEnum):
    """What the model's outputs are. Log-probabilities count as raw logits."""

    RAW = "raw values"
    SOFTMAX = "softmax probabilities"
    SIGMOID = "sigmoid probabilities"

    def to_logits(self, values: Floats) -> Floats:
        if self is Scale.RAW:
            return values
        logits: Floats = np.log(np.maximum(values, LEAST_PROBABILITY))
        if self is Scale.SIGMOID:
            logits -= np.log(np.maximum(1 - values, _LEAST_COMPLEMENT))
        return logits


@dataclass(frozen=True)
class Task:
    """One kind of output.

    Parameters
    ----------
    name : str
        As in `DriftMonitor(task=...)`.
    unit : str
        What one row of outputs belongs to. Where a sample has many, a fixed sample is compared.
    read : function (values, scale)
        Takes shape (n_units, n_outputs), and gives what two models are compared by.
    channels_first : bool
        Where the outputs of a unit lie, if the model's last layer does not show it.
    """

    name: str
    unit: str
    read: Callable[[Floats, Scale], Outputs]
    channels_first: bool = False
