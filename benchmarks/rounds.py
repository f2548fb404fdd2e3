"""Really trained rounds on Fashion-MNIST, for the speed benchmarks to score."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, cycle
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import models
from benchmarks.data import fashion_mnist
from benchmarks.models import State
from flwr_nmi import DriftMonitor, RoundReport


@dataclass(frozen=True)
class TrainedRound:
    model: nn.Module
    start: State
    end: State
    clients: dict[str, State]


def train_round(model: nn.Module, clients: int, samples: int = 320) -> TrainedRound:
    """From a briefly trained start, each client trains on a Dirichlet(1) mix of labels."""
    images, labels = fashion_mnist("train")
    models.train(model, images[: 10 * samples], labels[: 10 * samples], lr=0.02)
    start, updates = models.state_of(model), {}
    for client in range(clients):
        mix = torch.distributions.Dirichlet(torch.ones(10)).sample()
        rows = torch.multinomial(mix[labels], samples)
        model.load_state_dict(start)
        models.train(model, images[rows], labels[rows], lr=0.02)
        updates[f"client-{client}"] = models.state_of(model)
    end = models.average(list(updates.values()), [samples] * clients)
    return TrainedRound(model.eval(), start, end, updates)


def observer(trained: TrainedRound, public: Tensor, **options: Any) -> Callable[[], RoundReport]:
    """Observes one more round with each call, as in a run.

    Each round starts from the last one's global model and ends at another, so the monitor
    can reuse exactly what it could in a run.
    """
    monitor = DriftMonitor(trained.model, public, max_samples=None, strict=True, **options)
    twin = {name: t * 1.0001 if t.is_floating_point() else t for name, t in trained.end.items()}
    steps, numbers = cycle([(twin, trained.end), (trained.end, twin)]), count(1)

    def observe() -> RoundReport:
        start, end = next(steps)
        return monitor.observe(next(numbers), end, trained.clients, previous_weights=start)

    return observe
