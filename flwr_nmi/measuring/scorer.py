"""Check the model and the data once, then open a round whenever asked."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from flwr_nmi.embedding.calling import Call
from flwr_nmi.embedding.data import PublicData, read_public_data
from flwr_nmi.embedding.embedder import Embedder
from flwr_nmi.embedding.planning import plan_embedding
from flwr_nmi.embedding.workers import count_head_start, count_workers, worker_pool
from flwr_nmi.guard import Guard, logger
from flwr_nmi.measuring.round import Bench, Round
from flwr_nmi.settings import Reference, Settings, as_layer_names, check_callable
from flwr_nmi.text import describe
from flwr_nmi.weights.reader import LoadFn, WeightReader, Weights
from flwr_nmi.weights.tensors import clone_model

_SAMPLES_A_CLUSTER = 2  # with fewer, clusters of one point agree whatever the model


class Scorer:
    """Owns the model's copies and the frozen public data."""

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        layer: str | Sequence[str] | None,
        embed_fn: Call | None,
        load_fn: LoadFn | None,
        settings: Settings,
        guard: Guard,
    ) -> None:
        for name, function in (("embed_fn", embed_fn), ("load_fn", load_fn)):
            if function is not None:
                check_callable(name, function)
        if embed_fn and layer is not None:
            raise ValueError("pass layer or embed_fn, not both: each says what to embed")
        self._seed, device = settings.clustering.random_state, settings.device
        with torch.inference_mode(False):
            model = _private_copy(model)
            public = read_public_data(data, settings.max_samples, self._seed)
            _check_enough(public, settings)
            layers = as_layer_names(layer)
            plan = plan_embedding(
                model, public, layers, embed_fn, settings.batch_size, device, self._seed
            )
            self.reader = WeightReader(model, load_fn, allow_extras=settings.updates == "delta")
            size = sum(tensor.nbytes for tensor in self.reader.initial.values())
            workers = count_workers(size) if device.type == "cpu" and plan.thread_safe else 1
            self._embedders = [Embedder(model, plan, device) for _ in range(workers)]
        if public.samples < public.total:
            message = "NMI: using a seeded random sample of %d of the %d public rows (max_samples)"
            logger.info(message, public.samples, public.total)
        self.layers = [tap.name for tap in plan.taps]
        self.data = {name: getattr(public, name) for name in ("samples", "total", "fingerprint")}
        held = size + 4 * public.samples * sum(tap.width for tap in plan.taps)
        self._bench = Bench(
            self.reader,
            self.layers,
            settings,
            guard,
            count_head_start(held, workers),
        )

    @contextmanager
    def round(
        self, global_weights: Weights | None, previous_weights: Weights | None, reference: Reference
    ) -> Iterator[Round]:
        with worker_pool(self._embedders) as (pool, embed):
            yield Round(self._bench, pool, embed, global_weights, previous_weights, reference)


def _private_copy(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module instance, like Net(); got {model!r:.60}")
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise ValueError("model has lazy layers with no shape yet; run one batch through it first")
    try:
        return clone_model(model)
    except Exception as error:
        raise ValueError(
            f"{type(model).__name__} cannot be copied ({describe(error)}); "
            "pass a new instance that holds no open files, locks or connections"
        ) from error


def _check_enough(public: PublicData, settings: Settings) -> None:
    clusters = settings.clustering.n_clusters
    if public.samples < _SAMPLES_A_CLUSTER * clusters:
        more = "raise max_samples" if public.samples < public.total else "pass more data"
        raise ValueError(
            f"{public.samples} samples are too few for n_clusters={clusters}, which needs "
            f"{_SAMPLES_A_CLUSTER * clusters}; {more} or lower n_clusters"
        )
