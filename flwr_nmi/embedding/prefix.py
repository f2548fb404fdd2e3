"""Run a frozen prefix once a round, however many clients share it."""

import threading
from contextlib import suppress
from dataclasses import dataclass, replace

from flwr_nmi.embedding.embedder import Embedder, Embedding, agree
from flwr_nmi.embedding.feeds import Feed
from flwr_nmi.embedding.schedule import Schedule, Span
from flwr_nmi.embedding.tape import OffTapeError, Tape
from flwr_nmi.guard import logger
from flwr_nmi.text import describe
from flwr_nmi.weights.tensors import Tensors, same

_BYTES_FOR_ACTIVATIONS = 256 << 20
_MOST_PROOFS = 16

Cut = tuple[Span, ...]


@dataclass(frozen=True)
class _Recording:
    weights: Tensors
    tape: Tape


class Prefixes:
    """The first client with a prefix is run in full, and recorded for the others."""

    def __init__(self, schedule: Schedule, trial: Feed, other: Feed) -> None:
        self._schedule, self._trial, self._other = schedule, trial, other
        self._proofs: dict[Cut, list[bool] | None] = {}
        self._recordings: dict[Cut, _Recording] = {}
        self._one_recorder = threading.Lock()

    def embed(self, embedder: Embedder, tensors: Tensors, base: Tensors) -> Embedding:
        """`base` is what `tensors` were trained from. It is kept, so it must not change."""
        order, count = self._schedule.order, self._schedule.count_unchanged(tensors, base)
        cut = self._schedule.settled_by(count) if count < len(order) else ()
        if not cut:
            return embedder.embed(tensors)
        frozen = {name: base[name] for name in order[: cut[-1].used]}
        with self._one_recorder:
            recording = self._recordings.get(cut)
            if recording and same(frozen, recording.weights):
                self._recordings[cut] = replace(recording, weights=frozen)  # quicker next time
            elif needed := self._prove(embedder, tensors, cut):
                return self._record(embedder, tensors, cut, needed, frozen)
            else:
                recording = None
        if recording:
            try:
                return embedder.embed(tensors, recording.tape.playing)
            except Exception as error:  # whatever it was, a full pass shows whether it is real
                _give_up(cut, describe(error))
        return embedder.embed(tensors)

    def _record(
        self, embedder: Embedder, tensors: Tensors, cut: Cut, needed: list[bool], frozen: Tensors
    ) -> Embedding:
        # Clients may freeze different shares of one model. Another model's tapes are of no use.
        others = ((c, r) for c, r in self._recordings.items() if c != cut)
        self._recordings = {c: r for c, r in others if same(frozen, frozen | r.weights)}
        room = min([_BYTES_FOR_ACTIVATIONS, *(r.tape.room for r in self._recordings.values())])
        tape = Tape(cut, needed, room)
        try:
            embedding = embedder.embed(tensors, tape.recording)
        except OffTapeError as error:
            _give_up(cut, describe(error))
            self._proofs[cut] = None
            return embedder.embed(tensors)
        if not tape.feeds:
            _give_up(cut, "its outputs take too much memory")
        self._recordings[cut] = _Recording(frozen, tape)
        return embedding

    def _prove(self, embedder: Embedder, tensors: Tensors, cut: Cut) -> list[bool] | None:
        """Which of the cut's outputs cross it, or `None` if anything else does."""
        if cut not in self._proofs and len(self._proofs) < _MOST_PROOFS:
            try:
                self._proofs[cut] = self._find_needed(embedder, tensors, cut)
            except Exception as error:  # these weights may be broken, and the next ones sound
                _give_up(cut, describe(error))
        return self._proofs.get(cut)

    def _find_needed(self, embedder: Embedder, tensors: Tensors, cut: Cut) -> list[bool] | None:
        tape = Tape(cut, [True] * len(cut), _BYTES_FOR_ACTIVATIONS)
        expected = embedder.embed(tensors, tape.recording, [self._trial])
        embedder.embed({}, feeds=[self._other])  # whatever a module keeps on the side is now wrong

        def is_enough(needed: list[bool]) -> bool:
            with suppress(Exception):
                played = embedder.embed({}, replace(tape, needed=needed).playing, [self._trial])
                return agree(played, expected)
            return False

        needed = [True] * len(cut)
        if not (tape.feeds and is_enough(needed)):
            _give_up(cut, "a replay changes the result")
            return None
        for place in range(len(cut)):
            needed[place] = not is_enough([*needed[:place], False, *needed[place + 1 :]])
        return needed


def _give_up(cut: Cut, reason: str) -> None:
    logger.debug('NMI: the frozen prefix up to "%s" is run in full: %s.', cut[-1].name, reason)
