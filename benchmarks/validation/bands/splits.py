"""How the samples are dealt out, and how some clients' samples are then changed."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.data import Samples

Counts = NDArray[np.int64]  # of shape (n_clients, n_classes)

ALPHAS = {"Dirichlet 5": 5.0, "Dirichlet 1": 1.0, "Dirichlet 0.3": 0.3, "Dirichlet 0.1": 0.1}
RANDOM = "random"
FEW_CLASSES = "a few classes each"
OWN_CLASSES = "classes that one client alone holds"

_FEWEST_SAMPLES = 10
_ATTEMPTS = 20


def deal(
    split: str, sizes: Counts, shares: NDArray[np.float64], rng: np.random.Generator
) -> Counts:
    """Each client's count of each class. `shares` is the mix of classes in the whole data set.

    Half of the Dirichlet splits share each class out among the clients, as flwr-datasets does.
    In the others, and where that leaves a client empty-handed, each client draws a mix.
    """
    if split in ALPHAS and rng.random() < 0.5:
        for _ in range(_ATTEMPTS):
            owners = rng.dirichlet([ALPHAS[split]] * len(sizes), len(shares))
            counts = rng.multinomial((shares * sizes.sum()).astype(int), owners).T
            if counts.sum(axis=1).min() >= _FEWEST_SAMPLES:
                return counts
    mixes = shares * _preferences(split, len(sizes), len(shares), rng) + 1e-12
    return rng.multinomial(sizes, mixes / mixes.sum(axis=1, keepdims=True))


def _preferences(
    split: str, clients: int, classes: int, rng: np.random.Generator
) -> NDArray[np.float64]:
    if split in ALPHAS:
        return rng.dirichlet([ALPHAS[split]] * classes, clients)
    preferences = np.ones((clients, classes))
    if split == FEW_CLASSES:
        held = max(1, round(classes * rng.choice([0.1, 0.2, 0.3, 0.5])))
        for client in range(clients):
            lacking = (client * held + np.arange(held, classes)) % classes
            preferences[client, lacking] = 0
    if split == OWN_CLASSES:
        owned = rng.permutation(classes)[: rng.integers(1, min(classes - 1, clients) + 1)]
        preferences[:, owned] = 0
        preferences[np.arange(len(owned)), owned] = rng.choice([1, clients])
    return preferences


def _turned(x: Tensor, y: Tensor, classes: int, group: int) -> Samples:
    """An image rotated, or a table with its columns out of place."""
    if x.ndim > 2 and x.shape[-1] == x.shape[-2]:
        return x.rot90(group, (-2, -1)), y
    return x.roll(3 * group, dims=-1), y


def _inverted(x: Tensor, y: Tensor, classes: int, group: int) -> Samples:
    return (2 * x.mean() - x if group % 2 else x), y


def _rescaled(x: Tensor, y: Tensor, classes: int, group: int) -> Samples:
    return 0.6**group * x + group * x.std(), y


def _shuffled_columns(x: Tensor, y: Tensor, classes: int, group: int) -> Samples:
    order = np.random.default_rng(group).permutation(x[0].numel())
    return x.flatten(1)[:, order].view_as(x), y


def _shifted_labels(x: Tensor, y: Tensor, classes: int, group: int) -> Samples:
    """Other targets than classes get another sign or another offset."""
    if y.is_floating_point():
        return x, (1 - y if group % 2 else y.roll(1, dims=1))
    return x, (y + group) % classes


def swapped_classes(classes: int) -> int:
    return max(2, classes // 3)


def _swapped_labels(x: Tensor, y: Tensor, classes: int, group: int) -> Samples:
    """Some classes trade labels in a ring."""
    if y.is_floating_point():
        return _shifted_labels(x, y, classes, group)
    ring = np.random.default_rng(group).permutation(classes)[: swapped_classes(classes)]
    labels = torch.arange(classes)
    labels[ring] = labels[np.roll(ring, 1)]
    return x, labels[y]


# Each takes a client's inputs and targets, the number of classes, and its group from 1 up.
DIFFERENCES: dict[str, Callable[[Tensor, Tensor, int, int], Samples]] = {
    "turned inputs": _turned,
    "inverted inputs": _inverted,
    "another gain and offset": _rescaled,
    "shuffled columns": _shuffled_columns,
    "shifted labels": _shifted_labels,
    "swapped labels": _swapped_labels,
}
