"""Find the predictions in what a model returns, and settle how they and their labels are read."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flwr_nmi.backend.probing.layers import CONVOLUTIONS, heads
from flwr_nmi.backend.probing.tracing import ForwardTrace
from flwr_nmi.backend.probing.trials import EmbedAndPredict
from flwr_nmi.backend.public_data.batches import Batch, Path, at, show_path, tensors_in
from flwr_nmi.backend.public_data.feeds import IGNORED_LABEL, Feed
from flwr_nmi.backend.public_data.labels import IGNORED_PIXEL, find_labels
from flwr_nmi.backend.running.plan import Call, OutputAxes, Readout
from flwr_nmi.backend.tasks import LANGUAGE, REGRESSION, Scale, Task, TaskClues, infer_task
from flwr_nmi.metrics.arrays import Floats, Mask
from flwr_nmi.runtime.guard import logger
from flwr_nmi.runtime.text import words_in

_PREDICTION_KEYS: tuple[str, ...] = ("logits", "logit", "out", "output")
_PREDICTION_KEYS += ("pred", "preds", "prediction", "predictions")
_FEATURE_KEYS = ("last_hidden_state", "sentence_embedding")
_PERTURBATION = 30.0  # a change of weights that would throw any raw output far out of [0, 1]
# The units that are compared: enough for a mean to settle, within a budget for wide outputs.
_MOST_UNITS, _FEWEST_UNITS, _MOST_VALUES = 1 << 14, 256, 1 << 23


class AmbiguousOutputError(ValueError):
    """Several parts of the output may be the predictions."""


def find_predictions(trace: ForwardTrace, root: Path, inputs: Mapping[Path, str]) -> Path | None:
    """The place of the predictions under `root` of the result, if it holds any."""
    parts = {
        path: tensor
        for path, tensor in tensors_in(at(trace.result, root), root).items()
        if tensor.is_floating_point() and any(size % trace.rows == 0 for size in tensor.shape)
    }
    for key in _PREDICTION_KEYS:
        if (*root, key) in parts:
            return (*root, key)
    if not parts or any((*root, key) in parts for key in _FEATURE_KEYS):
        return None
    paths = _final_parts(trace, parts)
    paths = [p for p in paths if not _is_auxiliary(trace, p, parts)] or paths
    labelled = [p for p in paths if _fits_the_labels(trace, inputs, parts[p])]
    paths = labelled or paths
    if len(paths) > 1:
        places = " and ".join(show_path("output", path[len(root) :]) for path in paths[:3])
        raise AmbiguousOutputError(
            f"{places} of {type(trace.model).__name__} may each be its predictions; "
            "pass output_fn(model, batch) returning the one that matters"
        )
    return paths[0]


def find_layout(trace: ForwardTrace, path: Path, channels_first: bool) -> OutputAxes | None:
    """The outputs lie along the axis that is as long as the last layer is wide."""
    tensor = at(trace.result, path)
    batch_axis = trace.batch_axis(tuple(tensor.shape), lambda batch: at(trace.run(batch), path))
    if batch_axis is None:
        return None
    axes = [axis for axis in range(tensor.ndim) if axis != batch_axis]
    width = None
    if (head := next(heads(trace, tensor), None)) and head.output:
        channels_first = isinstance(head.module, CONVOLUTIONS)
        width = head.output[1 if channels_first else -1]
    fitting = [axis for axis in axes if tensor.shape[axis] == width]
    if not axes or (width == 1 and not fitting and len(axes) > 1):
        return OutputAxes(batch_axis, None)
    return OutputAxes(batch_axis, (fitting or axes)[0 if channels_first else -1])


def find_scale(trace: ForwardTrace, path: Path, layout: OutputAxes) -> Scale:
    """Probabilities stay between 0 and 1, however much the last layer's weights are changed."""

    def read(result: Any) -> Tensor:
        return layout(at(result, path), trace.rows).float()

    seen = [read(trace.result)]
    for size in (_PERTURBATION, -_PERTURBATION):
        if _is_in_unit_range(seen[-1]):
            with _perturbed(trace, at(trace.result, path), size):
                seen.append(read(trace.run(trace.batch)))
    if not _is_in_unit_range(seen[-1]):
        return Scale.RAW
    sums = torch.cat(seen).sum(dim=-1)
    is_softmax = seen[0].shape[-1] > 1 and not ((sums - 1).abs() > 0.02).any()
    return Scale.SOFTMAX if is_softmax else Scale.SIGMOID


def _is_in_unit_range(values: Tensor) -> bool:
    return not ((values < 0) | (values > 1.001)).any()


@contextmanager
def _perturbed(trace: ForwardTrace, output: Tensor, size: float) -> Iterator[None]:
    head = next(heads(trace, output), None)
    moved = list(head.module.parameters()) if head else list(trace.flow.used.values())[-2:]
    saved = [parameter.clone() for parameter in moved]
    for parameter in moved:
        noise = torch.randn(parameter.shape, generator=torch.Generator())
        parameter.add_(noise.to(parameter), alpha=size)
    try:
        yield
    finally:
        for parameter, value in zip(moved, saved, strict=True):
            parameter.copy_(value)


def _final_parts(trace: ForwardTrace, parts: Mapping[Path, Tensor]) -> list[Path]:
    """The parts that no other is computed from. Features use a subset of the logits' parameters."""
    firsts: dict[tuple[int, int], Path] = {}  # logits and their softmax count once
    for path, tensor in parts.items():
        uses = trace.flow.origin(tensor).uses
        if uses or len(parts) == 1:
            firsts.setdefault((uses, tensor.numel()), path)
    last = [
        path
        for (uses, _), path in firsts.items()
        if not any(other != uses and other & uses == uses for other, _ in firsts)
    ]
    return last or [next(iter(parts))]


