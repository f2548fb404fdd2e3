"""Quicker ways to the same outputs. Each is tried on the model, and given up with a reason."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from flwr_nmi.backend.payloads.weights import Tensors
from flwr_nmi.backend.public_data import batches
from flwr_nmi.backend.public_data.batches import Batch
from flwr_nmi.backend.public_data.feeds import Feed, Masking
from flwr_nmi.backend.running.hooks import listening
from flwr_nmi.backend.running.passes import Embedder, agree
from flwr_nmi.backend.running.plan import Plan, Tuning
from flwr_nmi.backend.speedups.execution_order import trace_execution_order
from flwr_nmi.backend.speedups.frozen_prefix import PrefixCache
from flwr_nmi.backend.speedups.quick_layers import quick_convolution, quick_pooling
from flwr_nmi.runtime.guard import logger
from flwr_nmi.runtime.text import describe

_PADDED_TRIALS = 8
_NOISE = 0.1  # of a parameter's mean size, or of the usual size for its number of inputs


class UnsuitableError(Exception):
    """Why a speed-up is not used for this model."""


@dataclass(frozen=True)
class Trial:
    """What a speed-up is tried on."""

    model: nn.Module
    device: torch.device
    feed: Feed  # a few samples
    blocks: Sequence[Batch]  # all of the public data
    masking: Masking
    modules_run: Sequence[str]  # in the order in which they finish
    has_user_function: bool  # `embed_fn` or `output_fn` makes the call, and may do anything

    def run(self, plan: Plan) -> object:
        return plan.call(self.model, batches.duplicate(self.feed.batch))

    def checked(self, plain: Plan, quick: Plan) -> Plan:
        """Return the `quick` plan, or raise `UnsuitableError` if it changes the result."""
        new = partial(Embedder, self.model, device=self.device)  # one copy of the model at a time
        weights = _noisy_parameters(self.model)
        results = (new(plan).embed(weights, feeds=[self.feed]) for plan in (quick, plain))
        _require(agree(*results), "it changes the result")
        return quick


Speedup = Callable[[Plan, Trial], Plan]


def add_speedups(speedups: Mapping[str, Speedup], plan: Plan, trial: Trial) -> Plan:
    """Return the plan with each of these speed-ups that suits the model."""
    for name, add in speedups.items():
        try:
            plan = replace(add(plan, trial), speedups=(*plan.speedups, name))
        except Exception as error:  # whatever went wrong, plain passes are known to work
            reason = str(error) if isinstance(error, UnsuitableError) else describe(error)
            logger.debug('NMI: the speed-up "%s" is not used: %s.', name, reason)
    return plan


def _batch_by_length(plan: Plan, trial: Trial) -> Plan:
    """Batch samples of like lengths, and cut their padding off."""
    _require(not trial.has_user_function, "embed_fn or output_fn gets the batches")
    _require(all(feed.kept == feed.rows for feed in plan.feeds), "the batch size is fixed")
    _require(not trial.masking.decoded, "the model has a decoder")
    _check_padding_is_ignored(plan, trial)
    size = max(feed.rows for feed in plan.feeds)
    feeds = []
    places = np.zeros(0, np.intp)
    for block in trial.blocks:
        order = _lengths(trial.masking.feed(block, batches.count_rows(block))).argsort(stable=True)
        places = np.append(places, len(places) + np.argsort(order.tolist()))
        for part in batches.split([batches.take(block, order.tolist())], size):
            feed = trial.masking.feed(part, batches.count_rows(part))
            feeds.append(_trimmed(feed, trial.masking))
    return replace(plan, feeds=feeds, row_order=places)


def _reuse_frozen_prefix(plan: Plan, trial: Trial) -> Plan:
    """Run leading layers that the clients leave unchanged once a round."""
    _require_plain_passes(plan, trial)
    watched = {tap.module for tap in plan.taps if tap.module}
    order = trace_execution_order(trial.model, partial(trial.run, plan), watched)
    _require(bool(order.spans), "no module's call can be skipped")
    return replace(plan, new_prefix_cache=partial(PrefixCache, order, trial.feed, plan.feeds[0]))


def _sample_the_head(plan: Plan, trial: Trial) -> Plan:
    """Apply a last linear layer, such as a vocabulary head, to the compared positions alone."""
    _require_plain_passes(plan, trial)
    if not plan.readout or plan.readout.units == 1:
        raise UnsuitableError("there is one prediction a sample")
    modules = {name: trial.model.get_submodule(name) for name in trial.modules_run}
    name = next((n for n in reversed(trial.modules_run) if isinstance(modules[n], nn.Linear)), "")
    _require(bool(name), "the model has no linear layer")
    # A step after the head may do nothing to these values and much to others, as a soft cap or a
    # bias that starts at zero does. So the predictions must be the head's own, untouched tensor.
    made: list[tuple[Tensor, int]] = []
    with listening(modules[name], lambda _, output: made.append((output, output._version))):
        predictions = batches.at(trial.run(plan), plan.readout.path)
    output, version = made[0]
    is_untouched = predictions.data_ptr() == output.data_ptr() and output._version == version
    _require(is_untouched, f'the model changes what "{name}" gives')
    return trial.checked(plan, replace(plan, head=name))


def _swap_layers(tuning: Tuning, plan: Plan, trial: Trial) -> Plan:
    """Put quicker forms of some layers in their place. Channels-last can break `view()`."""
    _require(trial.device.type == "cpu", "it is for a CPU")
    _require(not plan.is_random, "the model draws random numbers")
    _require(any(map(tuning, trial.model.modules())), "no layer has a quicker form")
    return trial.checked(plan, replace(plan, tunings=(*plan.tunings, tuning)))


# The first kind changes the batches, so it comes before the compared positions are chosen.
OF_BATCHES: dict[str, Speedup] = {"batching by length": _batch_by_length}
OF_PASSES: dict[str, Speedup] = {
    "frozen prefix": _reuse_frozen_prefix,
    "sampled head": _sample_the_head,
    "max pooling": partial(_swap_layers, quick_pooling),
    "convolutions": partial(_swap_layers, quick_convolution),
}


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise UnsuitableError(otherwise)


def _require_plain_passes(plan: Plan, trial: Trial) -> None:
    _require(not trial.has_user_function, "embed_fn or output_fn makes the call")
    _require(not plan.is_random, "the model draws random numbers")


def _check_padding_is_ignored(plan: Plan, trial: Trial) -> None:
    padded = [
        (feed, row)
        for feed in plan.feeds
        if feed.real is not None
        for row in (~feed.real[:, -1]).nonzero().flatten().tolist()
    ]
    _require(bool(padded), "no sample ends in padding")
    embedder = Embedder(trial.model, plan, trial.device)
    weights = _noisy_parameters(trial.model)
    for feed, row in padded[:: len(padded) // _PADDED_TRIALS + 1]:
        whole = trial.masking.feed(batches.take(feed.batch, [row, row]), rows=2)
        pair = (_with_real_units(each, plan) for each in (_trimmed(whole, trial.masking), whole))
        results = (embedder.embed(weights, feeds=[each]) for each in pair)
        _require(agree(*results), "the model's result depends on the padding")


def _noisy_parameters(model: nn.Module) -> Tensors:
    """Return weights that hide nothing. One that starts at or near zero shuts a whole path off."""
    generator = torch.Generator().manual_seed(0)
    noisy = {}
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.numel():
            values = parameter.detach().cpu()
            inputs = values[0].numel() if values.ndim else 1
            size = _NOISE * max(float(values.abs().mean()), inputs**-0.5)
            noisy[name] = values + size * torch.randn(values.shape, generator=generator)
    return noisy


def _lengths(feed: Feed) -> Tensor:
    """Count up to the last real position: only padding at the end can be cut off."""
    assert feed.real is not None
    positions = torch.arange(1, feed.real.shape[1] + 1, device=feed.real.device)
    return (feed.real * positions).amax(dim=1).clamp(min=1)


def _trimmed(feed: Feed, masking: Masking) -> Feed:
    assert feed.real is not None
    padded = feed.real.shape[1]
    length = int(_lengths(feed).max())

    def trim(column: Tensor) -> Tensor:
        is_sequence = column.ndim > 1 and column.shape[1] == padded
        return (column[:, :length] if is_sequence else column).clone()

    return masking.feed(batches.duplicate(feed.batch, trim), feed.rows)


def _with_real_units(feed: Feed, plan: Plan) -> Feed:
    if plan.readout is None or plan.readout.units == 1 or feed.real is None:
        return feed
    return replace(feed, chosen=feed.real.nonzero().cpu())
