"""A round's two global models: the one that it starts from, and the aggregate."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

from flwr_nmi.backend.backend import Backend
from flwr_nmi.backend.payloads.reader import Weights
from flwr_nmi.backend.payloads.weights import ModelWeights
from flwr_nmi.backend.running.passes import Snapshot
from flwr_nmi.backend.workers import Embed, limit_threads
from flwr_nmi.metrics.arrays import CollapsedError, Floats
from flwr_nmi.metrics.representations import SavedClustering
from flwr_nmi.records.statuses import Status, UnscorableError


@dataclass(frozen=True)
class SavedGlobalModel:
    """What the state holds of the last sound global model.

    `inherited` tensors arrived in an earlier round only, such as a frozen body that was sent once.
    """

    clustering: SavedClustering | None = None  # for `global_nmi` without `previous_weights`
    inherited: Mapping[str, str] = field(default_factory=dict)  # their checksums, by name
    watches_outputs: bool = False  # in place of the default layer, which did not change


@dataclass(frozen=True)
class LastGlobalModel(SavedGlobalModel):
    """The last sound global model.

    Its `snapshot` holds the inherited tensors, and spares a forward pass. It is never saved.
    """

    snapshot: Snapshot | None = None

    @property
    def weights(self) -> ModelWeights | None:
        """Its weights, which stand in for the tensors that a global payload leaves out."""
        return self.snapshot.weights if self.snapshot else None


class GlobalModel:
    """A global model, which is run once, when first needed. `problem` says if it is broken."""

    def __init__(
        self, role: Literal["starting", "global"], last: LastGlobalModel | None = None
    ) -> None:
        self._role = role
        self._last = last or LastGlobalModel()
        self.weights: ModelWeights | None = None
        self.snapshot: Snapshot | None = None
        self.problem: UnscorableError | None = None

    @property
    def received(self) -> frozenset[str]:
        """The tensors that came with a global model in an earlier round."""
        last = self._last
        return frozenset(last.inherited) | (last.snapshot.weights.sent if last.snapshot else set())

    @property
    def output(self) -> Floats | None:
        """Its predictions, once it has been run."""
        return self.snapshot.embedding.output if self.snapshot else None

    def run(self, embed: Embed) -> Snapshot | None:
        if self.weights and not self.snapshot and not self.problem:
            known = self._last.snapshot
            with self.noting_problems():
                if known and self.weights.equals(known.weights):
                    self.snapshot = Snapshot(self.weights, known.embedding)
                else:
                    self.snapshot = embed(self.weights)
        return self.snapshot

    @contextmanager
    def noting_problems(self) -> Iterator[None]:
        """Keep an error that makes this model unusable as its `problem`."""
        try:
            yield
        except UnscorableError as error:
            self.problem = UnscorableError(error.status, f"{self._role} model: {error}")
        except CollapsedError as error:
            self.problem = UnscorableError(Status.COLLAPSED, f"{self._role} model: {error}")
            if self._role == "starting" and self.weights and not self.weights.norm():
                reason = "the starting model is all zeros, as linear models often are at first"
                self.problem = UnscorableError(Status.NOT_MEASURABLE, reason)


def read_start(backend: Backend, payload: Weights | None, last: LastGlobalModel) -> GlobalModel:
    """Read the model that the clients started from. If it is broken, it has a `problem`."""
    model = GlobalModel("starting", last)
    with model.noting_problems(), limit_threads("openmp", 1):
        if payload is None:
            raise UnscorableError(Status.FAILED, "it is unknown; pass previous_weights")
        base = last.weights or backend.template
        weights = backend.load(payload, base)
        _check_nothing_is_lost(weights, last)
        model.weights = weights.copy(base)
    return model


def read_aggregate(
    backend: Backend, payload: Weights | None, start: GlobalModel, last: LastGlobalModel
) -> GlobalModel:
    """Read the model after aggregation. If it is broken, it has a `problem`."""
    model = GlobalModel("global", last)
    with model.noting_problems(), limit_threads("openmp", 1):
        if payload is None:
            raise UnscorableError(Status.FAILED, "the aggregation gave none")
        base = start.weights or last.weights or backend.template
        weights = backend.load(payload, base)
        if start.weights is None:
            _check_nothing_is_lost(weights, last)
        elif backend.reads_deltas and _is_mean_delta(weights, base):
            weights = backend.load(payload, base, delta=True)
        model.weights = weights.copy(base)
    return model


def remember(
    last: LastGlobalModel,
    start: GlobalModel,
    aggregate: GlobalModel,
    clustering: SavedClustering | None,
) -> LastGlobalModel:
    """Bring `last` up to date with a finished round. `clustering` is the aggregate's."""
    latest = aggregate.snapshot or start.snapshot
    if latest is None:
        return last
    received = start.received | (start.snapshot.weights.sent if start.snapshot else set())
    names = sorted(received - latest.weights.sent)
    inherited = {name: latest.weights.checksum(name) for name in names}
    return replace(last, clustering=clustering, inherited=inherited, snapshot=latest)


def _is_mean_delta(aggregate: ModelWeights, start: ModelWeights) -> bool:
    """Return whether the strategy gave the mean delta, and left the adding to the server."""
    sent = [name for name in aggregate.parameters if name in aggregate.sent]
    return aggregate.norm(sent) < aggregate.distance(start, sent)


def _check_nothing_is_lost(weights: ModelWeights, last: LastGlobalModel) -> None:
    """Refuse weights that lack a tensor which was last sent before a restart.

    Such a tensor is lost, unless the app's model holds it.
    """
    if last.snapshot is not None:
        return
    for name, expected in last.inherited.items():
        if name not in weights.sent and weights.checksum(name) != expected:
            raise UnscorableError(
                Status.NOT_MEASURABLE,
                f'"{name}" was last sent before the monitor was restored; '
                "give DriftMonitor a model that holds it",
            )
