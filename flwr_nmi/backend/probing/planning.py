"""Try the model on a few public rows, to learn how to embed with it or to fail early."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from flwr_nmi.backend.frameworks.entry_array import find_entry_array
from flwr_nmi.backend.frameworks.function_model import FunctionModel
from flwr_nmi.backend.payloads.copies import clone_model
from flwr_nmi.backend.probing.calls import NoCallError, choose_call, try_call
from flwr_nmi.backend.probing.functions import (
    EMBEDDED,
    PREDICTED,
    EmbedAndPredict,
    UserOutput,
    with_predictions,
)
from flwr_nmi.backend.probing.layers import (
    default_taps,
    named_tap,
    placed_against_decoder,
    result_tap,
)
from flwr_nmi.backend.probing.predictions import AmbiguousOutputError, find_predictions
from flwr_nmi.backend.probing.readout import choose_units, plan_readout
from flwr_nmi.backend.probing.signatures import BoundCall
from flwr_nmi.backend.probing.soundness import (
    check_samples_are_independent,
    check_uses_the_weights,
    first_sound_plan,
)
from flwr_nmi.backend.probing.tracing import ForwardTrace
from flwr_nmi.backend.probing.trials import Batching
from flwr_nmi.backend.public_data.batches import Path, at, tensors_in
from flwr_nmi.backend.public_data.feeds import Feed, Masking, find_masking
from flwr_nmi.backend.public_data.reading import PublicData
from flwr_nmi.backend.running.entry_layer import find_entry_layer
from flwr_nmi.backend.running.plan import OUTPUT, Call, Plan, Pooling, Readout, Tap, main_tensor
from flwr_nmi.backend.speedups.selection import OF_BATCHES, OF_PASSES, Trial, add_speedups
from flwr_nmi.backend.tasks import EMBEDDING, TASKS
from flwr_nmi.runtime.flags import check_flags
from flwr_nmi.runtime.guard import logger, require_memory
from flwr_nmi.runtime.random_state import PrivateGenerator
from flwr_nmi.settings import check_choice, check_optional_functions

_LIVE_EMBEDDINGS = 12  # the reference's, the starting model's, and the workers' own

_NO_PREDICTIONS = (
    "the model's predictions could not be found, so there are no output signals; pass "
    'output_fn(model, batch), or task="embedding" if it makes none'
)


@dataclass(frozen=True)
class ProbeOptions:
    """The options that say what to run and what to watch."""

    layers: Sequence[str] = ()
    embed_fn: Call | None = None
    output_fn: Call | None = None
    task: str | None = None
    batch_size: int | None = None
    speedups: bool = True

    def __post_init__(self) -> None:
        check_optional_functions(embed_fn=self.embed_fn, output_fn=self.output_fn)
        check_choice("task", self.task, (*TASKS, EMBEDDING, None))
        check_flags(speedups=self.speedups)
        if self.embed_fn and self.layers:
            raise ValueError("pass layer or embed_fn, not both: each says what to embed")

    @property
    def has_function(self) -> bool:
        """Whether `embed_fn` or `output_fn` makes the call, in place of a plain one."""
        return bool(self.embed_fn or self.output_fn)


def plan_embedding(
    model: nn.Module, data: PublicData, options: ProbeOptions, device: torch.device, seed: int = 0
) -> Plan:
    """Probe a copy of the model, and return its plan. Raise `ValueError` for a wrong set-up."""
    probe = clone_model(model).to(device).eval()
    planner = _Planner(probe, Batching(probe, data, options.batch_size, device), options, seed)
    with torch.no_grad():
        with PrivateGenerator(seed, noiseless=True) as private:
            call = planner.find_call()
        with PrivateGenerator(seed, noiseless=True):
            plan = planner.plan(call, is_random=private.was_used)
    require_memory(
        _LIVE_EMBEDDINGS * plan.embedding_bytes,
        f"embedding {plan.samples:,} samples",
        "lower max_samples or watch a narrower layer",
    )
    return plan


class _Planner:
    """Settles the call, the predictions, the watched layers and the speed-ups, in turn."""

    def __init__(
        self, probe: nn.Module, batching: Batching, options: ProbeOptions, seed: int
    ) -> None:
        self._probe = probe
        self._batching = batching
        self._options = options
        self._seed = seed
        self._units: dict[tuple[torch.Size, ...], int] = {}

    def find_call(self) -> Call:
        alternatives = self._batching.alternatives()
        while True:
            try:
                return self._find_call()
            except NoCallError:
                if not next(alternatives, False):
                    raise

    def plan(self, call: Call, is_random: bool) -> Plan:
        trace = self._trace(call)
        batching = self._batching
        bound = call.predict if isinstance(call, EmbedAndPredict) else call
        inputs = bound.arguments if isinstance(bound, BoundCall) else {}
        masking = find_masking(batching.blocks, inputs)
        trial = masking.feed(trace.batch, trace.rows)
        readout = self._find_readout(trace, inputs)
        feeds = batching.feeds(self._probe, call, masking, trace.peak_values)

        copies_input = trace.changes_input or batching.are_loader_batches
        placed = (
            [placed_against_decoder(trace, tap, masking.decoded) for tap in taps]
            for taps in self._possible_taps(trace, readout)
        )
        plans = (
            Plan(call, feeds, taps, readout, copies_input, is_random, self._seed) for taps in placed
        )
        plan = first_sound_plan(self._probe, plans, trial)
        if trace.rows > 2 and not batching.are_loader_batches:
            other_neighbours = masking.feed(batching.with_other_neighbours(), trace.rows)
            has_embed_fn = self._options.embed_fn is not None
            check_samples_are_independent(self._probe, plan, trial, other_neighbours, has_embed_fn)
        check_uses_the_weights(self._probe, plan, trial)
        flow = trace.flow
        order = tuple(flow.used)
        entry = find_entry_layer(self._probe, order)
        if isinstance(self._probe, FunctionModel):
            entry = find_entry_array(self._probe, batching.blocks[0])
        plan = replace(plan, parameter_order=order, entry_layer=entry, is_compiled=flow.is_compiled)
        return self._with_sampled_units_and_speedups(plan, trace, trial, masking)

    def _with_sampled_units_and_speedups(
        self, plan: Plan, trace: ForwardTrace, feed: Feed, masking: Masking
    ) -> Plan:
        batching = self._batching
        options = self._options
        readout = plan.readout
        modules_run = [step.name for step in trace.steps]
        has_function = options.has_function
        trial = Trial(
            self._probe, batching.device, feed, batching.blocks, masking, modules_run, has_function
        )
        if options.speedups:
            plan = add_speedups(OF_BATCHES, plan, trial)
        if readout:
            units = [self._count_units(trace, readout, each) for each in plan.feeds]
            plan = replace(plan, feeds=choose_units(plan.feeds, units, readout.width, self._seed))
        if options.speedups:
            plan = add_speedups(OF_PASSES, plan, trial)
        return plan

    def _find_call(self) -> Call:
        probe = self._probe
        options = self._options
        trials = self._batching.trials
        for name, function in (("embed_fn", options.embed_fn), ("output_fn", options.output_fn)):
            if function:
                for batch in trials:
                    try_call(function, probe, batch, name)
        predict = UserOutput(options.output_fn) if options.output_fn else None
        if options.embed_fn is None:
            return predict or choose_call(probe, trials, self._batching.lengths)
        if predict or options.task == EMBEDDING:
            return EmbedAndPredict(options.embed_fn, predict)
        embedded = self._trace(EmbedAndPredict(options.embed_fn))
        return with_predictions(embedded, options.embed_fn, self._batching.lengths)

    def _trace(self, call: Call) -> ForwardTrace:
        batch = self._batching.trials[-1]
        rows = self._batching.count_rows(batch, self._probe, call)
        return ForwardTrace(self._probe, call, batch, rows, not self._batching.are_loader_batches)

    def _find_readout(self, trace: ForwardTrace, inputs: Mapping[Path, str]) -> Readout | None:
        options = self._options
        readout = None
        if options.task == EMBEDDING:
            return None
        try:
            path = find_predictions(trace, PREDICTED if options.embed_fn else (), inputs)
        except AmbiguousOutputError as error:
            if options.task or not (options.embed_fn or set(options.layers) - {OUTPUT}):
                raise
            logger.warning("NMI: there are no output signals, as %s.", error)
            return None
        if path is not None:
            task = TASKS.get(options.task or "")
            readout = plan_readout(trace, path, task, inputs, self._batching.blocks)
        if readout is None:
            if options.task or options.output_fn:
                raise ValueError(
                    "the model's predictions could not be found; pass output_fn(model, batch) "
                    "returning them as floats, with one row a sample"
                )
            logger.warning("NMI: %s.", _NO_PREDICTIONS)
        return readout

    def _count_units(self, trace: ForwardTrace, readout: Readout, feed: Feed) -> int:
        """Count a sample's pixels or tokens, which may differ from batch to batch."""
        if readout.units == 1:
            return 1
        shapes = tuple(column.shape[1:] for column in tensors_in(feed.batch).values())
        if not shapes or shapes not in self._units:
            output = at(trace.run(feed.batch), readout.path)
            self._units[shapes] = readout.layout(output, feed.rows).shape[1]
        return self._units[shapes]

    def _possible_taps(self, trace: ForwardTrace, readout: Readout | None) -> Iterable[list[Tap]]:
        options = self._options
        path = readout.path if readout else ()
        if options.embed_fn:
            return [[result_tap(trace, "embed_fn", EMBEDDED)]]
        if options.layers:
            return [[named_tap(trace, layer, path) for layer in options.layers]]
        if readout is None and _is_features(trace):
            return [[result_tap(trace, OUTPUT, path)]]
        if readout and readout.units > 1 and isinstance(self._probe, FunctionModel):
            channels_first = readout.layout.output_axis == 1
            tap = result_tap(trace, OUTPUT, path)
            return [[replace(tap, pooling=Pooling(0, channels_first), width=readout.width)]]
        return ([tap] for tap in default_taps(trace, path))


def _is_features(trace: ForwardTrace) -> bool:
    """Return whether a model that makes no predictions returns a vector of features a sample."""
    output = main_tensor(trace.result)
    return output is not None and output.is_floating_point() and output.numel() > trace.rows
