"""A FedAvg federation whose every round can be replayed, with or without a fault."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Subset, TensorDataset

from benchmarks import models
from benchmarks.data import Samples, digits, fashion_mnist
from benchmarks.models import State
from benchmarks.validation.faults import Fault


@dataclass(frozen=True)
class Setup:
    """`alpha` is the Dirichlet concentration of the label split; `None` is IID."""

    dataset: str
    model: str
    alpha: float | None
    pretrained: bool
    clients: int
    sampled: int
    seed: int

    @property
    def split(self) -> str:
        return "IID" if self.alpha is None else f"Dirichlet {self.alpha:g}"

    def rng(self, purpose: str) -> np.random.Generator:
        """Every set-up draws its own split, so that no two federations share one."""
        return np.random.default_rng(list(f"{purpose} {astuple(self)}".encode()))


@dataclass(frozen=True)
class Step:
    """One finished round."""

    number: int
    start: State
    end: State
    updates: dict[str, State]


class Federation:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        rng = setup.rng("data")
        torch.manual_seed(rng.integers(2**32))
        if setup.dataset == "digits":
            order = rng.permutation(1_797)
            self.labelled, warm_up, pool = (_rows(digits(), r) for r in np.split(order, [400, 550]))
            self._epochs_and_batch, warm_up_epochs = (2, 16), 30
        else:
            order = rng.permutation(60_000)[: 3_000 + 400 * setup.clients]
            warm_up, pool = (_rows(fashion_mnist("train"), r) for r in np.split(order, [3_000]))
            self.labelled = _rows(fashion_mnist("t10k"), rng.permutation(10_000)[:4_000])
            self._epochs_and_batch, warm_up_epochs = (1, 32), 3
        self.public = self.labelled[0][:1_000]
        self.model = {"mlp": models.mlp, "cnn": models.small_cnn}[setup.model](pool[0].shape[-1])
        if setup.pretrained:
            models.train(self.model, *warm_up, warm_up_epochs)
        self.initial = models.state_of(self.model)
        self.data = {f"c{i}": _rows(pool, r) for i, r in enumerate(_split(pool[1], setup, rng))}
        self.sizes = {name: len(labels) for name, (_, labels) in self.data.items()}

    @property
    def calibration_data(self) -> TensorDataset:
        return TensorDataset(*self.labelled)

    def train_fn(self, model: nn.Module, dataset: Subset[Any]) -> None:
        models.train(model, *_rows(self.labelled, dataset.indices), *self._epochs_and_batch)

    def participants(self, number: int) -> list[str]:
        rng = self.setup.rng(f"round {number}")
        return [f"c{i}" for i in rng.choice(self.setup.clients, self.setup.sampled, replace=False)]

    def play(self, number: int, start: State, faults: Mapping[str, Fault]) -> Step:
        updates = {
            name: self._train(name, number, start, faults.get(name))
            for name in self.participants(number)
        }
        end = models.average(list(updates.values()), [self.sizes[name] for name in updates])
        return Step(number, start, end, updates)

    def _train(self, name: str, number: int, start: State, fault: Fault | None) -> State:
        torch.manual_seed(int(name[1:]))  # a fault spoils the same samples every round
        samples = fault.spoil(*self.data[name]) if fault else self.data[name]
        torch.manual_seed(hash((self.setup.seed, number, int(name[1:]))))
        self.model.load_state_dict(start)
        models.train(self.model, *samples, *self._epochs_and_batch)
        state = models.state_of(self.model)
        if not (fault and fault.disguised):
            return state
        usual = self._train(name, number, start, None)
        scale = flat_update(usual, start).norm() / flat_update(state, start).norm()
        return {key: start[key] + scale * (state[key] - start[key]) for key in start}


def flat_update(state: State, start: State) -> Tensor:
    return torch.cat([(state[key] - start[key]).flatten() for key in start])


def _rows(samples: Samples, rows: Any) -> Samples:
    return samples[0][rows], samples[1][rows]


def _split(labels: Tensor, setup: Setup, rng: np.random.Generator) -> list[Any]:
    """Each class is shared out by its own Dirichlet draw, as in flwr-datasets."""
    if setup.alpha is None:
        return np.array_split(np.arange(len(labels)), setup.clients)
    while True:
        owners = np.empty(len(labels), int)
        for label in range(10):
            rows = np.flatnonzero(labels.numpy() == label)
            shares = rng.dirichlet([setup.alpha] * setup.clients)
            owners[rows] = np.searchsorted(
                shares.cumsum(), (np.arange(len(rows)) + 0.5) / len(rows)
            )
        if np.bincount(owners, minlength=setup.clients).min() >= 10:
            return [np.flatnonzero(owners == client) for client in range(setup.clients)]
