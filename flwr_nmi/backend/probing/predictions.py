"""Find the predictions among all that a model returns."""

from collections.abc import Mapping

from torch import Tensor

from flwr_nmi.backend.probing.layers import heads
from flwr_nmi.backend.probing.tracing import ForwardTrace
from flwr_nmi.backend.public_data.batches import Path, at, show_path, tensors_in
from flwr_nmi.backend.public_data.labels import find_labels
from flwr_nmi.runtime.text import words_in

_PREDICTION_KEYS = (
    "logits", "logit", "out", "output", "pred", "preds", "prediction", "predictions",
)  # fmt: skip
_FEATURE_KEYS = ("last_hidden_state", "sentence_embedding")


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
    """Return whether a head is named auxiliary, or another of its shape reads from deeper."""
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
