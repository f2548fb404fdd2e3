"""Ways in which a client's data goes bad. Constants were chosen on one set, reported on another."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.data import Samples


@dataclass(frozen=True)
class Fault:
    """With `disguised`, the update is scaled to the norm that it would have had."""

    spoil: Callable[[Tensor, Tensor], Samples]
    disguised: bool = False


def _random_labels(share: float) -> Fault:
    return Fault(
        lambda x, y: (x, torch.where(torch.rand(len(y)) < share, torch.randint_like(y, 10), y))
    )


TUNING = {
    "label flip": Fault(lambda x, y: (x, (y + 1) % 10)),
    "label noise": _random_labels(0.4),
    "input corruption": Fault(lambda x, y: (x + torch.randn_like(x), y)),
    "scaled label flip": Fault(lambda x, y: (x, (y + 1) % 10), disguised=True),
}
REPORTED = {
    "label flip": Fault(lambda x, y: (x, 9 - y)),
    "label noise": _random_labels(0.5),
    "input corruption": Fault(lambda x, y: (1 - x, y)),
    "scaled label flip": Fault(lambda x, y: (x, 9 - y), disguised=True),
}
