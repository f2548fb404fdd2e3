"""Find the predictions in what a model returns, and settle how they and their labels are read."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flwr_nmi.backend.frameworks.function_model import FunctionModel, facts_of
from flwr_nmi.backend.payloads.adapters import count_virtual_tokens
from flwr_nmi.backend.probing.layers import CONVOLUTIONS, heads
from flwr_nmi.backend.probing.tracing import ForwardTrace
from flwr_nmi.backend.probing.trials import EmbedAndPredict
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
from flwr_nmi.backend.running.plan import Call, OutputAxes, Readout
from flwr_nmi.backend.tasks import REGRESSION, Scale, Task, TaskClues, settle_task
from flwr_nmi.runtime.text import words_in

_PREDICTION_KEYS: tuple[str, ...] = ("logits", "logit", "out", "output")
_PREDICTION_KEYS += ("pred", "preds", "prediction", "predictions")
_FEATURE_KEYS = ("last_hidden_state", "sentence_embedding")
_PERTURBATION = 30.0  # a change of weights that would throw any raw output far out of [0, 1]
# The units that are compared: enough for a mean to settle, within a budget for wide outputs.
_MOST_UNITS = 1 << 14
_FEWEST_UNITS = 256
_MOST_VALUES = 1 << 23


class AmbiguousOutputError(ValueError):
    """Several parts of the output may be the predictions."""


def find_predictions(trace: ForwardTrace, root: Path, inputs: Mapping[Path, str]) -> Path | None:
    """Return the place of the predictions under `root` of the result, if it holds any."""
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


def find_layout(
    trace: ForwardTrace, path: Path, channels_first: bool, labels: Tensor | None
) -> OutputAxes | None:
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
    if len(axes) > 1 and isinstance(trace.model, FunctionModel):
        return OutputAxes(batch_axis, _class_axis_of_a_function(trace, tensor, labels))
    candidates = fitting or axes
    candidates = _axes_that_labels_lack(tensor, labels, candidates) or candidates
    return OutputAxes(batch_axis, candidates[0 if channels_first else -1])


def _axes_that_labels_lack(output: Tensor, labels: Tensor | None, axes: Sequence[int]) -> list[int]:
    """Return those of `axes` without which the outputs have the shape of the labels."""
    if labels is None:
        return []
    wanted = [size for size in labels.shape[1:] if size != 1]
    return [axis for axis in axes if [n for n in _without(output, axis) if n != 1] == wanted]


def _class_axis_of_a_function(trace: ForwardTrace, output: Tensor, labels: Tensor | None) -> int:
    """A function shows no layers. So the other axes must be the labels', or else the inputs'."""
    if stated := facts_of(trace.model).class_axis:
        return stated % output.ndim
    ends = [1, output.ndim - 1]
    fitting = _axes_that_labels_lack(output, labels, ends) or ends
    if len(fitting) > 1:
        given = next(iter(tensors_in(trace.batch).values()), torch.empty(0))
        sizes = list(given.shape[1:])
        count = output.ndim - 2
        of_the_inputs = {1: sizes[-count:], output.ndim - 1: sizes[:count]}
        fitting = [axis for axis in ends if _without(output, axis) == of_the_inputs[axis]]
    if len(fitting) != 1:
        raise ValueError(
            f"the predictions have shape {tuple(output.shape[1:])} for each sample, and the "
            "shapes of the inputs and labels do not show where the classes or outputs lie; "
            "pass FunctionModel(..., class_axis=-1) if they are last, or class_axis=1"
        )
    return fitting[0]


def _without(output: Tensor, axis: int) -> list[int]:
    return [size for place, size in enumerate(output.shape) if place not in (0, axis)]


def find_scale(trace: ForwardTrace, path: Path, layout: OutputAxes) -> Scale:
    """Probabilities stay between 0 and 1, however much the weights are changed."""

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
    moved = list(head.module.parameters() if head else trace.flow.used.values())
    moved = [parameter for parameter in moved if head or parameter.requires_grad]
    saved = [parameter.clone() for parameter in moved]
    for parameter in moved:
        noise = size * torch.randn(parameter.shape, generator=torch.Generator())
        may_be_a_variance = head is None and parameter.ndim < 2
        parameter.add_((noise.abs() if may_be_a_variance else noise).to(parameter))
    try:
        yield
    finally:
        for parameter, value in zip(moved, saved, strict=True):
            parameter.copy_(value)


def _final_parts(trace: ForwardTrace, parts: Mapping[Path, Tensor]) -> list[Path]:
    """Return the parts that no other is computed from.

    Features use a subset of the logits' parameters.
    """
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
    """Return whether it is named so, or another head of its shape reads from deeper in
    the model.
    """
    head = next(heads(trace, parts[path]), None)
    if words_in(f"{path} {head and head.name}") & {"aux", "auxiliary"}:
        return True
    rivals = (next(heads(trace, t), None) for t in parts.values() if t.shape == parts[path].shape)
    trunk = head.source.uses if head else 0
    return any(r and r.source.uses != trunk and r.source.uses & trunk == trunk for r in rivals)


def _fits_the_labels(trace: ForwardTrace, inputs: Mapping[Path, str], output: Tensor) -> bool:
    """Return whether the labels fit it, and no narrower part of the result."""

    def fits(tensor: Tensor) -> bool:
        return find_labels(trace.batch, inputs, tensor, trace.rows) is not None

    parts = tensors_in(trace.result).values()
    narrower = (part for part in parts if trace.rows < part.numel() < output.numel())
    return fits(output) and not any(map(fits, narrower))


def plan_readout(
    trace: ForwardTrace,
    path: Path,
    task: Task | None,
    inputs: Mapping[Path, str],
    blocks: Sequence[Batch],
) -> Readout | None:
    """`blocks` hold all the public data. Raise `ValueError` if its labels fit no reading."""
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
    """One output `may_be_values` to be estimated, or else stands for two classes."""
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
    place = show_path("output", readout.path[isinstance(call, EmbedAndPredict) :])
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
