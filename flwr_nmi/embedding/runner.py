"""Check the model and the data once, then run any weights over that data."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from flwr_nmi.embedding.calling import Call
from flwr_nmi.embedding.data import PublicData, read_public_data
from flwr_nmi.embedding.embedder import Embedder
from flwr_nmi.embedding.planning import plan_embedding
from flwr_nmi.embedding.workers import Embed, count_head_start, count_workers, worker_pool
from flwr_nmi.guard import logger
from flwr_nmi.settings import Settings, as_layer_names
from flwr_nmi.weights.tensors import tensors_of

_SAMPLES_A_CLUSTER = 2  # with fewer, clusters of one point agree whatever the model


class ModelRunner:
    """Owns the working copies of the model, and the frozen public data."""

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        layer: str | Sequence[str] | None,
        embed_fn: Call | None,
        settings: Settings,
    ) -> None:
        if embed_fn and layer is not None:
            raise ValueError("pass layer or embed_fn, not both: each says what to embed")
        seed, device = settings.clustering.random_state, settings.device
        public = read_public_data(data, settings.max_samples, seed)
        _check_enough(public, settings)
        layers = as_layer_names(layer)
        plan = plan_embedding(model, public, layers, embed_fn, settings.batch_size, device, seed)
        if public.samples < public.total:
            message = "NMI: using a seeded random sample of %d of the %d public rows (max_samples)"
            logger.info(message, public.samples, public.total)
        self.layers = [tap.name for tap in plan.taps]
        self.data = {name: getattr(public, name) for name in ("samples", "total", "fingerprint")}

        model_bytes = sum({id(t): t.nbytes for t in tensors_of(model).values()}.values())
        embedding_bytes = 4 * public.samples * sum(tap.width for tap in plan.taps)
        workers = count_workers(model_bytes) if device.type == "cpu" and plan.thread_safe else 1
        self._embedders = [Embedder(model, plan, device) for _ in range(workers)]
        self.head_start = count_head_start(model_bytes + embedding_bytes, workers)

    def workers(self) -> AbstractContextManager[tuple[ThreadPoolExecutor, Embed]]:
        """A pool of threads, and the function that runs a model inside it."""
        return worker_pool(self._embedders)


def _check_enough(public: PublicData, settings: Settings) -> None:
    clusters = settings.clustering.n_clusters
    if public.samples < _SAMPLES_A_CLUSTER * clusters:
        more = "raise max_samples" if public.samples < public.total else "pass more data"
        raise ValueError(
            f"{public.samples} samples are too few for n_clusters={clusters}, which needs "
            f"{_SAMPLES_A_CLUSTER * clusters}; {more} or lower n_clusters"
        )
