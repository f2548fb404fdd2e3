"""Ways in which sound sites differ, besides their label mix."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.data import Samples
from benchmarks.validation.apps.app import Client, Variation


def _half(cause: str, data: Callable[[Tensor, Tensor, int], Samples]) -> Variation:
    return Variation((cause,), client=Client(data=data), at_every_second_site=True)


def _pairs_swapped(x: Tensor, y: Tensor, classes: int) -> Samples:
    """The first half of the classes, and at least two, trade labels in pairs."""
    return x, torch.where(y < max(classes // 4 * 2, 2), y ^ 1, y)


_KINDS = {
    "alike": Variation(),
    "another gain and offset": _half("inputs", lambda x, y, _: (0.6 * x + x.std(), y)),
    "columns shifted": _half("inputs", lambda x, y, _: (x.roll(2, dims=1), y)),
    "all labels shifted": _half("labelling", lambda x, y, classes: (x, (y + 1) % classes)),
    "some labels swapped": _half("labelling", _pairs_swapped),
}
ALIKE = "alike"
SPLITS = _KINDS | {
    f"{name}, BatchNorm": replace(kind, model="batch norm") for name, kind in _KINDS.items()
}
TINY = {"tiny": Variation(client=Client(pace=2.5))}
