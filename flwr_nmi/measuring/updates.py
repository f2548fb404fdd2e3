"""The clients' updates and the last few models, each at the same few thousand weights."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress

import numpy as np

from flwr_nmi.metrics.arrays import Floats, Mask
from flwr_nmi.metrics.weight_samples import WeightSample

_STARTS_KEPT = 5
_REPLIES_KEPT = 300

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
        """Which weights any client moved. Frozen ones would hide a fault."""
        farthest = np.maximum(self.changes.max(axis=0), -self.changes.min(axis=0))
        return np.asarray(farthest > NO_UPDATE * np.abs(self.start))

    @cached_property
    def grid(self) -> Floats:
        """The values that one client's weights take."""
        return np.unique(self.samples[self.names[0]].values).astype(np.float64)

    @property
    def are_rounded(self) -> bool:
        """Whether the weights take so few values that they coincide by chance."""
        count = len(self.start)
        distinct = len(self.grid)
        return count >= ENOUGH_TO_COMPARE and distinct < _FEW_VALUES * count

    @cached_property
    def with_varied_steps(self) -> set[str]:
        """The clients whose weights moved by varied amounts, and so can show where they began.

        Rounding, or a single step of Adam, moves many weights by the same amount.
        """
        places = np.flatnonzero(self.is_trained)[::_THINNED]
        steps = np.sort(np.abs(self.changes[:, places]), axis=1)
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
