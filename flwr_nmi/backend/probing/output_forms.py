"""Find the form of a model's predictions: their axes, and whether they are probabilities."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from flwr_nmi.backend.frameworks.function_model import FunctionModel, facts_of
from flwr_nmi.backend.probing.layers import CONVOLUTIONS, heads
from flwr_nmi.backend.probing.tracing import ForwardTrace
from flwr_nmi.backend.public_data.batches import Path, at, tensors_in
from flwr_nmi.backend.running.plan import OutputAxes
from flwr_nmi.backend.tasks import Scale

_PERTURBATION = 30.0  # a change of weights that would throw any raw output far out of [0, 1]


def find_layout(
    trace: ForwardTrace, path: Path, channels_first: bool, labels: Tensor | None
) -> OutputAxes | None:
    """Return where the predictions keep their samples and their outputs, if that is found.

    The outputs lie along the axis that is as long as the last layer is wide.
    """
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
    """Return the axis of the classes, for a function, which shows no layers.

    The other axes must be those of the labels, or else of the inputs.
    """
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
    """Tell probabilities from raw values: they stay in [0, 1] whatever the weights are."""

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
    """Add noise to the weights that make the output, for the length of the context."""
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
