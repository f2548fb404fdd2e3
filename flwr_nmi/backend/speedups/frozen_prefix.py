"""Run the layers that the clients leave unchanged only once a round."""

import threading
from contextlib import suppress
from dataclasses import replace

from flwr_nmi.backend.payloads.weights import Tensors, same
from flwr_nmi.backend.public_data.feeds import Feed
from flwr_nmi.backend.running.passes import Embedder, Embedding, agree
from flwr_nmi.backend.speedups.activation_cache import ActivationCache, CacheMissError
from flwr_nmi.backend.speedups.execution_order import ExecutionOrder, Prefix
from flwr_nmi.runtime.guard import logger
from flwr_nmi.runtime.text import describe

_BYTES_FOR_ACTIVATIONS = 256 << 20
_MOST_PROOFS = 16


class PrefixCache:
    """Runs the first client with a frozen prefix in full, and replays that for the rest."""

    def __init__(self, execution: ExecutionOrder, trial: Feed, other: Feed) -> None:
        self._execution = execution
        self._trial = trial
        self._other = other
        self._proofs: dict[Prefix, list[bool] | None] = {}
        self._recordings: dict[Prefix, ActivationCache] = {}
        self._one_recorder = threading.Lock()

    def embed(self, embedder: Embedder, tensors: Tensors, base: Tensors) -> Embedding:
        """Run `tensors`, which were trained from `base`. That is kept, so it must not change."""
        order = self._execution.order
        count = self._execution.count_unchanged(tensors, base)
        prefix = self._execution.calls_within(count) if count < len(order) else ()
        if not prefix:
            return embedder.embed(tensors)
        frozen = {name: base[name] for name in order[: prefix[-1].used]}
        with self._one_recorder:
            recording = self._recordings.get(prefix)
            if recording and same(frozen, recording.weights):
                recording.weights = frozen  # the same objects are quicker to compare next time
            elif needed := self._prove(embedder, tensors, prefix):
                cache = ActivationCache(prefix, needed, _BYTES_FOR_ACTIVATIONS, frozen)
                return self._record(embedder, tensors, cache)
            else:
                recording = None
        if recording:
            try:
                return embedder.embed(tensors, recording.playing)
            except Exception as error:  # whatever it was, a full pass shows whether it is real
                _give_up(prefix, describe(error))
        return embedder.embed(tensors)

    def _record(self, embedder: Embedder, tensors: Tensors, cache: ActivationCache) -> Embedding:
        prefix = cache.calls
        frozen = cache.weights
        # Clients may freeze different layers. Keep the recordings whose frozen weights match these.
        self._recordings = {
            calls: other
            for calls, other in self._recordings.items()
            if calls != prefix and same(frozen, frozen | other.weights)
        }
        cache.room = min(each.room for each in (cache, *self._recordings.values()))
        try:
            embedding = embedder.embed(tensors, cache.recording)
        except CacheMissError as error:
            _give_up(prefix, describe(error))
            self._proofs[prefix] = None
            return embedder.embed(tensors)
        if not cache.feeds:
            _give_up(prefix, "its outputs take too much memory")
        self._recordings[prefix] = cache
        return embedding

    def _prove(self, embedder: Embedder, tensors: Tensors, prefix: Prefix) -> list[bool] | None:
        """Return which of the prefix's outputs are used later, or `None` if no replay works."""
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
