"""Try the model on a few public rows, to learn how to embed with it or to fail early."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from flwr_nmi.backend.frameworks.entry_array import find_entry_array
from flwr_nmi.backend.frameworks.function_model import FunctionModel
from flwr_nmi.backend.payloads.copies import clone_model
from flwr_nmi.backend.probing.calls import BoundCall, NoCallError, choose_call, try_call
from flwr_nmi.backend.probing.layers import (
    default_taps,
    named_tap,
    placed_against_decoder,
    result_tap,
)
from flwr_nmi.backend.probing.readout import (
    AmbiguousOutputError,
    choose_units,
    find_predictions,
    plan_readout,
)
from flwr_nmi.backend.probing.tracing import ForwardTrace
from flwr_nmi.backend.probing.trials import (
    EMBEDDED,
    PREDICTED,
    Batching,
    EmbedAndPredict,
    UserOutput,
    with_predictions,
)
from flwr_nmi.backend.public_data.batches import Path, at, tensors_in
from flwr_nmi.backend.public_data.feeds import Feed, Masking, find_masking
from flwr_nmi.backend.public_data.reading import PublicData
from flwr_nmi.backend.running.entry_layer import find_entry_layer
from flwr_nmi.backend.running.passes import are_close, run_plan
from flwr_nmi.backend.running.plan import OUTPUT, Call, Plan, Pooling, Readout, Tap, main_tensor
from flwr_nmi.backend.speedups.selection import OF_BATCHES, OF_PASSES, Trial, add_speedups
from flwr_nmi.backend.tasks import EMBEDDING, TASKS
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.runtime.flags import check_flags
from flwr_nmi.runtime.guard import logger, require_memory
from flwr_nmi.runtime.random_state import PrivateGenerator, moves_global_generators
from flwr_nmi.settings import check_choice, check_optional_functions

_LIVE_EMBEDDINGS = 12  # the reference's, the starting model's, and the workers' own
_REMEDY_FOR_DRAWS = "draw with torch, or only while self.training"
_UNREPEATABLE = (
    "the model gives other outputs each time in eval mode, as when it draws from NumPy or "
    f"`random`, so that noise would read as drift; {_REMEDY_FOR_DRAWS}"
)
_IDLE_DRAWS = (
    "NMI: the model seems to draw from a global random generator in eval mode. Its outputs stay "
    f"the same, but the app's later draws do not; {_REMEDY_FOR_DRAWS}."
)
_IGNORES_WEIGHTS = "does not change with the model's weights, so every client would score 1"
_MIXES = "depends on the other samples in its batch"
_NO_PREDICTIONS = (
    "the model's predictions could not be found, so there are no output signals; pass "
    'output_fn(model, batch), or task="embedding" if it makes none'
)
_REPEATS = 2
_NOTABLE_CHANGE = 0.1  # of the spread between samples; rounding and quantization stay below it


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


def plan_embedding(
    model: nn.Module, data: PublicData, options: ProbeOptions, device: torch.device, seed: int = 0
) -> Plan:
    """Raises `ValueError` for a wrong set-up."""
    probe = clone_model(model).to(device).eval()
    planner = _Planner(probe, Batching(probe, data, options.batch_size, device), options, seed)
    with torch.no_grad():
        with PrivateGenerator(seed, noiseless=True) as private:
            call = planner.find_call()
        with PrivateGenerator(seed, noiseless=True):
            plan = planner.plan(call, is_random=private.was_used)
    samples = sum(feed.kept for feed in plan.feeds)
    require_memory(
        _LIVE_EMBEDDINGS * 4 * samples * sum(tap.width for tap in plan.taps),
        f"embedding {samples:,} samples",
        "lower max_samples or watch a narrower layer",
    )
    return plan


class _Planner:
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
        for possible in self._possible_taps(trace, readout):
            taps = [placed_against_decoder(trace, tap, masking.decoded) for tap in possible]
            plan = Plan(call, feeds, taps, readout, copies_input, is_random, self._seed)
            _check_is_repeatable(self._probe, plan, trial)
            noisy = _is_noise(self._probe, plan, trial)
            if not any(noisy):
                break
        _refuse(taps, noisy, "is mostly random in eval mode, and two models would share its noise")
        if trace.rows > 2 and not batching.are_loader_batches:
            other_neighbours = masking.feed(batching.with_other_neighbours(), trace.rows)
            self._check_samples_are_independent(plan, trial, other_neighbours)
        _refuse(taps, _ignores_weights(self._probe, plan, trial), _IGNORES_WEIGHTS)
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
        has_function = bool(options.embed_fn or options.output_fn)
        trial = Trial(
            self._probe, batching.device, feed, batching.blocks, masking, modules_run, has_function
        )
        plan = add_speedups(OF_BATCHES if options.speedups else {}, plan, trial)
        if readout:
            units = [self._count_units(trace, readout, each) for each in plan.feeds]
            plan = replace(plan, feeds=choose_units(plan.feeds, units, readout.width, self._seed))
        return add_speedups(OF_PASSES if options.speedups else {}, plan, trial)

    def _find_call(self) -> Call:
        probe = self._probe
        options = self._options
        trials = self._batching.trials
        for name, function in (("embed_fn", options.embed_fn), ("output_fn", options.output_fn)):
            for batch in trials if function else ():
                try_call(function, probe, batch, name)  # type: ignore[arg-type]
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
        """Images and texts may differ in size from batch to batch."""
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

    def _check_samples_are_independent(self, plan: Plan, trial: Feed, rearranged: Feed) -> None:
        mixes = _mixes_samples(self._probe, plan, trial, rearranged)
        norms = (module for module in self._probe.modules() if isinstance(module, _BatchNorm))
        is_meant = self._options.embed_fn or any(norm.running_mean is None for norm in norms)
        if is_meant and any(mixes):
            logger.warning("NMI: a sample's vector %s; scores depend on batch_size.", _MIXES)
        else:
            _refuse(plan.taps, mixes, f"{_MIXES}, as when batch_first is not set", "batch_size=1, ")


def _is_features(trace: ForwardTrace) -> bool:
    """Return whether a model that makes no predictions returns a vector of features a sample."""
    output = main_tensor(trace.result)
    return output is not None and output.is_floating_point() and output.numel() > trace.rows


def _refuse(taps: Sequence[Tap], faults: Sequence[bool], cause: str, remedy: str = "") -> None:
    for tap, is_faulty in zip(taps, faults, strict=True):
        if is_faulty:
            raise ValueError(
                f'"{tap.name}" {cause}; pass {remedy}another layer, or an embed_fn(model, batch) '
                "that uses the model which it is given"
            )


def _vectors(model: nn.Module, plan: Plan, feed: Feed) -> list[Tensor]:
    """Return each tap's vectors for one batch."""
    return run_plan(model, replace(plan, feeds=[feed], readout=None))[0]


