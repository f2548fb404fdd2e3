"""The pairs of things that signals are read from, and all that is measured of one client."""

import math
from dataclasses import dataclass, replace

from flwr_nmi.backend.payloads.weights import Update
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.metrics.alignment import Gram
from flwr_nmi.metrics.arrays import Floats, Labels
from flwr_nmi.metrics.information import Average, Overlap, nmi_of_answers
from flwr_nmi.metrics.outputs import Outputs
from flwr_nmi.metrics.pairs import OwnPairs
from flwr_nmi.metrics.profile import Profile
from flwr_nmi.metrics.sketch import OutputChange
from flwr_nmi.metrics.weight_samples import WeightSample
from flwr_nmi.records.reports import ClientScore
from flwr_nmi.records.statuses import Status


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
    """What the signals are read from.

    A part is `None` where either side of it is unknown. Only a classifier has a profile.
    """

    embeddings: EmbeddingPair | None
    update: Update | None
    outputs: OutputPair | None
    profile: Profile | None
    harm: float | None = None
    prediction_nmi: float | None = None
    novelty: float | None = None

    def signals(self) -> dict[str, float]:
        """Return every signal that can be measured, by name."""
        values = {}
        for signal in SIGNALS:
            part = getattr(self, signal.reads)
            value = None if part is None else signal.measure(part)
            if value is not None and signal.bounds[0] <= value <= signal.bounds[1]:
                values[signal.name] = value
        return values


def score_outputs(outputs: Outputs, start: Outputs) -> ClientScore:
    """Return the signals that two models' outputs give by themselves."""
    prediction_nmi = nmi_of_answers(outputs.answers(start), start.answers(start), "geometric")
    comparison = Comparison(None, None, OutputPair(outputs, start), None, None, prediction_nmi)
    return ClientScore(Status.OK, **comparison.signals())  # type: ignore[arg-type]


@dataclass(frozen=True)
class ClientMeasurement:
    """What is reported of a client, and what only the findings get to see."""

    score: ClientScore
    profile: Profile | None = None
    outputs: Floats | None = None  # its model's raw predictions on the public data
    partition: Labels | None = None  # each public sample's cluster in its embedding
    local_layer: str | None = None  # one that it seems to train and not to send
    sample: WeightSample | None = None
    pairs: OwnPairs | None = None  # where there are public labels
    change: OutputChange | None = None  # where there are outputs, and no profile

    def within(self, limit: int) -> "ClientMeasurement":
        """Return it without outputs of over `limit` bytes, and with such a partition thinned."""
        outputs = self.outputs
        partition = self.partition
        if partition is not None:
            partition = partition[:: math.ceil(partition.nbytes / limit)]
        fits = outputs is not None and outputs.nbytes <= limit
        return replace(self, outputs=outputs if fits else None, partition=partition)
