"""Find the predictions in what a model returns, and learn how to read them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from flwr_nmi.backend.probing.layers import CONVOLUTIONS, heads
from flwr_nmi.backend.probing.tracing import ForwardTrace
from flwr_nmi.backend.public_data.batches import Path, at, show_path, tensors_in
from flwr_nmi.backend.public_data.labels import find_labels
from flwr_nmi.backend.running.plan import OutputAxes
from flwr_nmi.backend.tasks import Scale
from flwr_nmi.runtime.text import words_in

_PREDICTION_KEYS = (
    "logits",
    "logit",
    "out",
    "output",
    "pred",
    "preds",
    "prediction",
    "predictions",
)
_FEATURE_KEYS = ("last_hidden_state", "sentence_embedding")
_PERTURBATION = 30.0  # a change of weights that would throw any raw output far out of [0, 1]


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

    narrower = (
        t for t in tensors_in(trace.result).values() if trace.rows < t.numel() < output.numel()
    )
    return fits(output) and not any(map(fits, narrower))
