"""Run a design, round by round, with the truth about its clients."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from benchmarks import models
from benchmarks.data import Samples
from benchmarks.models import State
from benchmarks.validation.bands import learners, splits
from benchmarks.validation.bands.design import Design, Training
from benchmarks.validation.bands.sources import load_source
from benchmarks.validation.bands.splits import Counts
from flwr_nmi.metrics.arrays import Labels

_WARM_UP = Training("Adam", pace=1.5, epochs=4, batch=32, proximal=0.0)
_MOST_WARM_UP_SAMPLES = 2_000
_FEWEST_SAMPLES = 10
_SERVER_MOMENTUM = 0.7


@dataclass(frozen=True)
class Round:
    """`counts` has every client's samples of each class, whether it was sampled or not."""

    number: int
    start: State
    end: State
    replies: dict[str, State]
    sizes: dict[str, int]
    counts: Counts


def split_rows(design: Design) -> list[Labels]:
    """Return the rows of the public data, those for a warm-up, and those left to the clients."""
    total = len(load_source(design.source).classes)
    public = min(design.public_samples, total // 4)
    warm_up = min(_MOST_WARM_UP_SAMPLES, total // 8)
    return np.split(design.rng("rows").permutation(total), [public, public + warm_up])


class Federation:
    def __init__(self, design: Design) -> None:
        self.design = design
        self.source = source = load_source(design.source)
        public_rows, warm_up_rows, self._pool = split_rows(design)
        self.public = source.inputs[public_rows], source.targets[public_rows]
        torch.manual_seed(design.seed)
        self.model = learners.new_model(design.model, source)
        if design.is_pretrained:
            samples = source.inputs[warm_up_rows], source.targets[warm_up_rows]
            learners.train(self.model, *samples, source.task, _WARM_UP)

    @property
    def watched_inputs(self) -> Tensor:
        """The public inputs, or the noise that stands in for them."""
        inputs = self.public[0]
        if not self.design.stand_in:
            return inputs
        shares = torch.rand(inputs.shape, generator=torch.Generator().manual_seed(0))
        return torch.lerp(inputs.min(), inputs.max(), shares)

    def rounds(self) -> Iterator[Round]:
        design = self.design
        start = models.state_of(self.model)
        velocity = {name: torch.zeros_like(tensor) for name, tensor in start.items()}
        for number in range(1, design.rounds + 1):
            if number == design.onset:
                clients, counts = self._deal(design.split, design.difference)
            elif number == 1:
                clients, counts = self._deal(splits.RANDOM, None)
            sampled = design.rng(f"round {number}").permutation(design.clients)[: design.sampled]
            torch.manual_seed(1_000 * design.seed + number)
            replies = {f"c{index}": self._train(start, clients[index]) for index in sampled}
            sizes = {f"c{index}": len(clients[index][1]) for index in sampled}
            end = self._aggregate(start, replies, sizes, velocity)
            yield Round(number, start, end, replies, sizes, counts)
            start = end

    @torch.no_grad()
    def predict(self, state: State, inputs: Tensor) -> Tensor:
        self.model.load_state_dict(state)
        outputs: Tensor = self.model.eval()(inputs)
        return outputs

    def quality(self, state: State) -> float:
        """The public accuracy or, for regression, the share of the variance that is explained."""
        inputs, targets = self.public
        outputs = self.predict(state, inputs)
        if self.source.task in ("regression", "embedding"):
            return 1 - float((outputs - targets).square().mean())
        if self.source.task == "multilabel":
            return float(((outputs > 0) == targets).float().mean())
        answers = outputs.argmax(dim=-1 if self.source.task == "language" else 1)
        return float((answers == targets).float().mean())

    def _deal(self, split: str, difference: str | None) -> tuple[list[Samples], Counts]:
        """In a small data set, clients may share samples."""
        design = self.design
        source = self.source
        rng = design.rng("split")
        classes = source.classes[self._pool].numpy()
        by_class = [self._pool[classes == label] for label in range(source.n_classes)]
        usual = min(design.samples, len(self._pool) // 4)
        factors = rng.lognormal(0, design.size_spread, design.clients)
        sizes = np.maximum(usual * factors, _FEWEST_SAMPLES).astype(np.int64)
        counts = splits.deal(split, sizes, np.bincount(classes) / len(classes), rng)
        clients = []
        for index, held in enumerate(counts):
            parts = zip(by_class, held, strict=True)
            rows = np.concatenate([np.resize(rng.permutation(own), n) for own, n in parts])
            x = source.inputs[rows]
            y = source.targets[rows]
            group = design.group_of(index)
            if difference and group:
                x, y = splits.DIFFERENCES[difference](x, y, source.n_outputs, group)
            if source.task == "classification":
                counts[index] = y.bincount(minlength=source.n_classes).numpy()
            clients.append((x, y))
        return clients, counts

    def _train(self, start: State, samples: Samples) -> State:
        self.model.load_state_dict(start)
        learners.train(self.model, *samples, self.source.task, self.design.training)
        return models.state_of(self.model)

    def _aggregate(
        self, start: State, replies: dict[str, State], sizes: dict[str, int], velocity: State
    ) -> State:
        """The server's momentum, which is kept in `velocity`, spares BatchNorm's statistics."""
        states = list(replies.values())
        if self.design.server == "FedMedian":
            stacks = {name: torch.stack([state[name] for state in states]) for name in start}
            return {name: stack.float().quantile(0.5, dim=0) for name, stack in stacks.items()}
        mean = models.average(states, list(sizes.values()))
        if self.design.server == "FedAvgM":
            for name, _ in self.model.named_parameters():
                velocity[name] = _SERVER_MOMENTUM * velocity[name] + mean[name] - start[name]
                mean[name] = start[name] + velocity[name]
        return mean


def cost_of_the_difference(design: Design, quality: float) -> float:
    """By how much the last model falls short of that of the same clients, had none differed."""
    if design.difference is None:
        return 0.0
    twin = Federation(design.twin)
    *_, last = twin.rounds()
    return twin.quality(last.end) - quality
