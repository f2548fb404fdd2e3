"""Settle how a model's predictions and their labels are read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flwr_nmi.backend.frameworks.function_model import facts_of
from flwr_nmi.backend.payloads.adapters import count_virtual_tokens
from flwr_nmi.backend.probing.functions import EmbedAndPredict
from flwr_nmi.backend.probing.output_forms import find_layout, find_scale
from flwr_nmi.backend.probing.tracing import ForwardTrace
from flwr_nmi.backend.public_data.batches import Batch, Path, at, show_path, tensors_in
from flwr_nmi.backend.public_data.coding import (
    LabelCoding,
    distinct_labels,
    find_coding,
    find_other_labels,
    refusal,
)
from flwr_nmi.backend.public_data.feeds import Feed
from flwr_nmi.backend.public_data.labels import find_labels, label_columns
from flwr_nmi.backend.running.plan import Call, Readout
from flwr_nmi.backend.tasks import REGRESSION, Task, TaskClues, settle_task

# The units that are compared: enough for a mean to settle, within a budget for wide outputs.
_MOST_UNITS = 1 << 14
_FEWEST_UNITS = 256
_MOST_VALUES = 1 << 23


def plan_readout(
    trace: ForwardTrace,
    path: Path,
    task: Task | None,
    inputs: Mapping[Path, str],
    blocks: Sequence[Batch],
) -> Readout | None:
    """Settle what the predictions at `path` mean, and where their labels are.

    `blocks` hold all the public data. Raise `ValueError` if its labels fit no reading.
    """
    tensor = at(trace.result, path)
    data = blocks[0]
    given = {place for place, name in inputs.items() if name != "labels"}
    labels = find_labels(data, given, tensor, trace.rows)
    likeliest = labels or next(iter(label_columns(data, given)), None)
    column = tensors_in(data).get(likeliest) if likeliest else None
    layout = find_layout(trace, path, task.channels_first if task else tensor.ndim > 3, column)
    if layout is None:
        return None
    if tensor.ndim == 3:
        layout = replace(layout, virtual_tokens=count_virtual_tokens(trace.model))
    _, units, width = layout(tensor, trace.rows).shape
    first = next(iter(tensors_in(trace.batch).values()), torch.empty(0))
    mirrors_input = first.is_floating_point() and first.numel() == tensor.numel()
    if labels is None:
        labels = find_other_labels(data, given, units, width)
    are_values = labels is not None and _has_values(at(data, labels), units * width)
    coding = LabelCoding()
    if labels and task is not REGRESSION and not (are_values and width > 1):
        coding = _code_labels(trace, blocks, labels, width, may_be_values=are_values and not task)
    clues = TaskClues(
        units=units,
        width=width,
        channels_first=layout.output_axis != tensor.ndim - 1,
        scale=find_scale(trace, path, layout),
        takes_tokens=not first.is_floating_point() and first.ndim == 2,
        mirrors_input=mirrors_input,
        is_a_map=tensor.ndim > 3,
        labels=None if labels is None else coding.numbers(at(data, labels)),
        problem_type=getattr(getattr(trace.model, "config", None), "problem_type", None),
    )
    task, is_sure = settle_task(task, clues)
    return Readout(
        path, layout, width, units, clues.scale, task, not is_sure, labels, are_values, coding
    )


def _has_values(column: Any, count: int) -> bool:
    return isinstance(column, Tensor) and column[0].numel() == count


def _code_labels(
    trace: ForwardTrace, blocks: Sequence[Batch], path: Path, width: int, may_be_values: bool
) -> LabelCoding:
    """Match the labels to the outputs, or raise `ValueError`.

    A single output `may_be_values` to be estimated, and otherwise stands for two classes.
    """
    labels = distinct_labels(blocks, path)
    are_fractions = any(isinstance(label, float) and not label.is_integer() for label in labels)
    known = facts_of(trace.model).classes
    if are_fractions and width == 1 and not known:
        return LabelCoding()  # targets, or soft labels
    coding = find_coding(labels, max(width, 2), known)
    if coding is None and not may_be_values:
        raise refusal(labels, max(width, 2), known)
    return coding or LabelCoding()


def describe_readout(readout: Readout, call: Call) -> str:
    path = readout.path[1:] if isinstance(call, EmbedAndPredict) else readout.path
    place = show_path("output", path)
    return f"{place}, {readout.width:,} {readout.scale} for each {readout.task.unit}"


def choose_units(feeds: Sequence[Feed], units: Sequence[int], width: int, seed: int) -> list[Feed]:
    """Return the feeds, each with its part of one fixed sample of the real units."""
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
