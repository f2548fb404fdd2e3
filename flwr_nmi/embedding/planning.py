"""Try the model on a few public rows, to learn how to embed with it or to fail early."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from flwr_nmi.draws import PrivateGenerator, undoing_shared_draws
from flwr_nmi.embedding import batches
from flwr_nmi.embedding.batches import Batch
from flwr_nmi.embedding.calling import Call, possible_calls
from flwr_nmi.embedding.data import PublicData
from flwr_nmi.embedding.embedder import Embedder, Plan, Randomness
from flwr_nmi.embedding.layers import ForwardTrace, Tap, trace
from flwr_nmi.guard import logger
from flwr_nmi.memory import require_memory
from flwr_nmi.records import UnscorableError
from flwr_nmi.text import describe
from flwr_nmi.weights.models import clone_model

# Values in a batch's largest activation: on a CPU, few enough to stay in cache, and
# enough to pay for laying out the weights, which convolutions do anew for every batch.
_CPU_BATCH_VALUES = 1 << 21
_ACCELERATOR_BATCH_VALUES = 1 << 25
_BATCH_SIZES = (8, 2_048)
_MAX_CLASSES = 4_096
_LIVE_EMBEDDINGS = 12  # the reference's, the starting model's, and the workers' own
_SHARED_DRAWS = (
    "NMI: the model draws from NumPy's or Python's global generator in eval mode. Scoring has to "
    "seed and restore it, so other threads may repeat their numbers; draw with torch instead."
)


def plan_embedding(
    model: nn.Module,
    data: PublicData,
    layers: Sequence[str],
    embed_fn: Call | None,
    batch_size: int | None,
    device: torch.device,
    seed: int = 0,
) -> Plan:
    """Raises `ValueError` for a wrong set-up."""
    probe = clone_model(model).to(device).eval()
    dtype = next((p.dtype for p in probe.parameters() if p.is_floating_point()), torch.float32)

    def place(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    blocks = [batches.map_tensors(place, block) for block in data.blocks]
    _check_finite(blocks)
    size = batches.count_rows(blocks[0])
    two, three = (batches.take(blocks[0], [i % size for i in range(n)]) for n in (2, 3))
    versions = _versions(three)
    with torch.no_grad(), PrivateGenerator(seed) as private, undoing_shared_draws() as shared:
        call = _find_call(probe, two, embed_fn)
        traced = ForwardTrace(
            trace(probe, call, batches.fresh(two)), trace(probe, call, batches.fresh(three))
        )

    taps = [traced.output_tap("embed_fn")] if embed_fn else _choose_taps(traced, layers)
    stops_early = traced.can_stop_early(taps)
    output = None if stops_early or embed_fn else _class_scores(traced)
    require_memory(
        _LIVE_EMBEDDINGS * 4 * data.samples * sum(tap.width for tap in taps),
        f"embedding {data.samples:,} samples",
        "lower max_samples or watch a narrower layer",
    )
    randomness = Randomness.TORCH if private.was_used else Randomness.NONE
    if shared.happened:
        randomness = Randomness.SHARED
        logger.warning(_SHARED_DRAWS)
    plan = Plan(
        call,
        [three],
        taps,
        output,
        stops_early,
        channels_last=False,
        copies_input=_versions(three) != versions,
        randomness=randomness,
        seed=seed,
        # embed_fn may share a tokenizer or a hook's output between models.
        thread_safe=randomness is Randomness.NONE and embed_fn is None,
    )
    if device.type == "cpu" and _suits_channels_last(probe, plan, device):
        plan = replace(plan, channels_last=True)
    return replace(plan, batches=batches.split(blocks, batch_size or _batch_size(traced, device)))


def _find_call(model: nn.Module, batch: Batch, embed_fn: Call | None) -> Call:
    errors = []
    for call in [embed_fn] if embed_fn else possible_calls(model, batch):
        try:
            call(model, batches.map_tensors(torch.clone, batch))
        except Exception as error:
            errors.append(error)
        else:
            return call
    raise ValueError(
        f"{'embed_fn' if embed_fn else type(model).__name__} cannot take a batch of the data, "
        f"{_outline(batch)} ({describe(errors[0])}); prepare the data as for training, "
        "or call the model your way in embed_fn(model, batch)"
    ) from errors[0]


def _choose_taps(traced: ForwardTrace, layers: Sequence[str]) -> list[Tap]:
    return [traced.named_tap(layer) for layer in layers] or [traced.default_tap()]


def _class_scores(traced: ForwardTrace) -> Tap | None:
    """The model's output, unless it is not one row a sample or is as wide as a vocabulary."""
    try:
        tap = traced.output_tap()
    except ValueError:
        return None
    return tap if tap.width <= _MAX_CLASSES else None


def _batch_size(traced: ForwardTrace, device: torch.device) -> int:
    values = _CPU_BATCH_VALUES if device.type == "cpu" else _ACCELERATOR_BATCH_VALUES
    return int(np.clip(values // max(traced.peak_values, 1), *_BATCH_SIZES))


def _suits_channels_last(model: nn.Module, plan: Plan, device: torch.device) -> bool:
    """Convolutions and pooling are faster that way, but a model that calls view() may break."""
    if plan.randomness is not Randomness.NONE or not any(
        isinstance(m, nn.Conv2d) for m in model.modules()
    ):
        return False
    try:
        plain, tuned = (
            Embedder(model, replace(plan, channels_last=choice), device).embed({}).layers
            for choice in (False, True)
        )
    except (RuntimeError, UnscorableError):
        return False
    pairs = zip(plain, tuned, strict=True)
    return all(np.abs(a - b).max() <= 1e-4 * np.abs(a).max() for a, b in pairs)


def _check_finite(blocks: list[Batch]) -> None:
    for block in blocks:
        if any(isinstance(c, Tensor) and c.isnan().any() for c in batches.columns(block)):
            raise ValueError("data contains NaN; drop or fill those samples")


def _versions(batch: Batch) -> list[int]:
    """Counters that torch raises whenever a tensor is changed in place."""
    return [column._version for column in batches.columns(batch) if isinstance(column, Tensor)]


def _outline(batch: Batch) -> str:
    def outline(column: object) -> str:
        if not isinstance(column, Tensor):
            return "text"
        return f"{str(column.dtype).removeprefix('torch.')}{list(column.shape)}"

    return str(batches.map_columns(outline, batch)).replace("'", "")
