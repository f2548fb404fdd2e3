"""Check a plan by running it, which works for any kind of model."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from flwr_nmi.embedding.embedder import Plan, Randomness, run_plan
from flwr_nmi.embedding.feeds import Feed

_NOTABLE_CHANGE = (
    0.1  # of the spread between samples; rounding and dynamic quantization stay below it
)


def vectors(model: nn.Module, plan: Plan, feed: Feed, seed: int | None = None) -> list[Tensor]:
    """Each tap's vectors for one batch."""
    trial = replace(plan, feeds=[feed], readout=None, seed=plan.seed if seed is None else seed)
    return run_plan(model, trial)[0]


def is_noise(model: nn.Module, plan: Plan, feed: Feed) -> list[bool]:
    """For each tap: do the differences between samples change with the random seed?"""
    if plan.randomness is Randomness.NONE:
        return [False] * len(plan.taps)
    pairs = zip(vectors(model, plan, feed), vectors(model, plan, feed, plan.seed + 1), strict=True)
    return [_spread(a - b) > _NOTABLE_CHANGE * _spread(a) for a, b in pairs]


def mixes_samples(model: nn.Module, plan: Plan, feed: Feed, other_neighbours: Feed) -> list[bool]:
    """For each tap: does the first sample's vector change when the rest of its batch does?"""
    pairs = zip(vectors(model, plan, feed), vectors(model, plan, other_neighbours), strict=True)
    return [
        float((a[0] - b[0]).norm()) > _NOTABLE_CHANGE * _spread(a) + 1e-5 * float(a[0].norm())
        for a, b in pairs
    ]


def ignores_weights(model: nn.Module, plan: Plan, feed: Feed) -> list[bool]:
    """For each tap: does it stay the same when every weight changes?"""
    before = vectors(model, plan, feed)
    floats = {t: t.data for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()}
    for tensor, values in floats.items():
        tensor.data = 1.1 * values.abs() + 0.01  # positive, so that dead ReLUs respond too
    pairs = zip(before, vectors(model, plan, feed), strict=True)
    for tensor, values in floats.items():
        tensor.data = values
    return [bool(floats) and torch.equal(a, b) for a, b in pairs]


def _spread(points: Tensor) -> float:
    return float((points - points.mean(dim=0)).square().sum(dim=1).mean().sqrt())
