"""All that a round measured, as the findings get it."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from flwr_nmi.backend.output_reader import OutputReader
from flwr_nmi.measuring.comparison import ClientMeasurement
from flwr_nmi.measuring.global_models import GlobalModel
from flwr_nmi.measuring.reference import Reference
from flwr_nmi.measuring.replies import Replies
from flwr_nmi.measuring.scorer import Scorer
from flwr_nmi.measuring.updates import RecentWeights, SampledUpdates
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.pairs import OwnPairs
from flwr_nmi.metrics.profile import Profile
from flwr_nmi.metrics.weight_samples import WeightSample, norm
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.settings import Settings

HARD_TRAINING = 3.0  # the largest factor by which a sound round, or a new model, grows the weights


@dataclass(frozen=True)
class Profiles:
    """A round's profiles by client, and the starting model's mean prediction.

    Where there are none, `why_none` says why. `pairs` need public labels.
    """

    clients: Mapping[str, Profile] = field(default_factory=dict)
    prior: Floats | None = None
    why_none: str = "no client was measured"
    pairs: Mapping[str, OwnPairs] = field(default_factory=dict)

    def without(self, names: Container[str | None]) -> "Profiles":
        return replace(self, clients={n: p for n, p in self.clients.items() if n not in names})


@dataclass(frozen=True)
class Measurements:
    """One round. Its parts are empty where there was nothing to measure."""

    scorer: Scorer  # for the few findings that run further models
    scores: RoundReport  # holds what was measured, and no finding
    replies: Replies
    clients: Mapping[str, ClientMeasurement] = field(default_factory=dict)  # scored by the server
    start: GlobalModel = field(default_factory=lambda: GlobalModel("starting"))
    aggregate: GlobalModel = field(default_factory=lambda: GlobalModel("global"))
    reference: Reference | None = None  # what the clients' embeddings were compared with
    recent: RecentWeights = field(default_factory=RecentWeights)
    updates: SampledUpdates | None = None  # after aggregation, without those in quarantine
    left_out: tuple[str, ...] = ()  # by quarantine

    @property
    def settings(self) -> Settings:
        return self.scorer.settings

    @property
    def output_reader(self) -> OutputReader:
        return self.scorer.backend.outputs

    @cached_property
    def aggregate_sample(self) -> WeightSample | None:
        weights = self.aggregate.weights
        return self.scorer.backend.sample(weights) if weights else None

    @cached_property
    def start_has_leapt(self) -> bool:
        """Whether the last round made the global weights larger than sound training does."""
        before = self.recent.last_start
        if before is None or self.start.weights is None:
            return False
        start = self.scorer.backend.sample(self.start.weights)
        return 0 < HARD_TRAINING * norm(before) < norm(start.values)

    @cached_property
    def local_layer(self) -> str | None:
        """A layer that every client keeps to itself, so that we do not hold the whole model."""
        layers = [each.local_layer for each in self.clients.values() if each.score.is_measured]
        if not layers and (weights := self.aggregate.weights):
            return self.scorer.backend.find_local_layer(weights.sent, self.aggregate.received)
        return layers[0] if layers and all(layers) else None

    @cached_property
    def profiles(self) -> Profiles:
        """What each client's training did to a classifier, class by class."""
        reference = self.reference
        if self.local_layer:
            return Profiles(
                why_none="the clients keep a part of the model, so our copy is not theirs"
            )
        found = {name: client.profile for name, client in self.clients.items() if client.profile}
        if found and reference and reference.profiler:
            pairs = {name: client.pairs for name, client in self.clients.items() if client.pairs}
            return Profiles(found, reference.profiler.prior, pairs=pairs)
        if reason := self.output_reader.why_no_profile:
            return Profiles(why_none=reason)
        if self.replies.self_scored:
            return Profiles(why_none="clients that score themselves send nothing of their labels")
        if reference and not reference.profiler:
            return Profiles(why_none="it needs the starting model's outputs; pass previous_weights")
        return Profiles()
