"""How a model's predictions are read: their place, their task, and which units are compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flwr_nmi.embedding.batches import Batch, Path, at, show_path, tensors_in
from flwr_nmi.embedding.calling import Call
from flwr_nmi.embedding.feeds import Feed
from flwr_nmi.embedding.functions import EmbedAndPredict
from flwr_nmi.embedding.labels import find_labels
from flwr_nmi.embedding.outputs import OutputAxes, find_layout, find_scale
from flwr_nmi.embedding.tracing import ForwardTrace
from flwr_nmi.tasks.inference import TaskClues, infer_task
from flwr_nmi.tasks.task import Scale, Task

# The units that are compared: enough for a mean to settle, within a budget for wide outputs.
_MOST_UNITS, _FEWEST_UNITS, _MOST_VALUES = 1 << 14, 256, 1 << 23


@dataclass(frozen=True)
class Readout:
    """Where a model's predictions are, and what they mean.

    A sample has `units` predictions (its pixels or tokens, or one), each `width` wide. The task
    `is_assumed` if it was inferred from their shape alone.
    """

    path: Path
    layout: OutputAxes
    width: int
    units: int
    scale: Scale
    task: Task
    is_assumed: bool
    labels: Path | None
    labels_are_values: bool  # one for each output, as against a class number for each unit

    def __call__(self, result: Any, feed: Feed) -> Tensor:
        """A new float32 tensor of shape (n_units, width)."""
        values = self.layout(at(result, self.path).detach(), feed.rows)
        return feed.pick(values).to(torch.float32, copy=True)

    def describe(self, call: Call) -> str:
        place = show_path("output", self.path[isinstance(call, EmbedAndPredict) :])
        return f"{place}, {self.width:,} {self.scale} for each {self.task.unit}"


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
