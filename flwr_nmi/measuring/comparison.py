"""One client's model beside the round's global models: what the signals are computed from."""

import math
from dataclasses import dataclass, replace
from typing import Any

from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.metrics.alignment import Gram
from flwr_nmi.metrics.arrays import Floats, Labels
from flwr_nmi.metrics.information import Average, Overlap
from flwr_nmi.metrics.predictions import Outputs
from flwr_nmi.metrics.profile import Profile
from flwr_nmi.records import ClientScore
from flwr_nmi.weights.tensors import Update


@dataclass(frozen=True)
class EmbeddingPair:
    """The client's embedding, with its `partition`, and the reference model's."""

    partition: Labels
    overlap: Overlap
    average: Average
    client_gram: Gram
    reference_gram: Gram


@dataclass(frozen=True)
class OutputPair:
    """The client's outputs and the starting model's."""

    client: Outputs
    start: Outputs


@dataclass(frozen=True)
class Comparison:
    """A part is `None` where either side of it is unknown. Only a classifier has a profile."""

    embeddings: EmbeddingPair | None
    update: Update | None
    outputs: OutputPair | None
    profile: Profile | None

    def signals(self) -> dict[str, float]:
        """Every signal that can be measured, by name."""
        values = {}
        for signal in SIGNALS:
            part = getattr(self, signal.reads)
            value = None if part is None else signal.measure(part)
            if value is not None and signal.bounds[0] <= value <= signal.bounds[1]:
                values[signal.name] = value
        return values


@dataclass(frozen=True)
class ClientMeasurement:
    """What is reported of a client, and what only the findings get to see.

    Parameters
    ----------
    outputs : array of shape (n_units, n_outputs), optional
        Its model's raw predictions on the public data.
    partition : array of shape (n_samples,), optional
        Each public sample's cluster in its embedding.
    """

    score: ClientScore
    profile: Profile | None = None
    outputs: Floats | None = None
    partition: Labels | None = None

    def within(self, limit: int) -> "ClientMeasurement":
        """With every n-th row of each array, so that neither takes more than `limit` bytes.

        The same rows are kept of every client in a round.
        """
        return replace(
            self, outputs=_thinned(self.outputs, limit), partition=_thinned(self.partition, limit)
        )


def _thinned(rows: Any, limit: int) -> Any:
    if rows is None or rows.nbytes <= limit:
        return rows
    affordable = limit // rows[:1].nbytes
    return rows[:: math.ceil(len(rows) / affordable)].copy() if affordable else None
