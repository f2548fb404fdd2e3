"""A FedAvg federation whose every round can be replayed, with or without a fault."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Subset, TensorDataset

from benchmarks import models
from benchmarks.data import Samples
from benchmarks.models import State
from benchmarks.validation.corpora import CORPORA
from benchmarks.validation.faults import GROUPINGS, Fault
from benchmarks.validation.training import TRAININGS
from flwr_nmi import DriftMonitor

_PUBLIC_ROWS = 500
_FEWEST_SAMPLES = 10
_ATTEMPTS = 200

FIRST_TUNING_SEED = 1_000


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
    training: str = "SGD"
    grouping: str | None = None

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
        self._corpus = CORPORA[setup.dataset]
        corpus = self._corpus
        rng = setup.rng("data")
        torch.manual_seed(rng.integers(2**32))
        samples = corpus.load()
        self.classes = int(samples[1].max()) + 1
        cuts = np.cumsum([corpus.labelled, corpus.warm_up, corpus.per_client * setup.clients])
        parts = np.split(rng.permutation(len(samples[1])), cuts)[:3]
        self.labelled, warm_up, pool = (_rows(samples, part) for part in parts)
        self.public, self.public_labels = _rows(self.labelled, slice(_PUBLIC_ROWS))
        if setup.model == "cnn":
            self.model = models.small_cnn(self.public.shape[-1], self.classes)
        else:
            self.model = models.mlp(self.public[0].numel(), self.classes)
        if setup.pretrained:
            models.train(self.model, *warm_up, corpus.warm_up_epochs)
        self.initial = models.state_of(self.model)

        styles = GROUPINGS[setup.grouping] if setup.grouping else []
        self.data = {f"c{i}": _rows(pool, r) for i, r in enumerate(_split(pool[1], setup, rng))}
        self.groups = {name: i % len(styles) for i, name in enumerate(self.data) if styles}
        for name, group in self.groups.items():
            self.data[name] = styles[group](*self.data[name], self.classes)
        self.sizes = {name: len(labels) for name, (_, labels) in self.data.items()}

    @property
    def calibration_data(self) -> TensorDataset:
        return TensorDataset(*self.labelled)

    def train_fn(self, model: nn.Module, dataset: Subset[Any]) -> None:
        x, y = _rows(self.labelled, dataset.indices)
        TRAININGS[self.setup.training].run(model, x, y, self._corpus.epochs, self._corpus.batch)

    def participants(self, number: int) -> list[str]:
        rng = self.setup.rng(f"round {number}")
        return [f"c{i}" for i in rng.choice(self.setup.clients, self.setup.sampled, replace=False)]

    def samples(self, name: str, fault: Fault | None) -> Samples:
        torch.manual_seed(self.setup.rng(name).integers(2**32))  # the same spoiling every round
        return fault.spoil(*self.data[name], self.classes) if fault else self.data[name]

    def play(self, number: int, start: State, faults: Mapping[str, Fault]) -> Step:
        updates = {
            name: self.train(name, number, start, faults.get(name))
            for name in self.participants(number)
        }
        end = models.average(list(updates.values()), [self.sizes[name] for name in updates])
        return Step(number, start, end, updates)

    def run(
        self,
        monitor: DriftMonitor,
        rounds: int,
        faults: Callable[[int], Mapping[str, Fault]] = lambda number: {},
        name: Callable[[str, int], str] = lambda client, number: client,
    ) -> None:
        """Have the monitor observe so many rounds of FedAvg.

        `faults` gives each round's faulty clients, and `name` what a client is called in a round.
        """
        start = self.initial
        for number in range(1, rounds + 1):
            step = self.play(number, start, faults(number))
            updates = {name(client, number): state for client, state in step.updates.items()}
            sizes = {name(client, number): self.sizes[client] for client in step.updates}
            monitor.observe(number, step.end, updates, previous_weights=start, num_examples=sizes)
            start = step.end

    def train(self, name: str, number: int, start: State, fault: Fault | None) -> State:
        x, y = self.samples(name, fault)
        training = TRAININGS[self.setup.training]
        if fault:
            passes = training.passes * fault.passes
            pace = training.pace * fault.pace
            training = replace(training, passes=passes, pace=pace)
        torch.manual_seed(hash((self.setup.seed, number, int(name[1:]))))
        self.model.load_state_dict(start)
        training.run(self.model, x, y, self._corpus.epochs, self._corpus.batch)
        state = models.state_of(self.model)
        if not (fault and fault.disguised):
            return state
        usual = self.train(name, number, start, None)
        scale = flat_update(usual, start).norm() / flat_update(state, start).norm()
        return {key: start[key] + scale * (state[key] - start[key]) for key in start}


def flat_update(state: State, start: State) -> Tensor:
    return torch.cat([(state[key] - start[key]).flatten() for key in start])


def _rows(samples: Samples, rows: Any) -> Samples:
    return samples[0][rows], samples[1][rows]


def _split(labels: Tensor, setup: Setup, rng: np.random.Generator) -> list[Any]:
    """Each class is shared out by its own Dirichlet draw, as in flwr-datasets.

    With few classes or many clients, that nearly always leaves somebody empty-handed. Then each
    client draws a mix of its own, and as many samples as the others.
    """
    if setup.alpha is None:
        return np.array_split(np.arange(len(labels)), setup.clients)
    by_class = [np.flatnonzero(labels.numpy() == label) for label in labels.unique().tolist()]
    for _ in range(_ATTEMPTS):
        owners = np.empty(len(labels), int)
        for rows in by_class:
            shares = rng.dirichlet([setup.alpha] * setup.clients)
            places = (np.arange(len(rows)) + 0.5) / len(rows)
            owners[rows] = np.searchsorted(shares.cumsum(), places)
        if np.bincount(owners, minlength=setup.clients).min() >= _FEWEST_SAMPLES:
            return [np.flatnonzero(owners == client) for client in range(setup.clients)]
    mixes = rng.dirichlet([setup.alpha] * len(by_class), setup.clients)
    mixes *= [len(rows) for rows in by_class]
    counts = rng.multinomial(len(labels) // setup.clients, mixes / mixes.sum(1, keepdims=True))
    return [
        np.concatenate([rng.choice(rows, n) for rows, n in zip(by_class, held, strict=True)])
        for held in counts
    ]
