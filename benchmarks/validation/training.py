"""The ways in which the study's clients train."""

from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Training:
    """`passes` multiplies the data set's usual epochs, and `pace` the optimizer's usual rate."""

    adam: bool = False
    passes: int = 1
    pace: float = 1.0
    proximal: float = 0.0
    max_steps: int | None = None

    def run(self, model: nn.Module, x: Tensor, y: Tensor, epochs: int, batch: int) -> None:
        parameters = list(model.train().parameters())
        anchors = [parameter.detach().clone() for parameter in parameters if self.proximal]
        optimizer: torch.optim.Optimizer
        if self.adam:
            optimizer = torch.optim.Adam(parameters, 0.002 * self.pace, fused=True)
        else:
            optimizer = torch.optim.SGD(parameters, 0.03 * self.pace, momentum=0.9, fused=True)
        # Even batches: a last one of one or two samples would take a wild step.
        count = max(1, round(len(x) / batch))
        passes = (torch.randperm(len(x)) for _ in range(epochs * self.passes))
        steps = (rows for order in passes for rows in order.tensor_split(count))
        for rows in islice(steps, self.max_steps):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
            for parameter, anchor in zip(parameters, anchors, strict=False):
                loss = loss + self.proximal / 2 * (parameter - anchor).square().sum()
            loss.backward()
            optimizer.step()


ORDINARY = {
    "SGD": Training(),
    "Adam": Training(adam=True),
    "SGD, 3 epochs": Training(passes=3),
    "Adam, 3 epochs": Training(adam=True, passes=3),
    "slow SGD": Training(pace=1 / 3),
    "slow Adam": Training(adam=True, pace=1 / 2),
}
BARELY = {
    "tiny rate": Training(pace=1 / 15),
    "tiny Adam rate": Training(adam=True, pace=1 / 40),
    "one step": Training(max_steps=1),
    "strong FedProx": Training(proximal=10.0),
}
TRAININGS = ORDINARY | BARELY
