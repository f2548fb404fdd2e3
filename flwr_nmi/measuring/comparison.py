"""One client's model beside the round's global models: what the signals are computed from."""

import math
from dataclasses import dataclass
from typing import Generic, TypeVar

from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.metrics.alignment import Gram
from flwr_nmi.metrics.information import Average, Overlap
from flwr_nmi.metrics.predictions import Outputs
from flwr_nmi.weights.reader import ModelWeights

Part = TypeVar("Part")


@dataclass(frozen=True)
class EmbeddingPair:
    """The client's embedding and the reference model's."""

    overlap: Overlap
    average: Average
    client_gram: Gram
    reference_gram: Gram


@dataclass(frozen=True)
class Change(Generic[Part]):
    """A part of the client's model, and the same part of the starting model."""

    client: Part
    start: Part


@dataclass(frozen=True)
class Comparison:
    """A part is `None` where either side of it is unknown."""

    embeddings: EmbeddingPair | None
    weights: Change[ModelWeights] | None
    outputs: Change[Outputs] | None

    def signals(self) -> dict[str, float]:
        """Every signal that can be measured, by name."""
        values = {}
        for signal in SIGNALS:
            pair = getattr(self, signal.reads)
            value = None if pair is None else signal.measure(pair)
            if value is not None and math.isfinite(value):
                values[signal.name] = value
        return values
