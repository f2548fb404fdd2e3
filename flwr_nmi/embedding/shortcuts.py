"""Quicker ways to the same embedding. Each is tried on the model, and kept only if it agrees."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from flwr_nmi.embedding import batches
from flwr_nmi.embedding.batches import Batch
from flwr_nmi.embedding.convolutions import tune_convolutions, tune_pooling
from flwr_nmi.embedding.embedder import Embedder, Plan, Randomness, agree
from flwr_nmi.embedding.feeds import Feed, Masking
from flwr_nmi.embedding.tracing import ForwardTrace, listening
from flwr_nmi.metrics.arrays import Labels
from flwr_nmi.weights.tensors import Tensors

_PADDED_TRIALS = 8
_NOISE = 0.1  # of a parameter's mean size


def with_tuned_convolutions(
    model: nn.Module, plan: Plan, trial: Feed, device: torch.device
) -> Plan:
    """One at a time, as channels-last breaks a model that calls view()."""
    is_convolutional = any(isinstance(module, nn.Conv2d) for module in model.modules())
    if device.type != "cpu" or plan.randomness is not Randomness.NONE or not is_convolutional:
        return plan
    for tune in (tune_pooling, tune_convolutions):
        plan = _if_same(model, plan, replace(plan, tunings=(*plan.tunings, tune)), trial, device)
    return plan


def with_sampled_head(trace: ForwardTrace, plan: Plan, trial: Feed, device: torch.device) -> Plan:
    """Apply a last linear layer to the compared positions alone."""
    last = next((step for step in reversed(trace.steps) if step.parameters), None)
    if not (
        plan.readout and plan.readout.units > 1 and last and isinstance(last.module, nn.Linear)
    ):
        return plan
    # A step after the head may do nothing to these values and much to others, as a soft cap or a
    # bias that starts at zero does. So the predictions must be the head's own, untouched tensor.
    made: list[tuple[Tensor, int]] = []
    with listening(last.module, lambda _, output: made.append((output, output._version))):
        predictions = batches.at(trace.run(trial.batch), plan.readout.path)
    output, version = made[0]
    if predictions.data_ptr() != output.data_ptr() or output._version != version:
        return plan
    return _if_same(trace.model, plan, replace(plan, head=last.name), trial, device)


def ignores_padding(model: nn.Module, plan: Plan, masking: Masking, device: torch.device) -> bool:
    """Whether padded samples come out the same with their padding cut off.

    The weights get noise first: one that starts at zero could hide a path from the padding.
    """
    if masking.decoded or any(feed.real is None for feed in plan.feeds):
        return False
    padded = [
        (feed, row)
        for feed in plan.feeds
        for row, is_real in enumerate(feed.real[:, -1].tolist() if feed.real is not None else ())
        if not is_real
    ]
    with suppress(Exception):  # such as a model that takes one length only
        embedder, weights = Embedder(model, plan, device), _noisy_parameters(model)
        for feed, row in padded[:: len(padded) // _PADDED_TRIALS + 1]:
            whole = masking.feed(batches.take(feed.batch, [row, row]), rows=2)
            pair = (_with_real_units(each, plan) for each in (_trimmed(whole, masking), whole))
            if not agree(*(embedder.embed(weights, feeds=[each]) for each in pair)):
                return False
        return bool(padded)
    return False


def _noisy_parameters(model: nn.Module) -> Tensors:
    generator, noisy = torch.Generator().manual_seed(0), {}
    for name, parameter in model.named_parameters():
        values = parameter.detach().cpu()
        size = _NOISE * (float(values.abs().mean()) or 1.0)
        noisy[name] = values + size * torch.randn(values.shape, generator=generator)
    return noisy


def by_length(blocks: Sequence[Batch], size: int, masking: Masking) -> tuple[list[Feed], Labels]:
    """Feeds of like lengths without their padding, and the order that restores the samples."""
    feeds, places = [], np.zeros(0, np.intp)
    for block in blocks:
        real = masking.feed(block, batches.count_rows(block)).real
        assert real is not None
        order = _lengths(real).argsort(stable=True).tolist()
        places = np.append(places, len(places) + np.argsort(order))
        parts = batches.split([batches.take(block, order)], size)
        feeds += [_trimmed(masking.feed(part, batches.count_rows(part)), masking) for part in parts]
    return feeds, places


def _lengths(real: Tensor) -> Tensor:
    """Up to the last real position: only padding at the end can be cut off."""
    return (real * torch.arange(1, real.shape[1] + 1, device=real.device)).amax(dim=1).clamp(min=1)


def _trimmed(feed: Feed, masking: Masking) -> Feed:
    assert feed.real is not None
    padded, length = feed.real.shape[1], int(_lengths(feed.real).max())

    def trim(column: Tensor) -> Tensor:
        is_sequence = column.ndim > 1 and column.shape[1] == padded
        return (column[:, :length] if is_sequence else column).clone()

    return masking.feed(batches.duplicate(feed.batch, trim), feed.rows)


def _with_real_units(feed: Feed, plan: Plan) -> Feed:
    if plan.readout is None or plan.readout.units == 1 or feed.real is None:
        return feed
    return replace(feed, chosen=feed.real.nonzero().cpu())


def _if_same(model: nn.Module, plain: Plan, quick: Plan, trial: Feed, device: torch.device) -> Plan:
    with suppress(Exception):
        pair = (Embedder(model, plan, device).embed({}, feeds=[trial]) for plan in (quick, plain))
        if agree(*pair):
            return quick
    return plain
