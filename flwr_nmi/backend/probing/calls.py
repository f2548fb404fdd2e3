"""Find how to call a model, by trying each way in which it may take a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from flwr_nmi.backend.probing.signatures import BoundCall, Signature, possible_calls
from flwr_nmi.backend.public_data import batches
from flwr_nmi.backend.public_data.batches import LABEL_KEYS, Batch, Path, show_path, tensors_in
from flwr_nmi.backend.public_data.labels import fits_output
from flwr_nmi.backend.public_data.padding import (
    find_padding,
    means_mask,
)
from flwr_nmi.backend.running.plan import Call
from flwr_nmi.runtime.text import describe

_OWN_CALL = "call the model your way in output_fn(model, batch) or embed_fn(model, batch)"


class NoCallError(ValueError):
    """The model, or the user's function, cannot take the batch."""


@dataclass(frozen=True)
class _Run:
    call: BoundCall
    outputs: list[Tensor]


def choose_call(model: nn.Module, trials: Sequence[Batch], lengths: Path | None) -> BoundCall:
    """Return the call that runs on the trial batches, and passes no labels.

    `lengths` is where the batches hold their sequences' lengths, if they do. Raise `ValueError` if
    no call runs, or if it would take a guess to choose.
    """
    signature = Signature(model)
    batch = trials[-1]
    chosen = None
    errors = []
    for call in possible_calls(signature, batch):
        if chosen and not _drops_last(chosen.call, call):
            break
        try:
            output = [try_call(call, model, trial, type(model).__name__) for trial in trials][-1]
        except NoCallError as error:
            errors.append(error)
            continue
        run = _Run(call, list(tensors_in(output).values()))
        if chosen and not _passes_labels(chosen, run, batch, lengths):
            break
        chosen = run
    if chosen is None:
        raise errors[0]
    if signature.lengths and lengths and not _passes(chosen.call, lengths):
        cause = f" ({describe(errors[-1].__cause__ or errors[-1])})" if errors else ""
        raise NoCallError(
            f"{show_path('batch', lengths)} holds lengths, but the model cannot be given them as "
            f'"{signature.lengths}"{cause}; {_OWN_CALL}'
        )
    _check_mask_is_passed(chosen.call, signature, batch)
    return chosen.call


def try_call(call: Call, model: nn.Module, batch: Batch, name: str) -> Any:
    """Make a call on a copy of the batch, or raise `NoCallError` with a remedy."""
    try:
        return call(model, batches.duplicate(batch))
    except Exception as error:
        raise NoCallError(
            f"{name} cannot take a batch of the data, {_outline(batch)} ({describe(error)}); "
            f"prepare the data as for training, pass batch_size if it needs one, or {_OWN_CALL}"
        ) from error


def _drops_last(longer: BoundCall, shorter: BoundCall) -> bool:
    """Return whether `shorter` is `longer` less some of a tuple's parts."""
    dropped = longer.arguments.keys() - shorter.arguments.keys()
    by_position = all(path and isinstance(path[-1], int) for path in dropped)
    return by_position and shorter.arguments.items() < longer.arguments.items()


def _passes_labels(longer: _Run, shorter: _Run, batch: Batch, lengths: Path | None) -> bool:
    """Return whether what only the longer call passes is the labels, and what comes after them."""
    columns = tensors_in(batch)
    extra = min(longer.call.arguments.keys() - shorter.call.arguments.keys())
    parameter = longer.call.arguments[extra]
    if parameter in LABEL_KEYS:
        return True
    if extra not in columns or extra == lengths or means_mask(parameter):
        return False
    fitting = [p for p in columns if any(fits_output(columns[p], o) for o in shorter.outputs)]
    labels = max((path for path in fitting if path not in shorter.call.arguments), default=None)
    if labels is None or labels > extra:
        return False
    if columns[extra].is_floating_point() and not _agree(longer, shorter):
        raise ValueError(
            f'{show_path("batch", extra)} may be the labels or the input "{parameter}": '
            f"{longer.call} and {shorter.call} both run, and disagree; {_OWN_CALL}"
        )
    return True


def _agree(first: _Run, second: _Run) -> bool:
    pairs = zip(first.outputs, second.outputs, strict=False)
    return all(a.shape == b.shape and torch.allclose(a, b, atol=1e-6) for a, b in pairs)


def _check_mask_is_passed(call: BoundCall, signature: Signature, batch: Batch) -> None:
    padding = find_padding(batch, call.arguments)
    if signature.mask and padding and padding.kind == "mask" and not _passes(call, padding.path):
        raise ValueError(
            f"{show_path('batch', padding.path)} is a mask, but the model cannot be given it as "
            f'"{signature.mask}" without a guess; {_OWN_CALL}'
        )


def _passes(call: BoundCall, path: Path) -> bool:
    return any(path[: len(argument)] == argument for argument in call.arguments)


def _outline(batch: Batch) -> str:
    shapes = (
        f"{str(column.dtype).removeprefix('torch.')}{list(column.shape)}"
        + (f" at {show_path('', path)}" if path else "")
        for path, column in tensors_in(batch).items()
    )
    return ", ".join(shapes) or type(batch).__name__
