"""Load, embed and score the models of one round, in parallel."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

from flwr_nmi.embedding.workers import Embed
from flwr_nmi.guard import Guard
from flwr_nmi.measuring.yardstick import Snapshot, Yardstick
from flwr_nmi.metrics.arrays import CollapsedError
from flwr_nmi.records import ClientScore, Status, UnscorableError
from flwr_nmi.settings import Reference, Settings
from flwr_nmi.weights.reader import WeightReader, Weights
from flwr_nmi.weights.tensors import Tensors, distance, norm, same

_MISSING = {
    "aggregated": "the aggregation gave none",
    "previous": "it is unknown; pass previous_weights",
}


@dataclass
class Bench:
    """What every round works with. `latest` is the last sound global model."""

    reader: WeightReader
    layers: list[str]
    settings: Settings
    guard: Guard
    head_start: int
    latest: Snapshot | None = None


@dataclass(frozen=True)
class Globals:
    """The outcome for the round's global models. `problem` marks the round."""

    yardstick: Yardstick | None
    problem: UnscorableError | None
    nmi_to_previous: float | None


class Round:
    """One round in progress. Its global models are embedded while the first clients are."""

    def __init__(
        self,
        bench: Bench,
        pool: ThreadPoolExecutor,
        embed: Embed,
        global_weights: Weights | None,
        previous_weights: Weights | None,
        reference: Reference,
    ) -> None:
        self._bench, self._pool, self._embed = bench, pool, embed
        self._reader, self._delta = bench.reader, bench.settings.updates == "delta"
        self._one_payload_at_a_time = threading.Lock()
        self._problems: dict[Reference, UnscorableError] = {}
        self._reference = reference

        known = bench.latest.state if bench.latest else self._reader.initial
        self.start = self._read_global("previous", previous_weights, known)
        self.end = self._read_global("aggregated", global_weights, self.start or known)
        self._base = self.start or self.end or known
        self._globals = pool.submit(self._measure_globals)

    @property
    def globals(self) -> Globals:
        return self._globals.result()

    def score_payloads(self, fetches: Sequence[Callable[[], Weights]]) -> list[ClientScore]:
        """Score payloads, each fetched only when a worker is free for it."""
        loads = (partial(self._load, fetch) for fetch in fetches)
        # While one worker clusters the reference, the others embed a few clients ahead.
        ahead = deque(self._pool.submit(load) for load in islice(loads, self._bench.head_start))
        early = (ahead.popleft().result for _ in range(len(ahead)))
        return list(self._pool.map(self._score, chain(early, loads)))

    def score_state(self, state: Tensors) -> ClientScore:
        return self._pool.submit(self._score, partial(self._snapshot, state)).result()

    def as_sent(self, trained: Tensors) -> Tensors:
        """What the server would see of a model: only the tensors that this federation shares."""
        if self.start is None or self.end is None:
            return trained
        return {n: t if self.end[n] is t else trained[n] for n, t in self.start.items()}

    def _load(self, fetch: Callable[[], Weights]) -> Snapshot:
        if self._delta and self.start is None:
            raise UnscorableError(Status.NOT_MEASURABLE, "a delta needs the starting model")
        with self._one_payload_at_a_time:  # neither fetch nor load_fn need be thread-safe
            state = self._reader.read(fetch(), self._base, delta=self._delta)
        return self._snapshot(state)

    def _score(self, load: Callable[[], Snapshot]) -> ClientScore:
        try:
            client = load()
            if self._globals.exception() or (yardstick := self.globals.yardstick) is None:
                return ClientScore(Status.NOT_MEASURABLE, "there is no sound model to compare with")
            return yardstick.score(client)
        except UnscorableError as error:
            return ClientScore(error.status, error.reason)
        except CollapsedError as error:
            return ClientScore(Status.COLLAPSED, str(error))
        except Exception as error:
            return ClientScore(Status.FAILED, self._bench.guard.handle("score a model", error))

    def _snapshot(self, state: Tensors) -> Snapshot:
        return Snapshot(state, self._embed(state))

    def _read_global(
        self, which: Reference, weights: Weights | None, base: Tensors
    ) -> Tensors | None:
        with self._noting(which):
            if weights is None:
                raise UnscorableError(Status.FAILED, _MISSING[which])
            state = self._reader.read(weights, base)
            if which == "aggregated" and self._delta and self.start:
                # Some strategies return the mean delta, and leave the adding to the server.
                sent = [n for n in self._reader.parameters if state[n] is not base[n]]
                if norm(state, sent) < distance(state, base, sent):
                    state = self._reader.read(weights, base, delta=True)
            # It is kept for the next round, and the caller may train on in place.
            return {name: t if t is base[name] else t.clone() for name, t in state.items()}
        return None

    def _measure_globals(self) -> Globals:
        bench, models = self._bench, {}
        states: dict[Reference, Tensors | None] = {"previous": self.start, "aggregated": self.end}
        for which, state in states.items():
            if state is not None:
                with self._noting(which):
                    known = bench.latest and same(state, bench.latest.state)
                    models[which] = bench.latest if known else self._snapshot(state)
        start, end = models.get("previous"), models.get("aggregated")
        before, bench.latest = start or bench.latest, end or start or bench.latest

        yardstick = None
        if reference := models.get(self._reference):
            with self._noting(self._reference):
                yardstick = Yardstick(
                    reference, start, bench.layers, self._reader.parameters, bench.settings
                )
        problem = self._problems.get("aggregated") or self._problems.get(self._reference)
        if self._delta:
            problem = problem or self._problems.get("previous")
        nmi = yardstick.nmi(end, before) if yardstick and end and before else None
        return Globals(yardstick, problem, nmi)

    @contextmanager
    def _noting(self, which: Reference) -> Iterator[None]:
        try:
            yield
        except (UnscorableError, CollapsedError) as error:
            model = "global" if which == "aggregated" else "starting"
            status = error.status if isinstance(error, UnscorableError) else Status.COLLAPSED
            self._problems[which] = UnscorableError(status, f"{model} model: {error}")
