"""Really trained rounds on Fashion-MNIST, for the speed benchmarks to score."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import models
from benchmarks.data import fashion_mnist
from benchmarks.models import State
from flwr_nmi import DriftMonitor, RoundReport


@dataclass(frozen=True)
class TrainedRound:
    """`frozen` names the tensors that no client changed."""

    model: nn.Module
    start: State
    end: State
    clients: dict[str, State]
    frozen: tuple[str, ...] = ()


def resized(images: Tensor, side: int) -> Tensor:
    return nn.functional.interpolate(images, side)


def train_round(
    model: nn.Module,
    clients: int,
    samples: int = 320,
    last_layers: int | None = None,
    side: int = 28,
) -> TrainedRound:
    """From a briefly trained start, each client trains on a Dirichlet(1) mix of labels."""
    images, labels = fashion_mnist("train")
    models.train(model, resized(images[: 10 * samples], side), labels[: 10 * samples], lr=0.02)
    layers = list(model.children())
    cut = len(layers) - last_layers if last_layers else 0
    body = nn.Sequential(*layers[:cut]).eval()
    tail = nn.Sequential(*layers[cut:])
    start = models.state_of(model)
    updates = {}
    for client in range(clients):
        mix = torch.distributions.Dirichlet(torch.ones(10)).sample()
        rows = torch.multinomial(mix[labels], samples)
        model.load_state_dict(start)
        with torch.no_grad():
            inputs = body(resized(images[rows], side))
        models.train(tail, inputs, labels[rows], lr=0.02)
        updates[f"client-{client}"] = models.state_of(model)
    end = models.average(list(updates.values()), [samples] * clients)
    return TrainedRound(model.eval(), start, end, updates, tuple(body.state_dict()))


def rounds_of(trained: TrainedRound) -> Iterator[tuple[int, State, State, dict[str, State]]]:
    """Each round's number, its starting and its final model, and the clients'.

    A round starts from the last one's global model and ends at another, so the monitor can reuse
    exactly what it could in a run. Even the frozen tensors differ, as averaging rounds them.
    The replies move on by one client a round: the same ones again would be a fault of the run, and
    then neither skew nor groups are looked for.
    """
    twin = {name: t * 1.0001 if t.is_floating_point() else t for name, t in trained.end.items()}

    def step(start: State, end: State) -> tuple[State, State, list[State]]:
        frozen = {name: start[name].clone() for name in trained.frozen}
        return start, end, [each | frozen if frozen else each for each in trained.clients.values()]

    steps = cycle([step(twin, trained.end), step(trained.end, twin)])
    for number, (start, end, replies) in enumerate(steps, start=1):
        moved = islice(cycle(replies), (number - 1) % len(replies), None)
        yield number, start, end, dict(zip(trained.clients, moved, strict=False))


def observer(trained: TrainedRound, public: Any, **options: Any) -> Callable[[], RoundReport]:
    """Observes one more round with each call."""
    monitor = DriftMonitor(trained.model, public, max_samples=None, strict=True, **options)
    rounds = rounds_of(trained)

    def observe() -> RoundReport:
        number, start, end, clients = next(rounds)
        return monitor.observe(number, end, clients, previous_weights=start)

    return observe
