"""Threads that each own a copy of the model.

One model a thread, with single-threaded libraries, is much faster than one model on all
cores: torch's, OpenBLAS's and scikit-learn's thread pools otherwise compete for the cores.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Literal, Protocol

import torch
from threadpoolctl import ThreadpoolController

from flwr_nmi.backend.payloads.weights import ModelWeights
from flwr_nmi.backend.public_data.feeds import Feed
from flwr_nmi.backend.running.passes import CachingEmbedder, Embedder, Snapshot
from flwr_nmi.runtime.background import current_background

_MAX_WORKERS = 4
_BYTES_FOR_COPIES = 256 << 20
_MAX_WAITING = 4
_BYTES_FOR_WAITING = 16 << 20


class Embed(Protocol):
    def __call__(
        self,
        weights: ModelWeights,
        base: ModelWeights | None = None,
        feeds: list[Feed] | None = None,
    ) -> Snapshot:
        """Run `weights`, which were trained from `base`, on the public data or on `feeds`."""


def count_workers(model_bytes: int) -> int:
    affordable = _BYTES_FOR_COPIES // max(model_bytes, 1)
    return max(1, min(_MAX_WORKERS, torch.get_num_threads(), affordable))


def count_head_start(bytes_each: int, workers: int) -> int:
    """Return how many clients may wait, embedded, for the reference to be clustered."""
    return min(_MAX_WAITING, _BYTES_FOR_WAITING // bytes_each) if workers > 1 else 0


@contextmanager
def worker_pool(
    embedders: list[Embedder], prefix_cache: CachingEmbedder | None
) -> Iterator[tuple[ThreadPoolExecutor, Embed]]:
    """Give a pool, and the function that embeds inside it. Thread settings are put back."""
    threads = torch.get_num_threads()
    background = current_background()
    share = max(1, threads // len(embedders))
    idle = list(embedders)
    own = threading.local()

    def start_worker() -> None:
        own.embedder = idle.pop()
        limit_threads("openmp", share)  # for this thread alone
        if not background:  # this one holds for the whole process, and so for the app
            torch.set_num_threads(share)

    def embed(
        weights: ModelWeights, base: ModelWeights | None = None, feeds: list[Feed] | None = None
    ) -> Snapshot:
        if background:
            background.stop_if_cancelled()
        tensors = weights.tensors
        if not (base or feeds):
            return Snapshot(weights, own.embedder.embed_global_model(tensors))
        if prefix_cache and base and not feeds:
            return Snapshot(weights, prefix_cache.embed(own.embedder, tensors, base.tensors))
        return Snapshot(weights, own.embedder.embed(tensors, None, feeds))

    pool = ThreadPoolExecutor(len(embedders), "flwr-nmi", start_worker)
    with limit_threads("blas", 1):
        try:
            yield pool, embed
        finally:
            pool.shutdown(cancel_futures=True)
            if not background:
                torch.set_num_threads(threads)


def limit_threads(library: Literal["blas", "openmp"], count: int) -> AbstractContextManager[object]:
    """Limit a library's threads, which would otherwise spin on the workers' cores when idle.

    A background job sets no limit, as one for BLAS would hold for the app's own thread too.
    """
    torch.get_num_threads()  # a thread's first torch call resets its count, so make it now
    return nullcontext() if current_background() else _libraries(library).limit(limits=count)


@cache
def _libraries(kind: str) -> ThreadpoolController:
    return ThreadpoolController().select(user_api=kind)
