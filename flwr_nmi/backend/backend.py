"""The few calls through which the rest of the package reaches torch: load, run and compare."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from flwr_nmi.backend.frameworks.adapting import as_module
from flwr_nmi.backend.frameworks.function_model import FunctionModel, facts_of
from flwr_nmi.backend.frameworks.known_model import KnownModel
from flwr_nmi.backend.output_reader import OutputReader
from flwr_nmi.backend.payloads.copies import architecture_of, private_copy
from flwr_nmi.backend.payloads.reader import LoadFn, WeightReader, Weights
from flwr_nmi.backend.payloads.sampling import WeightSampler
from flwr_nmi.backend.payloads.weights import ModelWeights, tensors_of
from flwr_nmi.backend.probing.planning import ProbeOptions, plan_embedding
from flwr_nmi.backend.probing.readout import describe_readout
from flwr_nmi.backend.probing.truth import read_truth
from flwr_nmi.backend.public_data.batches import Batch
from flwr_nmi.backend.public_data.feeds import rescaled_feeds
from flwr_nmi.backend.public_data.reading import PublicData, read_public_data
from flwr_nmi.backend.running.passes import CachingEmbedder, Embedder
from flwr_nmi.backend.running.plan import OUTPUT
from flwr_nmi.backend.workers import Embed, count_head_start, count_workers, worker_pool
from flwr_nmi.metrics.outputs import Grade
from flwr_nmi.records.statuses import UnscorableError
from flwr_nmi.runtime.eager import running_eagerly
from flwr_nmi.runtime.guard import logger
from flwr_nmi.settings import Settings, as_class_names

_SAMPLES_A_CLUSTER = 2  # with fewer, clusters of one point agree whatever the model

Workers = tuple[list[Embedder], CachingEmbedder | None]


class Backend:
    """Owns the working copies of the model and the frozen public data, and checks both at once.

    `load` turns a payload into weights, which know their distance from others. `workers` runs
    them, and gives arrays. `outputs` reads the predictions among those.
    """

    _embedders: Workers | None

    def __init__(
        self,
        model: Any,
        data: Any,
        options: ProbeOptions,
        load_fn: LoadFn | None,
        settings: Settings,
    ) -> None:
        self.settings = settings
        seed = settings.clustering.random_state
        with torch.inference_mode(False):
            public = read_public_data(data, settings.max_samples, seed, options.has_function)
            model = as_module(model, public.blocks[0])
            self._model = private_copy(model)  # `nmi_mod` sends it to clients without a GPU
            self._device = _find_device(settings.device)
            self.app_device = next((p.device for p in model.parameters()), self._device)
            self.reads_deltas = settings.updates == "delta"
            self.reader = WeightReader(self._model, load_fn, self.reads_deltas)
            try:
                self._prepare(public, options)
            except ValueError:
                with suppress(Exception):  # the function itself may be what failed
                    self._hand_back(self.template, public.blocks[0])
                raise
            self.hand_back(self.template)
        self.layer_order = self._order_layers()
        self.architecture = architecture_of(self._model)
        self.batch_norms = self.reader.batch_norms
        self.sample = WeightSampler(self.template, self.batch_norms.names, self._known_order)

    @property
    def template(self) -> ModelWeights:
        """The weights of the model that the monitor was given."""
        return self.reader.template

    def load(self, payload: Weights, onto: ModelWeights, delta: bool = False) -> ModelWeights:
        """Return `onto` with the payload laid over it or added to it, as `WeightReader` does."""
        return self.reader.read(payload, onto, delta=delta)

    def load_reply(self, payload: Weights, onto: ModelWeights) -> ModelWeights:
        """Load a client's payload, as a delta if the clients send those."""
        return self.load(payload, onto, self.reads_deltas)

    def describe(self) -> dict[str, Any]:
        """Return what was chosen, for the log's header and the start-up lines."""
        readout = self._plan.readout
        return {
            "model": facts_of(self._model).name,
            "layers": list(self.layers),
            "call": str(self._model if isinstance(self._model, FunctionModel) else self._plan.call),
            "output": readout and describe_readout(readout, self._plan.call),
            "task": self.outputs.task,
            "speedups": list(self._plan.speedups),
            "task_is_assumed": bool(readout and readout.is_assumed),
        }

    def find_local_layer(self, sent: Collection[str], received: Collection[str] = ()) -> str | None:
        """Return a trainable layer that is never exchanged, as under FedBN and FedPer."""
        return self.reader.find_local_layer({*sent, *received}, self.parameter_order)

    @property
    def why_not_in_the_background(self) -> str | None:
        """What a pass changes for the whole process, or may share with the app's own thread."""
        is_function = isinstance(self._model, FunctionModel)
        reasons = {
            "the model has compiled parts": self._plan.is_compiled,
            "the model draws random numbers": self._plan.is_random,
            "a model that is not PyTorch's may share its state with the app": is_function,
            "load_fn may draw random numbers": self.reader.has_load_fn,
        }
        return next((reason for reason, applies in reasons.items() if applies), None)

    def eagerly(self) -> AbstractContextManager[None]:
        """Return a context that keeps a compiled model's copy from using the compiler.

        That affects other threads, so it does nothing for any other model.
        """
        return running_eagerly() if self._plan.is_compiled else nullcontext()

    @contextmanager
    def workers(self) -> Iterator[tuple[ThreadPoolExecutor, Embed]]:
        """Give a pool of threads, and the function that runs a model inside it."""
        self._embedders = self._embedders or self._build_workers()
        with self.eagerly(), worker_pool(*self._embedders) as workers:
            yield workers

    def grade_rescaled(self, weights: ModelWeights) -> dict[str, Grade]:
        """Return the model's grade on each usual scaling of the public inputs.

        Each takes a pass.
        """
        grades = {}
        with self.workers() as (pool, embed):
            for name, feeds in rescaled_feeds(self._plan.feeds):
                with suppress(UnscorableError):
                    output = pool.submit(embed, weights, None, feeds).result().embedding.output
                    grades[name] = self.outputs.grade(output)
        return {name: grade for name, grade in grades.items() if grade}

    def __getstate__(self) -> dict[str, Any]:
        """Leave the working copies out: making them anew is far cheaper than sending them."""
        return vars(self) | {"_embedders": None}

    def hand_back(self, weights: ModelWeights) -> None:
        """Leave `weights` in the app's own model, if a function loads what it runs into that."""
        self._hand_back(weights, self._plan.feeds[0].batch)

    def _hand_back(self, weights: ModelWeights, data: Batch) -> None:
        if isinstance(self._model, FunctionModel):
            self._model.hand_back(weights.tensors, data)

    @property
    def is_opaque(self) -> bool:
        """Whether the model is a bare function, which does not say what its arrays are."""
        return isinstance(self._model, FunctionModel) and not self._known_order

    @property
    def unchecked(self) -> str | None:
        """Which checks need to know more of the model than is known."""
        if not self.is_opaque:
            return None
        blank = "" if self.entry_layer else "blank inputs and "
        return (
            f"{blank}BatchNorm's statistics cannot be checked, since a FunctionModel does not say "
            "what its arrays are"
        )

    @property
    def _known_order(self) -> Sequence[str]:
        """The parameters as a pass uses them. The order of a function's arrays means nothing."""
        if isinstance(self._model, FunctionModel):
            return self._model.facts.order
        return self.parameter_order

    def _order_layers(self) -> list[list[str]]:
        """Return the weight matrices in a pass's order, together where that is unknown."""
        template = self.template
        matrices = [name for name in template.parameters if template.tensors[name].ndim > 1]
        if self._known_order or not self.entry_layer:
            return [[name] for name in self._known_order if name in matrices]
        first = self.entry_layer.matrix
        return [[first], [name for name in matrices if name != first]]

    def _prepare(self, public: PublicData, options: ProbeOptions) -> None:
        """Probe the model, and keep what that settles."""
        model = self._model
        if isinstance(model, FunctionModel):
            options = _options_for_a_function(model, options)
            model.check(public.blocks[0])
        if not public.are_loader_batches:  # a loader's rows are known only once the model has run
            _check_enough(public.samples, public, self.settings)
        seed = self.settings.clustering.random_state
        plan = plan_embedding(model, public, options, self._device, seed)
        self._plan = plan
        self.parameter_order = plan.parameter_order
        self.entry_layer = plan.entry_layer
        self._count_samples(public)
        self._name_layers(options)
        self._read_labels()
        self._size_workers(options)

    def _count_samples(self, public: PublicData) -> None:
        samples = self._plan.samples
        _check_enough(samples, public, self.settings)
        total = samples
        if public.is_a_sample:
            total = max(public.total, samples)
            message = "NMI: using a seeded random sample of %d of the %d public rows (max_samples)"
            logger.info(message, samples, total)
        self.data = {"samples": samples, "total": total, "fingerprint": public.fingerprint}

    def _name_layers(self, options: ProbeOptions) -> None:
        """Name the watched layers, and settle whether the outputs may take their place."""
        self.layers = [tap.name for tap in self._plan.taps]
        is_users_choice = bool(options.layers or options.embed_fn)
        if isinstance(self._model, KnownModel) and options.embed_fn:  # that `embed_fn` is ours
            self.layers = ["input of the last layer"]
            is_users_choice = False
        readout = self._plan.readout
        self.may_watch_outputs = not is_users_choice and readout is not None and readout.units == 1

    def _read_labels(self) -> None:
        """Read the public labels, which name the classes unless the user has."""
        settings = self.settings
        readout = self._plan.readout
        truth = None if settings.stand_in else read_truth(readout, self._plan.feeds)
        self.outputs = OutputReader(self._plan, truth)
        _check_class_names(settings.class_names, self.outputs.classes)
        if readout and readout.coding.classes and not settings.class_names:
            self.settings = replace(settings, class_names=as_class_names(readout.coding.classes))

    def _size_workers(self, options: ProbeOptions) -> None:
        """Settle how many models run at once, and how many may wait for the reference."""
        plan = self._plan
        model_bytes = sum({id(t): t.nbytes for t in tensors_of(self._model).values()}.values())
        # The user's functions may share a tokenizer or a hook's output between models.
        is_thread_safe = not (plan.is_random or options.has_function)
        self._workers = 1
        if self._device.type == "cpu" and is_thread_safe:
            self._workers = count_workers(model_bytes)
        self._embedders = self._build_workers()
        self.head_start = count_head_start(model_bytes + plan.embedding_bytes, self._workers)

    def _build_workers(self) -> Workers:
        plan = self._plan
        with torch.inference_mode(False):
            embedders = [Embedder(self._model, plan, self._device) for _ in range(self._workers)]
        return embedders, plan.new_prefix_cache() if plan.new_prefix_cache else None


