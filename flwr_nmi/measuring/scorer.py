"""Load, run and score the models of one round, in parallel."""

import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import numpy as np

from flwr_nmi.backend.backend import Backend
from flwr_nmi.backend.payloads.batch_norms import NEVER_SENT
from flwr_nmi.backend.payloads.reader import Weights
from flwr_nmi.backend.payloads.weights import ModelWeights
from flwr_nmi.backend.running.passes import Snapshot
from flwr_nmi.backend.simulator import ClientSimulator
from flwr_nmi.backend.workers import Embed
from flwr_nmi.measuring.comparison import ClientMeasurement
from flwr_nmi.measuring.global_models import GlobalModel, LastGlobalModel
from flwr_nmi.measuring.reference import Reference
from flwr_nmi.metrics.arrays import CollapsedError, Floats
from flwr_nmi.records.reports import ClientScore
from flwr_nmi.records.statuses import Status, UnscorableError
from flwr_nmi.runtime.guard import Guard
from flwr_nmi.settings import Settings

_BYTES_KEPT = 8 << 20  # of all clients' outputs in a round, and as much of their partitions
_CLIENTS_TRIED = 2  # so that one broken or stalled client does not decide what is watched
_NO_REFERENCE = "there is no sound model to compare with"


@dataclass(frozen=True)
class Scorer:
    """Scores payloads. It holds nothing that changes from round to round."""

    backend: Backend
    settings: Settings
    guard: Guard
    simulator: ClientSimulator | None = None

    @property
    def why_not_in_the_background(self) -> str | None:
        if self.simulator:
            return "calibration runs the app's own train_fn"
        if not self.settings.clustering.is_anchored:
            return "scikit-learn's clustering sets thread limits"
        return self.backend.why_not_in_the_background

    def score_payloads(
        self,
        fetches: Sequence[Callable[[], Weights]],
        start: GlobalModel,
        against: GlobalModel,
        watches_outputs: bool | None = False,
    ) -> tuple[list[ClientMeasurement], Reference | None]:
        """Score payloads against a global model, each fetched only when a worker is free.

        If `watches_outputs` is `None`, they are watched where training leaves the layer as it is.
        """
        one_at_a_time = threading.Lock()  # neither a fetch nor load_fn need be thread-safe
        base = self.base_of(start, against)
        norms = self.backend.batch_norms
        lacks_statistics = norms.lack_statistics(start.received | base.sent)
        limit = _BYTES_KEPT // max(len(fetches), 1)

        def run(embed: Embed, fetch: Callable[[], Weights]) -> Snapshot:
            if self.backend.reads_deltas and start.weights is None:
                raise UnscorableError(Status.NOT_MEASURABLE, "a delta needs the starting model")
            with one_at_a_time:
                weights = self.backend.load_reply(fetch(), base)
                if lacks_statistics and norms.lack_statistics(weights.sent):
                    self.guard.warn_once(NEVER_SENT)
            return embed(weights, base)

        with self.backend.workers() as (pool, embed):
            runs = (partial(run, embed, fetch) for fetch in fetches)
            ahead: deque[Future[Snapshot]] = deque()
            if watches_outputs is None and self.backend.may_watch_outputs:
                before = pool.submit(start.run, embed)
                ahead.extend(map(pool.submit, islice(runs, _CLIENTS_TRIED)))
                watches_outputs = _only_the_head_trains(before.result(), ahead)
            prepare = partial(self._prepare_reference, embed, start, against, bool(watches_outputs))
            reference = pool.submit(prepare)
            # While one worker clusters the reference, the others run a few clients ahead.
            room = max(self.backend.head_start - len(ahead), 0)
            ahead.extend(map(pool.submit, islice(runs, room)))
            early = (ahead.popleft().result for _ in range(len(ahead)))
            scores = pool.map(
                lambda run: self._score(reference, run).within(limit), chain(early, runs)
            )
            # Results left in a worker's heap fragment it, which wastes about 1 MB a client.
            # Copying them in this thread lets the worker reuse that memory. Pickle is quickest.
            return [pickle.loads(pickle.dumps(score)) for score in scores], reference.result()

    def base_of(self, start: GlobalModel, against: GlobalModel) -> ModelWeights:
        """Return the weights that stand in for whatever a client's payload leaves out."""
        return start.weights or against.weights or self.backend.template

    def score_weights(self, weights: ModelWeights, reference: Reference) -> ClientMeasurement:
        """Score one more model in a round whose reference is prepared."""
        with self.backend.workers() as (pool, embed):
            prepared: Future[Reference | None] = pool.submit(lambda: reference)
            return pool.submit(self._score, prepared, partial(embed, weights)).result()

    def embed(self, payload: Weights, last: LastGlobalModel) -> Floats:
        """Run a whole model, and return its watched layer."""
        weights = self.backend.load(payload, last.weights or self.backend.template)
        with self.backend.workers() as (pool, embed):
            found = pool.submit(embed, weights).result().embedding
        layer = self.backend.outputs.as_layer(found) if last.watches_outputs else found.layers[0]
        return layer.copy()  # the speed-ups may keep the array for later passes

    def global_nmi(
        self,
        start: GlobalModel,
        aggregate: GlobalModel,
        reference: Reference | None,
        last: LastGlobalModel,
    ) -> float | None:
        """Return the NMI between the aggregate and the model before it.

        This runs the aggregate, if nothing has yet.
        """

        def measure(embed: Embed) -> float | None:
            after = aggregate.run(embed)
            before = start.snapshot
            if reference is None or after is None or aggregate.problem:
                return None
            if before is None:
                return reference.nmi_to_clustering(last.clustering) if last.clustering else None
            return reference.nmi_to_model(before if reference.model is after else after)

        with self.backend.workers() as (pool, embed):
            return pool.submit(measure, embed).result()

    def _prepare_reference(
        self, embed: Embed, start: GlobalModel, against: GlobalModel, watches_outputs: bool
    ) -> Reference | None:
        """Cluster the model that the clients are compared with.

        If the aggregate is broken, the starting model takes its place, to show which client broke
        it.
        """
        start.run(embed)
        for candidate in (against, start):
            if (model := candidate.run(embed)) and not candidate.problem:
                with candidate.noting_problems():
                    received = start.received | (start.weights or model.weights).sent
                    return Reference(model, start.snapshot, self.backend, watches_outputs, received)
        return None

    def _score(
        self, prepared: Future[Reference | None], run: Callable[[], Snapshot]
    ) -> ClientMeasurement:
        try:
            client = run()
            if prepared.exception() or (reference := prepared.result()) is None:
                raise UnscorableError(Status.NOT_MEASURABLE, _NO_REFERENCE)
            with reference.one_at_a_time:
                return reference.measure(client)
        except UnscorableError as error:
            score = ClientScore(error.status, error.reason)
        except CollapsedError as error:
            score = ClientScore(Status.COLLAPSED, str(error))
        except Exception as error:
            score = ClientScore(Status.FAILED, self.guard.handle("score a model", error))
        return ClientMeasurement(score)


def _only_the_head_trains(start: Snapshot | None, runs: Iterable[Future[Snapshot]]) -> bool:
    """Return whether any of these clients changed the outputs, and not the watched layer."""
    clients = [run.result().embedding for run in runs if not run.exception()]
    if start is None or (outputs := start.embedding.output) is None:
        return False
    return any(
        np.array_equal(client.layers[0], start.embedding.layers[0])
        and (client.output is not None and not np.array_equal(client.output, outputs))
        for client in clients
    )
