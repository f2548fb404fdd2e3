"""Refuse a layer whose scores would mean nothing: a random one, or one that mixes samples."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from flwr_nmi.backend.frameworks.function_model import FunctionModel
from flwr_nmi.backend.public_data.feeds import Feed
from flwr_nmi.backend.running.passes import are_close, run_plan
from flwr_nmi.backend.running.plan import Plan, Tap
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.runtime.guard import logger
from flwr_nmi.runtime.random_state import moves_global_generators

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

_NOISY = "is mostly random in eval mode, and two models would share its noise"
_MIXES = "depends on the other samples in its batch"

_REPEATS = 2
_NOTABLE_CHANGE = 0.1  # of the spread between samples; rounding and quantization stay below it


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
    """Raise `ValueError` if the model gives other outputs each time.

    That is told by its outputs, as the generators may have been moved by another thread.
    """

    def run() -> Floats:
        (results,) = run_plan(model, replace(plan, feeds=[feed]))
        values = torch.cat([result.flatten() for result in results])
        return values.nan_to_num(0, 0, 0).cpu().double().numpy()

    first = run()
    if not all(are_close(run(), first) for _ in range(_REPEATS)):
        raise ValueError(_UNREPEATABLE)
    if moves_global_generators(run):
        logger.warning(_IDLE_DRAWS)


def check_samples_are_independent(
    model: nn.Module, plan: Plan, feed: Feed, other_neighbours: Feed, has_embed_fn: bool
) -> None:
    """Refuse a layer that mixes samples, or only warn where the user seems to mean it."""
    mixes = _mixes_samples(model, plan, feed, other_neighbours)
    norms = (module for module in model.modules() if isinstance(module, _BatchNorm))
    is_meant = has_embed_fn or any(norm.running_mean is None for norm in norms)
    if is_meant and any(mixes):
        logger.warning("NMI: a sample's vector %s; scores depend on batch_size.", _MIXES)
    else:
        _refuse(plan.taps, mixes, f"{_MIXES}, as when batch_first is not set", "batch_size=1, ")


def check_uses_the_weights(model: nn.Module, plan: Plan, feed: Feed) -> None:
    _refuse(plan.taps, _ignores_weights(model, plan, feed), _IGNORES_WEIGHTS)


def first_sound_plan(model: nn.Module, plans: Iterable[Plan], feed: Feed) -> Plan:
    """Return the first plan whose layers are not mostly noise, or raise `ValueError`."""
    for plan in plans:
        _check_is_repeatable(model, plan, feed)
        noisy = _is_noise(model, plan, feed)
        if not any(noisy):
            break
    _refuse(plan.taps, noisy, _NOISY)
    return plan


def _is_noise(model: nn.Module, plan: Plan, feed: Feed) -> list[bool]:
    """Return, for each tap, whether the samples' differences change with the random seed."""
    if not plan.is_random:
        return [False] * len(plan.taps)
    reseeded = replace(plan, seed=plan.seed + 1)
    pairs = zip(_vectors(model, plan, feed), _vectors(model, reseeded, feed), strict=True)
    return [_spread(a - b) > _NOTABLE_CHANGE * _spread(a) for a, b in pairs]


def _mixes_samples(model: nn.Module, plan: Plan, feed: Feed, other_neighbours: Feed) -> list[bool]:
    """Return, for each tap, whether a sample's vector changes with the rest of its batch."""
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
