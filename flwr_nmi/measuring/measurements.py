"""All that a round measured, as the findings get it."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress

import numpy as np

from flwr_nmi.measuring.comparison import ClientMeasurement, Reference
from flwr_nmi.measuring.global_models import GlobalModel
from flwr_nmi.measuring.replies import Replies
from flwr_nmi.measuring.scorer import Scorer
from flwr_nmi.metrics.arrays import Floats, Mask
from flwr_nmi.metrics.pairs import OwnPairs
from flwr_nmi.metrics.profile import Profile
from flwr_nmi.metrics.weight_samples import WeightSample, norm
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.settings import Settings

_STARTS_KEPT = 5
_REPLIES_KEPT = 300
HARD_TRAINING = 3.0  # the largest factor by which a sound round, or a new model, grows the weights
_THINNED = 10  # one weight in so many is enough for a quartile


ENOUGH_TO_COMPARE = 300  # sampled weights that are not 0, for a cosine or a vote
AT_A_MODEL = 0.01  # of the gap between two starting models: a weight lies at the nearer one
NO_UPDATE = 1e-5  # of the weights: a mean update below this is only rounding
_FEW_VALUES = 0.05  # distinct values, over the weights: they are rounded


class SampledUpdates:
    """What the clients did to the starting model, at the sampled weights.

    `changes` has a row a client, and `shares` its weight in FedAvg's mean.
    """

    def __init__(
        self, start: WeightSample, replies: Mapping[str, WeightSample], sizes: Mapping[str, float]
    ) -> None:
        self.names = list(replies)
        self.samples = replies
        self._sizes = sizes
        self.start_sample = start
        self.start = start.values.astype(np.float64)
        self.changes = np.array([reply.values for reply in replies.values()], np.float64)
        self.changes -= self.start
        counts = np.array([sizes[name] for name in replies])
        counts = counts if counts.any() else np.ones(len(counts))
        self.shares = counts / counts.sum()

    def without(self, names: Container[str]) -> "SampledUpdates | None":
        kept = {name: sample for name, sample in self.samples.items() if name not in names}
        return SampledUpdates(self.start_sample, kept, self._sizes) if kept else None

    @cached_property
    def is_trained(self) -> Mask:
        """The weights that any client moved. Frozen ones would hide a fault."""
        farthest = np.maximum(self.changes.max(axis=0), -self.changes.min(axis=0))
        return np.asarray(farthest > NO_UPDATE * np.abs(self.start))

    @cached_property
    def grid(self) -> Floats:
        """The values that one client's weights take."""
        return np.unique(self.samples[self.names[0]].values).astype(np.float64)

    @property
    def are_rounded(self) -> bool:
        """Weights that take few values coincide by chance, so that proves nothing."""
        count = len(self.start)
        distinct = len(self.grid)
        return count >= ENOUGH_TO_COMPARE and distinct < _FEW_VALUES * count

    @cached_property
    def with_varied_steps(self) -> set[str]:
        """The clients whose weights moved by varied amounts, and so can show where they began.

        Rounding, or a single step of Adam, moves many weights by the same amount.
        """
        steps = np.sort(
            np.abs(self.changes[:, np.flatnonzero(self.is_trained)[::_THINNED]]), axis=1
        )
        if self.are_rounded or not steps.size:
            return set()
        low = steps[:, steps.shape[1] // 4]
        high = steps[:, 3 * steps.shape[1] // 4]
        return set(compress(self.names, low <= (1 - 2 * AT_A_MODEL) * high))

    @cached_property
    def norms(self) -> Floats:
        return np.asarray(np.sqrt(np.einsum("ij,ij->i", self.changes, self.changes)))

    @cached_property
    def mean_change(self) -> Floats:
        return np.asarray(self.shares @ self.changes)


@dataclass(frozen=True, eq=False)
class RecentWeights:
    """Samples of earlier models. The state holds no weights, so a restart builds them anew."""

    starts: Mapping[int, Floats] = field(default_factory=dict)  # the first round's and the latest
    replies: Mapping[str, Floats] = field(default_factory=dict)  # each client's last
    aggregate: Floats | None = None  # the last round's

    def after(
        self, number: int, updates: SampledUpdates | None, aggregate: WeightSample | None
    ) -> "RecentWeights":
        if updates is None:
            return replace(self, aggregate=None)
        first, *later = {**self.starts, number: updates.start_sample.values}.items()
        absent = [item for item in self.replies.items() if item[0] not in updates.samples]
        present = [(name, sample.values) for name, sample in updates.samples.items()]
        return RecentWeights(
            dict([first, *later[-_STARTS_KEPT:]]),
            dict([*absent, *present][-_REPLIES_KEPT:]),
            aggregate.values if aggregate else None,
        )

    @property
    def last_start(self) -> Floats | None:
        return self.starts[max(self.starts)] if self.starts else None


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
        if reason := self.scorer.backend.why_no_profile:
            return Profiles(why_none=reason)
        if self.replies.self_scored:
            return Profiles(why_none="clients that score themselves send nothing of their labels")
        if reference and not reference.profiler:
            return Profiles(why_none="it needs the starting model's outputs; pass previous_weights")
        return Profiles()
