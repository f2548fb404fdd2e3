"""Run a frozen prefix once a round, however many clients share it."""

import threading
from contextlib import suppress
from dataclasses import dataclass, replace

from flwr_nmi.embedding.embedder import Embedder, Embedding, agree
from flwr_nmi.embedding.feeds import Feed
from flwr_nmi.embedding.schedule import ExecutionOrder, ModuleCall
from flwr_nmi.embedding.tape import ActivationCache, CacheMissError
from flwr_nmi.guard import logger
from flwr_nmi.text import describe
from flwr_nmi.weights.tensors import Tensors, same

_BYTES_FOR_ACTIVATIONS = 256 << 20
_MOST_PROOFS = 16

Prefix = tuple[ModuleCall, ...]


@dataclass(frozen=True)
class _Recording:
    weights: Tensors
    cache: ActivationCache


class PrefixCache:
    """The first client with a frozen prefix is run in full, and its activations serve the rest."""

    def __init__(self, schedule: ExecutionOrder, trial: Feed, other: Feed) -> None:
        self._schedule, self._trial, self._other = schedule, trial, other
        self._proofs: dict[Prefix, list[bool] | None] = {}
        self._recordings: dict[Prefix, _Recording] = {}
        self._one_recorder = threading.Lock()

    def embed(self, embedder: Embedder, tensors: Tensors, base: Tensors) -> Embedding:
        """`base` is what `tensors` were trained from. It is kept, so it must not change."""
        order, count = self._schedule.order, self._schedule.count_unchanged(tensors, base)
        prefix = self._schedule.calls_within(count) if count < len(order) else ()
        if not prefix:
            return embedder.embed(tensors)
        frozen = {name: base[name] for name in order[: prefix[-1].used]}
        with self._one_recorder:
            recording = self._recordings.get(prefix)
            if recording and same(frozen, recording.weights):
                self._recordings[prefix] = replace(recording, weights=frozen)  # quicker next time
            elif needed := self._prove(embedder, tensors, prefix):
                return self._record(embedder, tensors, prefix, needed, frozen)
            else:
                recording = None
        if recording:
            try:
                return embedder.embed(tensors, recording.cache.playing)
            except Exception as error:  # whatever it was, a full pass shows whether it is real
                _give_up(prefix, describe(error))
        return embedder.embed(tensors)

    def _record(
        self,
        embedder: Embedder,
        tensors: Tensors,
        prefix: Prefix,
        needed: list[bool],
        frozen: Tensors,
    ) -> Embedding:
        # Clients may to_plain different shares of one model. Another model's tapes are of no use.
        others = ((c, r) for c, r in self._recordings.items() if c != prefix)
        self._recordings = {c: r for c, r in others if same(frozen, frozen | r.weights)}
        room = min([_BYTES_FOR_ACTIVATIONS, *(r.cache.room for r in self._recordings.values())])
        cache = ActivationCache(prefix, needed, room)
        try:
            embedding = embedder.embed(tensors, cache.recording)
        except CacheMissError as error:
            _give_up(prefix, describe(error))
            self._proofs[prefix] = None
            return embedder.embed(tensors)
        if not cache.feeds:
            _give_up(prefix, "its outputs take too much memory")
        self._recordings[prefix] = _Recording(frozen, cache)
        return embedding

    def _prove(self, embedder: Embedder, tensors: Tensors, prefix: Prefix) -> list[bool] | None:
        """Which of the prefix's outputs later layers use, or `None` if it cannot be replayed."""
        if prefix not in self._proofs and len(self._proofs) < _MOST_PROOFS:
            try:
                self._proofs[prefix] = self._find_needed(embedder, tensors, prefix)
            except Exception as error:  # these weights may be broken, and the next ones sound
                _give_up(prefix, describe(error))
        return self._proofs.get(prefix)

    def _find_needed(
        self, embedder: Embedder, tensors: Tensors, prefix: Prefix
    ) -> list[bool] | None:
        cache = ActivationCache(prefix, [True] * len(prefix), _BYTES_FOR_ACTIVATIONS)
        expected = embedder.embed(tensors, cache.recording, [self._trial])
        embedder.embed({}, feeds=[self._other])  # overwrites what a module stores on itself

        def is_enough(needed: list[bool]) -> bool:
            with suppress(Exception):
                played = embedder.embed({}, replace(cache, needed=needed).playing, [self._trial])
                return agree(played, expected)
            return False

        needed = [True] * len(prefix)
        if not (cache.feeds and is_enough(needed)):
            _give_up(prefix, "a replay changes the result")
            return None
        for place in range(len(prefix)):
            needed[place] = not is_enough([*needed[:place], False, *needed[place + 1 :]])
        return needed


def _give_up(prefix: Prefix, reason: str) -> None:
    logger.debug('NMI: the frozen prefix up to "%s" is run in full: %s.', prefix[-1].name, reason)
