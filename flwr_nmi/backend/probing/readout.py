"""Settle how the predictions are read: their task, the units that are compared, their labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from flwr_nmi.backend.probing.predictions import find_layout, find_scale
from flwr_nmi.backend.probing.tracing import ForwardTrace
from flwr_nmi.backend.probing.user_functions import EmbedAndPredict
from flwr_nmi.backend.public_data.batches import Batch, Path, at, show_path, tensors_in
from flwr_nmi.backend.public_data.feeds import IGNORED_LABEL, Feed
from flwr_nmi.backend.public_data.labels import IGNORED_PIXEL, find_labels
from flwr_nmi.backend.running.plan import Call, Readout
from flwr_nmi.backend.tasks import LANGUAGE, REGRESSION, Task, TaskClues, infer_task
from flwr_nmi.metrics.arrays import Floats, Mask
from flwr_nmi.runtime.guard import logger

# The units that are compared: enough for a mean to settle, within a budget for wide outputs.
_MOST_UNITS, _FEWEST_UNITS, _MOST_VALUES = 1 << 14, 256, 1 << 23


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
    labels = (  # on the CPU first, as MPS has no float64
        torch.cat([feed.pick(_by_unit(readout, feed)) for feed in feeds]).cpu().double().numpy()
    )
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
