"""The few calls through which the rest of the package reaches torch: load, run and compare."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from flwr_nmi.backend.frameworks.adapting import as_module
from flwr_nmi.backend.frameworks.function_model import FunctionModel, facts_of
from flwr_nmi.backend.frameworks.known_model import KnownModel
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
from flwr_nmi.backend.running.passes import CachingEmbedder, Embedder, Embedding
from flwr_nmi.backend.running.plan import OUTPUT
from flwr_nmi.backend.tasks import CLASSIFICATION, EMBEDDING
from flwr_nmi.backend.workers import Embed, count_head_start, count_workers, worker_pool
from flwr_nmi.metrics.arrays import Floats, Labels
from flwr_nmi.metrics.classes import ClassFigures
from flwr_nmi.metrics.outputs import MOST_CLASSES, Grade, Outputs, Predictions
from flwr_nmi.records.statuses import Status, UnscorableError
from flwr_nmi.runtime.eager import running_eagerly
from flwr_nmi.runtime.guard import logger
from flwr_nmi.settings import Settings, as_class_names

_SAMPLES_A_CLUSTER = 2  # with fewer, clusters of one point agree whatever the model

Workers = tuple[list[Embedder], CachingEmbedder | None]


class Backend:
    """Owns the working copies of the model and the frozen public data, and checks both at once.

    `load` turns a payload into weights, which know their distance from others. `workers` runs
    them, and gives arrays.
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
        has_function = bool(options.embed_fn or options.output_fn)
        with torch.inference_mode(False):
            public = read_public_data(data, settings.max_samples, seed, keep_batches=has_function)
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
        readout = self.readout
        return {
            "model": facts_of(self._model).name,
            "layers": list(self.layers),
            "call": str(self._model if isinstance(self._model, FunctionModel) else self._plan.call),
            "output": readout and describe_readout(readout, self._plan.call),
            "task": readout.task.name if readout else EMBEDDING,
            "speedups": list(self._plan.speedups),
            "task_is_assumed": bool(readout and readout.is_assumed),
        }

    @property
    def classes(self) -> int | None:
        """How many a classifier has. One logit stands for two."""
        readout = self.readout
        return max(readout.width, 2) if readout and readout.task == CLASSIFICATION else None

    @cached_property
    def choices(self) -> int | None:
        """How many classes a sample, a pixel or a token is one of, where it is one of any."""
        outputs = self.read(np.zeros((1, self.readout.width), np.float32)) if self.readout else None
        return len(outputs.values) if isinstance(outputs, Predictions) else None

    @property
    def why_no_profile(self) -> str | None:
        """Why the outputs cannot be read class by class, if they cannot."""
        if self.classes is None:
            task = self.describe()["task"]
            return f"it is read from a classifier's outputs, and the task is {task}"
        if self.classes > MOST_CLASSES:
            return f"it is read for up to {MOST_CLASSES} classes, and there are {self.classes:,}"
        return None

    def outputs_as_layer(self, embedding: Embedding) -> Floats:
        """Return the predictions with one row a sample, in the public data's order."""
        if embedding.output is None:
            raise UnscorableError(Status.NOT_MEASURABLE, "its outputs hold minus infinity")
        order = self._plan.row_order
        return embedding.output if order is None else embedding.output[order]

    def read(self, output: Floats | None) -> Outputs | None:
        """Return an embedding's predictions, as its task compares them."""
        if output is None or self.readout is None:
            return None
        return self.readout.task.read(output, self.readout.scale)

    def grade(self, output: Floats | None) -> Grade | None:
        """Return an embedding's predictions against the public labels, if there are any."""
        outputs = self.labelled(output)
        return outputs.grade(self.truth.labels) if outputs and self.truth else None

    def by_class(self, output: Floats | None) -> ClassFigures | None:
        """Return the figures by class, if there are labels and classes."""
        outputs = self.labelled(output)
        return outputs.by_class(self.truth.labels) if outputs and self.truth else None

    def figures(self, output: Floats | None) -> dict[str, float]:
        """Return the task's own figures, such as R² or Dice, if there are labels."""
        if not (self.readout and self.readout.task.figures and self.truth):
            return {}
        outputs = self.labelled(output)
        return self.readout.task.figures(outputs, self.truth.labels) if outputs else {}

    def labelled(self, output: Floats | None) -> Outputs | None:
        """Return the predictions for the units that have a label."""
        if output is None or self.truth is None:
            return None
        return self.read(output[self.truth.is_labelled])

    @cached_property
    def sample_of_each_unit(self) -> Labels:
        """For each row of the predictions, the row of the embedding that it belongs to."""
        feeds = self._plan.feeds
        order = self._plan.row_order
        starts = np.cumsum([0, *(feed.kept for feed in feeds)])
        rows = (
            np.arange(feed.kept) if feed.chosen is None else feed.chosen[:, 0].numpy()
            for feed in feeds
        )
        samples = np.concatenate([start + own for start, own in zip(starts, rows, strict=False)])
        return samples if order is None else np.argsort(order)[samples]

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
                    grades[name] = self.grade(output)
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
    def unchecked(self) -> str | None:
        """Which checks need to know more of the model than is known."""
        if self._known_order or not isinstance(self._model, FunctionModel):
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
        device = self._device
        settings = self.settings
        seed = settings.clustering.random_state
        if isinstance(model, FunctionModel):
            options = _options_for_a_function(model, options)
            model.check(public.blocks[0])
        has_function = bool(options.embed_fn or options.output_fn)
        is_sample = public.samples < public.total
        if not public.are_loader_batches:
            _check_enough(public.samples, is_sample, settings)
        plan = plan_embedding(model, public, options, device, seed)
        self._plan = plan
        samples = sum(feed.kept for feed in plan.feeds)
        _check_enough(samples, is_sample, settings)
        total = max(public.total, samples) if is_sample else samples
        if is_sample:
            message = "NMI: using a seeded random sample of %d of the %d public rows (max_samples)"
            logger.info(message, samples, total)
        self.layers = [tap.name for tap in plan.taps]
        if isinstance(model, KnownModel) and options.embed_fn:
            self.layers = ["input of the last layer"]
        self.readout = plan.readout
        self.parameter_order = plan.parameter_order
        self.entry_layer = plan.entry_layer
        has_own_features = options.embed_fn and not isinstance(model, KnownModel)
        is_default = not (options.layers or has_own_features)
        self.may_watch_outputs = bool(is_default and plan.readout and plan.readout.units == 1)
        _check_class_names(settings.class_names, self.classes)
        if plan.readout and plan.readout.coding.classes and not settings.class_names:
            names = as_class_names(plan.readout.coding.classes)
            self.settings = replace(settings, class_names=names)
        self.truth = None if settings.stand_in else read_truth(plan.readout, plan.feeds)
        self.data = {"samples": samples, "total": total, "fingerprint": public.fingerprint}

        model_bytes = sum({id(t): t.nbytes for t in tensors_of(model).values()}.values())
        embedding_bytes = 4 * samples * sum(tap.width for tap in plan.taps)
        # The user's functions may share a tokenizer or a hook's output between models.
        is_thread_safe = not (plan.is_random or has_function)
        self._workers = count_workers(model_bytes) if device.type == "cpu" and is_thread_safe else 1
        self._embedders = self._build_workers()
        self.head_start = count_head_start(model_bytes + embedding_bytes, self._workers)

    def _build_workers(self) -> Workers:
        plan = self._plan
        with torch.inference_mode(False):
            embedders = [Embedder(self._model, plan, self._device) for _ in range(self._workers)]
        return embedders, plan.new_prefix_cache() if plan.new_prefix_cache else None


def _options_for_a_function(model: FunctionModel, options: ProbeOptions) -> ProbeOptions:
    if options.embed_fn or options.output_fn or set(options.layers) - {OUTPUT}:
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


def _check_enough(samples: int, is_sample: bool, settings: Settings) -> None:
    clusters = settings.clustering.n_clusters
    if samples < _SAMPLES_A_CLUSTER * clusters:
        more = "raise max_samples" if is_sample else "pass more data"
        raise ValueError(
            f"{samples} samples are too few for n_clusters={clusters}, which needs "
            f"{_SAMPLES_A_CLUSTER * clusters}; {more} or lower n_clusters"
        )
