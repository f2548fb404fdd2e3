"""Load, run and score the models of one round, in parallel."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

from flwr_nmi.embedding.embedder import Snapshot
from flwr_nmi.embedding.runner import ModelRunner
from flwr_nmi.embedding.workers import Embed
from flwr_nmi.guard import Guard
from flwr_nmi.measuring.comparison import Measurement
from flwr_nmi.measuring.global_models import GlobalModel, LastGlobalModel
from flwr_nmi.measuring.reference import Reference
from flwr_nmi.metrics.arrays import CollapsedError
from flwr_nmi.records import ClientScore, Status, UnscorableError
from flwr_nmi.settings import Settings
from flwr_nmi.weights.norms import NEVER_SENT
from flwr_nmi.weights.reader import ModelWeights, WeightReader, Weights

Load = Callable[[], ModelWeights]

_NO_REFERENCE = "there is no sound model to compare with"


@dataclass(frozen=True)
class Scorer:
    """It holds nothing that changes from round to round."""

    reader: WeightReader
    runner: ModelRunner
    settings: Settings
    guard: Guard

    def score_payloads(
        self, fetches: Sequence[Callable[[], Weights]], start: GlobalModel, against: GlobalModel
    ) -> tuple[list[Measurement], Reference | None]:
        """Score payloads against a global model, each fetched only when a worker is free."""
        one_at_a_time = threading.Lock()  # neither a fetch nor load_fn need be thread-safe
        base = self.base_of(start, against)
        lacks_statistics = self.reader.batch_norms.lack_statistics(start.received | base.sent)

        def load(fetch: Callable[[], Weights]) -> ModelWeights:
            if self.reader.reads_deltas and start.weights is None:
                raise UnscorableError(Status.NOT_MEASURABLE, "a delta needs the starting model")
            with one_at_a_time:
                weights = self.reader.read(fetch(), base, delta=self.reader.reads_deltas)
                if lacks_statistics and self.reader.batch_norms.lack_statistics(weights.sent):
                    self.guard.warn_once(NEVER_SENT)
                return weights

        with self.runner.workers() as (pool, embed):
            reference = pool.submit(self._prepare_reference, embed, start, against)
            runs = (partial(_run, embed, partial(load, fetch), base) for fetch in fetches)
            # While one worker clusters the reference, the others run a few clients ahead.
            ahead = deque(pool.submit(run) for run in islice(runs, self.runner.head_start))
            early = (ahead.popleft().result for _ in range(len(ahead)))
            scores = list(pool.map(partial(self._score, reference), chain(early, runs)))
            return scores, reference.result()

    def base_of(self, start: GlobalModel, against: GlobalModel) -> ModelWeights:
        """What a client's payload is laid over."""
        return start.weights or against.weights or self.reader.template

    def score_weights(self, weights: ModelWeights, reference: Reference) -> Measurement:
        """Score one more model in a round whose reference is prepared."""
        prepared: Future[Reference | None] = Future()
        prepared.set_result(reference)
        with self.runner.workers() as (pool, embed):
            return pool.submit(self._score, prepared, partial(embed, weights)).result()

    def global_nmi(
        self,
        start: GlobalModel,
        aggregate: GlobalModel,
        reference: Reference | None,
        last: LastGlobalModel,
    ) -> float | None:
        """The aggregate against the model before it. This runs the aggregate, if nothing has."""

        def measure(embed: Embed) -> float | None:
            after, before = aggregate.run(embed), start.snapshot
            if reference is None or after is None or aggregate.problem:
                return None
            if before is None:
                return reference.nmi_to_clustering(last.clustering) if last.clustering else None
            return reference.nmi_to_model(before if reference.model is after else after)

        with self.runner.workers() as (pool, embed):
            return pool.submit(measure, embed).result()

    def _prepare_reference(
        self, embed: Embed, start: GlobalModel, against: GlobalModel
    ) -> Reference | None:
        """If the aggregate is broken, the starting model stands in: somebody broke it."""
        start.run(embed)
        for candidate in (against, start):
            if (model := candidate.run(embed)) and not candidate.problem:
                with candidate.noting_problems():
                    return Reference(model, start.snapshot, self.runner, self.settings)
        return None

    def _score(
        self, prepared: Future[Reference | None], run: Callable[[], Snapshot]
    ) -> Measurement:
        try:
            client = run()
            if prepared.exception() or (reference := prepared.result()) is None:
                raise UnscorableError(Status.NOT_MEASURABLE, _NO_REFERENCE)
            return reference.measure(client)
        except UnscorableError as error:
            score = ClientScore(error.status, error.reason)
        except CollapsedError as error:
            score = ClientScore(Status.COLLAPSED, str(error))
        except Exception as error:
            score = ClientScore(Status.FAILED, self.guard.handle("score a model", error))
        return Measurement(score)


def _run(embed: Embed, load: Load, base: ModelWeights) -> Snapshot:
    return embed(load(), base)