def _options_for_a_function(model: FunctionModel, options: ProbeOptions) -> ProbeOptions:
    if options.has_function or set(options.layers) - {OUTPUT}:
        raise ValueError(
            f"layer, embed_fn and output_fn are for PyTorch models, not a {model.facts.name}; "
            "to watch another layer, pass FunctionModel(predict, weights, embed)"
        )
    task = options.task or model.facts.task
    if options.layers:
        return replace(options, output_fn=nn.Module.__call__, task=task)
    return replace(options, embed_fn=model.embed_fn, output_fn=model.output_fn, task=task)


def _find_device(device: str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise ValueError(f'device "{device}" is not available here; use device="cpu"') from error


def _check_class_names(names: Sequence[str], classes: int | None) -> None:
    if names and classes and len(names) != classes:
        raise ValueError(
            f"class_names has {len(names):,} names, but the model has {classes:,} classes; "
            "give one for each, in the order of the model's outputs"
        )


def _check_enough(samples: int, public: PublicData, settings: Settings) -> None:
    clusters = settings.clustering.n_clusters
    if samples < _SAMPLES_A_CLUSTER * clusters:
        more = "raise max_samples" if public.is_a_sample else "pass more data"
        raise ValueError(
            f"{samples} samples are too few for n_clusters={clusters}, which needs "
            f"{_SAMPLES_A_CLUSTER * clusters}; {more} or lower n_clusters"
        )
