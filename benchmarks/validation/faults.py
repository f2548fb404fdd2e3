"""Ways in which a client goes wrong."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.data import Samples

Spoil = Callable[[Tensor, Tensor, int], Samples]  # inputs, labels and the number of classes


def _intact(x: Tensor, y: Tensor, classes: int) -> Samples:
    return x, y


@dataclass(frozen=True)
class Fault:
    """`cause` is the right diagnosis. A `disguised` update keeps the norm it would have had."""

    cause: str
    spoil: Spoil = _intact
    disguised: bool = False
    passes: int = 1
    pace: float = 1.0


def _labels(change: Callable[[Tensor, int], Tensor], disguised: bool = False) -> Fault:
    return Fault("relabelled", lambda x, y, classes: (x, change(y, classes)), disguised)


def _inputs(change: Callable[[Tensor], Tensor]) -> Fault:
    return Fault("inputs", lambda x, y, _: (change(x), y))


def _random_labels(share: float) -> Fault:
    def spoil(x: Tensor, y: Tensor, classes: int) -> Samples:
        return x, torch.where(torch.rand(len(y)) < share, torch.randint_like(y, classes), y)

    return Fault("label-noise", spoil)


def _pair(y: Tensor, classes: int) -> tuple[int, int]:
    """The class of one of the client's samples, and any other."""
    held = int(y[torch.randint(len(y), ())])
    return held, (held + int(torch.randint(1, classes, ()))) % classes


def _swap(y: Tensor, classes: int) -> Tensor:
    return _exchanged(y, *_pair(y, classes))


def _exchanged(y: Tensor, a: int, b: int) -> Tensor:
    return torch.where(y == a, b, torch.where(y == b, a, y))


def _relabel(y: Tensor, classes: int) -> Tensor:
    a, b = _pair(y, classes)
    return torch.where(y == a, b, y)


def _new_mix(x: Tensor, y: Tensor, classes: int) -> Samples:
    """As many samples as before, nearly all from the rarer half of the client's classes."""
    counts = y.bincount(minlength=classes) + torch.rand(classes)
    is_rare = counts <= counts[counts >= 1].median()
    rows = torch.multinomial(is_rare[y] + 0.02, len(y), replacement=True)
    return x[rows], y[rows]


def _mirrored(y: Tensor, classes: int) -> Tensor:
    return classes - 1 - y


def _turned(x: Tensor, quarters: int = 1) -> Tensor:
    """An image rotated, or a table with its columns out of place."""
    return x.rot90(quarters, (-2, -1)) if x.ndim > 2 else x.roll(3 * quarters, dims=-1)


REPORTED = {
    "swapped pair": _labels(_swap),
    "relabelled class": _labels(_relabel),
    "new class mix": Fault("class-mix", _new_mix),
    "label flip": _labels(_mirrored),
    "scaled label flip": _labels(_mirrored, disguised=True),
    "label noise": _random_labels(0.5),
    "inverted inputs": _inputs(lambda x: 1 - x),
    "blank inputs": _inputs(torch.zeros_like),
    "stall": Fault("stalled", passes=0),
    "more epochs": Fault("training", passes=3),
}


def _label_sets(count: int) -> list[Spoil]:
    """Each group holds classes of its own. That is label skew alone, so no groups are due."""
    return [lambda x, y, _, k=k: (x[y % count == k], y[y % count == k]) for k in range(count)]  # type: ignore[misc]


# What sets each group of a federation apart. The first group is left as it is.
GROUPINGS: dict[str, list[Spoil]] = {
    "3 rotations": [_intact, lambda x, y, _: (_turned(x), y), lambda x, y, _: (_turned(x, 2), y)],
    "2 label rules": [_intact, lambda x, y, _: (x, _exchanged(y, 1, 4))],
    "4 label shifts": [
        _intact,
        lambda x, y, n: (x, (y + 1) % n),
        lambda x, y, n: (x, (y + 2) % n),
        lambda x, y, n: (x, (y + 3) % n),
    ],
    "3 label rules": [
        _intact,
        lambda x, y, _: (x, _exchanged(y, 0, 3)),
        lambda x, y, _: (x, _exchanged(y, 2, 5)),
    ],
    "3 scanners": [_intact, lambda x, y, _: (1 - x, y), lambda x, y, _: (_turned(x, 3), y)],
    "2 scanners": [_intact, lambda x, y, _: (_turned(x), y)],
    **{f"{count} label sets": _label_sets(count) for count in (2, 3, 5)},
}