def _check_is_repeatable(model: nn.Module, plan: Plan, feed: Feed) -> None:
    """A model is told by its outputs, as the generators may have been moved by another thread."""

    def run() -> Floats:
        (results,) = run_plan(model, replace(plan, feeds=[feed]))
        values = torch.cat([result.flatten() for result in results])
        return values.nan_to_num(0, 0, 0).cpu().double().numpy()

    first = run()
    if not all(are_close(run(), first) for _ in range(_REPEATS)):
        raise ValueError(_UNREPEATABLE)
    if moves_global_generators(run):
        logger.warning(_IDLE_DRAWS)


def _is_noise(model: nn.Module, plan: Plan, feed: Feed) -> list[bool]:
    """Return, for each tap, whether the samples' differences change with the random seed."""
    if not plan.is_random:
        return [False] * len(plan.taps)
    reseeded = replace(plan, seed=plan.seed + 1)
    pairs = zip(_vectors(model, plan, feed), _vectors(model, reseeded, feed), strict=True)
    return [_spread(a - b) > _NOTABLE_CHANGE * _spread(a) for a, b in pairs]


def _mixes_samples(model: nn.Module, plan: Plan, feed: Feed, other_neighbours: Feed) -> list[bool]:
    """Return, for each tap, does the first sample's vector change when the rest of its
    batch does?
    """
    pairs = zip(_vectors(model, plan, feed), _vectors(model, plan, other_neighbours), strict=True)
    return [
        float((a[0] - b[0]).norm()) > _NOTABLE_CHANGE * _spread(a) + 1e-5 * float(a[0].norm())
        for a, b in pairs
    ]


def _ignores_weights(model: nn.Module, plan: Plan, feed: Feed) -> list[bool]:
    """Return, for each tap, whether it stays the same when every weight changes."""
    if isinstance(model, FunctionModel):  # it has been tried with other weights already
        return [False] * len(plan.taps)
    before = _vectors(model, plan, feed)
    floats = {t: t.data for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()}
    for tensor, values in floats.items():
        # Positive, so that dead ReLUs respond too, and unequal, so that a softmax does.
        ramp = torch.linspace(0.01, 0.02, values.numel()).reshape(values.shape)
        tensor.data = 1.1 * values.abs() + ramp.to(values)
    pairs = zip(before, _vectors(model, plan, feed), strict=True)
    for tensor, values in floats.items():
        tensor.data = values
    return [bool(floats) and torch.equal(a, b) for a, b in pairs]


def _spread(points: Tensor) -> float:
    return float((points - points.mean(dim=0)).square().sum(dim=1).mean().sqrt())
