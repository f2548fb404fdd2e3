"""A round's updates, and the last few rounds' models, as samples of their weights."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.weight_samples import WeightSample

_STARTS_KEPT, _REPLIES_KEPT = 5, 300


class SampledUpdates:
    """What the clients did to the starting model, at the sampled weights.

    Attributes
    ----------
    names : the clients whose weights were read
    start : array of shape (n_weights,)
    replies, changes : arrays of shape (n_clients, n_weights)
    shares : each client's weight in FedAvg's mean
    """

    def __init__(
        self, start: WeightSample, replies: Mapping[str, WeightSample], sizes: Mapping[str, float]
    ) -> None:
        self.names, self.samples, self.start_sample = list(replies), replies, start
        self._sizes = sizes
        self.start = start.values.astype(np.float64)
        self.replies = np.array([reply.values for reply in replies.values()], np.float64)
        self.changes = self.replies - self.start
        counts = np.array([sizes[name] for name in replies])
        self.shares = (
            counts / counts.sum() if counts.any() else np.full(len(counts), 1 / len(counts))
        )

    def without(self, names: Container[str]) -> "SampledUpdates | None":
        kept = {name: sample for name, sample in self.samples.items() if name not in names}
        return SampledUpdates(self.start_sample, kept, self._sizes) if kept else None

    @cached_property
    def norms(self) -> Floats:
        norms: Floats = np.linalg.norm(self.changes, axis=1)
        return norms

    @cached_property
    def mean_change(self) -> Floats:
        mean: Floats = self.shares @ self.changes
        return mean


@dataclass(frozen=True, eq=False)
class RecentWeights:
    """They are never saved, as the state holds no weights. After a restart they build up anew.

    Parameters
    ----------
    starts : mapping of round to the model that it started from
        The first round's, and the last few.
    replies : mapping of name to that client's last reply
    aggregate : the last round's
    """

    starts: Mapping[int, Floats] = field(default_factory=dict)
    replies: Mapping[str, Floats] = field(default_factory=dict)
    aggregate: Floats | None = None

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
