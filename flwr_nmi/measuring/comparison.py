"""One client's model beside the round's global models: what the signals are computed from."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.metrics.alignment import Gram
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.information import Average, Overlap
from flwr_nmi.metrics.predictions import Outputs
from flwr_nmi.metrics.profile import Profile
from flwr_nmi.records import ClientScore
from flwr_nmi.weights.reader import Update


@dataclass(frozen=True)
class EmbeddingPair:
    """The client's embedding and the reference model's."""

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
class Measurement:
    """What is reported of a client, and what only the findings get to see."""

    score: ClientScore
    profile: Profile | None = None


@dataclass(frozen=True)
class Profiles:
    """A round's profiles by client, and the starting model's mean prediction.

    Where there are none, `why_none` says why.
    """

    clients: Mapping[str, Profile] = field(default_factory=dict)
    prior: Floats | None = None
    why_none: str = "no client was measured"

    def without(self, names: Container[str]) -> "Profiles":
        return replace(self, clients={n: p for n, p in self.clients.items() if n not in names})