def _is_auxiliary(trace: ForwardTrace, path: Path, parts: Mapping[Path, Tensor]) -> bool:
    """Whether it is named so, or another head of its shape reads from deeper in the model."""
    head = next(heads(trace, parts[path]), None)
    if words_in(f"{path} {head and head.name}") & {"aux", "auxiliary"}:
        return True
    rivals = (next(heads(trace, t), None) for t in parts.values() if t.shape == parts[path].shape)
    trunk = head.source.uses if head else 0
    return any(r and r.source.uses != trunk and r.source.uses & trunk == trunk for r in rivals)


def _fits_the_labels(trace: ForwardTrace, inputs: Mapping[Path, str], output: Tensor) -> bool:
    """Whether the labels fit it, and no narrower part of the result."""

    def fits(tensor: Tensor) -> bool:
        return find_labels(trace.batch, inputs, tensor, trace.rows) is not None

    parts = tensors_in(trace.result).values()
    narrower = (part for part in parts if trace.rows < part.numel() < output.numel())
    return fits(output) and not any(map(fits, narrower))


def plan_readout(
    trace: ForwardTrace, path: Path, task: Task | None, inputs: Mapping[Path, str], data: Batch
) -> Readout | None:
    """`data` is a larger batch than the trace's, to read the labels from."""
    tensor = at(trace.result, path)
    layout = find_layout(trace, path, task.channels_first if task else tensor.ndim > 3)
    if layout is None:
        return None
    _, units, width = layout(tensor, trace.rows).shape
    scale, is_sure = find_scale(trace, path, layout), True
    given = {place for place, name in inputs.items() if name != "labels"}
    labels = find_labels(data, given, tensor, trace.rows)
    if task is None:
        first = next(iter(tensors_in(trace.batch).values()), torch.empty(0))
        clues = TaskClues(
            units=units,
            width=width,
            channels_first=layout.output_axis != tensor.ndim - 1,
            scale=scale,
            takes_tokens=not first.is_floating_point() and first.ndim == 2,
            mirrors_input=first.is_floating_point() and first.numel() == tensor.numel(),
            labels=None if labels is None else at(data, labels),
            problem_type=getattr(getattr(trace.model, "config", None), "problem_type", None),
        )
        task, is_sure = infer_task(clues)
    are_values = labels is not None and at(data, labels)[: trace.rows].numel() == tensor.numel()
    return Readout(path, layout, width, units, scale, task, not is_sure, labels, are_values)


def describe_readout(readout: Readout, call: Call) -> str:
    place = show_path("output", readout.path[isinstance(call, EmbedAndPredict) :])
    return f"{place}, {readout.width:,} {readout.scale} for each {readout.task.unit}"


def choose_units(feeds: Sequence[Feed], units: Sequence[int], width: int, seed: int) -> list[Feed]:
    """The feeds, each with its part of one fixed sample of the real units."""
    real = [feed.real_units(count) for feed, count in zip(feeds, units, strict=True)]
    ends = np.cumsum([int(mask.sum()) for mask in real])
    samples = sum(feed.kept for feed in feeds)
    wanted = min(max(_MOST_UNITS, samples), max(_FEWEST_UNITS, _MOST_VALUES // width))
    if set(units) == {1} and wanted >= samples:
        return list(feeds)
    chosen = np.sort(np.random.default_rng(seed).choice(ends[-1], min(wanted, ends[-1]), False))
    parts = np.split(chosen, np.searchsorted(chosen, ends[:-1]))
    return [
        replace(feed, chosen=mask.nonzero()[torch.from_numpy(part - start)])
        for feed, mask, part, start in zip(feeds, real, parts, [0, *ends[:-1]], strict=True)
    ]


@dataclass(frozen=True)
class GroundTruth:
    """`labels` has a row for each unit at which `is_labelled` is true."""

    labels: Floats
    is_labelled: Mask


def read_truth(readout: Readout | None, feeds: Sequence[Feed]) -> GroundTruth | None:
    """`None` without labels, and for placeholders that are all the same."""
    if readout is None or readout.labels is None:
        return None
    picked = torch.cat([feed.pick(_by_unit(readout, feed)) for feed in feeds])
    labels = picked.cpu().double().numpy()  # on the CPU first, as MPS has no float64
    is_labelled = np.isfinite(labels).all(axis=1)
    if readout.task is not REGRESSION:
        classes = max(readout.width, 2)
        is_ignored = (labels < 0) | ((labels == IGNORED_PIXEL) & (labels >= classes))
        is_labelled &= ~is_ignored.any(axis=1)
        if (labels[is_labelled] >= classes).any():
            logger.warning(
                "NMI: there is no accuracy, as the public labels reach %g and the model has %d "
                "classes; number the classes from 0.",
                labels[is_labelled].max(),
                classes,
            )
            return None
    labels = labels[is_labelled]
    return GroundTruth(labels, is_labelled) if len(labels) and (labels != labels[0]).any() else None


def _by_unit(readout: Readout, feed: Feed) -> Tensor:
    labels = at(feed.batch, readout.labels or ())
    if readout.labels_are_values and readout.width > 1:
        return readout.layout(labels, feed.rows)
    if readout.task is LANGUAGE and _repeats_the_text(labels, readout, feed):
        labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
    by_unit: Tensor = labels.reshape(feed.rows, -1, 1)
    return by_unit


def _repeats_the_text(labels: Tensor, readout: Readout, feed: Feed) -> bool:
    """A causal model is given its own input as labels, and each position predicts the next."""
    others = (part for path, part in tensors_in(feed.batch).items() if path != readout.labels)
    texts = (other for other in others if other.shape == labels.shape)
    return any(bool(((text == labels) | (labels < 0)).all()) for text in texts)
