"""The ways in which a model may take a batch."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from flwr_nmi.embedding.batches import Batch

Call = Callable[[nn.Module, Batch], Any]

LABEL_KEYS = ("label", "labels", "label_ids", "target", "targets", "y")


def possible_calls(model: nn.Module, batch: Batch) -> Iterator[Call]:
    """Calls that might fit, the likeliest first."""
    if isinstance(batch, dict):
        yield from _calls_with_dict(model, batch)
    elif isinstance(batch, tuple):
        for call in possible_calls(model, batch[0]):
            yield _on_first(call)
        if len(batch) > 2:
            yield lambda model, batch: model(*batch[:-1])
        yield lambda model, batch: model(*batch)
    yield lambda model, batch: model(batch)


def attention_mask(batch: Batch) -> Tensor | None:
    """The batch's mask of real tokens, if it has one."""
    inputs = batch[0] if isinstance(batch, tuple) else batch
    return inputs.get("attention_mask") if isinstance(inputs, dict) else None


def _calls_with_dict(model: nn.Module, batch: dict[str, Any]) -> Iterator[Call]:
    inputs = [k for k, v in batch.items() if isinstance(v, Tensor) and k not in LABEL_KEYS]
    try:
        parameters = list(inspect.signature(model.forward).parameters)
    except ValueError:  # TorchScript
        parameters = []
    if named := [key for key in inputs if key in parameters]:
        if "kwargs" in parameters:  # wrappers such as PEFT name only some of the inputs
            yield _by_keyword([key for key in inputs if key in named or batch[key].ndim > 1])
        yield _by_keyword(named)
    features = [key for key in inputs if batch[key].ndim > 1 and key != "attention_mask"] or inputs
    if "attention_mask" in inputs:
        yield _by_keyword(inputs)
        yield lambda model, batch: model(*(batch[key] for key in (*features, "attention_mask")))
    yield lambda model, batch: model(*(batch[key] for key in features))


def _by_keyword(keys: list[str]) -> Call:
    return lambda model, batch: model(**{key: batch[key] for key in keys})


def _on_first(call: Call) -> Call:
    return lambda model, batch: call(model, batch[0])
