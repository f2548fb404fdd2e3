"""An ordinary classifier, and its training."""

import torch
from torch import Tensor, nn


class Net(nn.Module):
    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(inputs, 128)
        self.fc2 = nn.Linear(128, 64)
        self.fc3 = nn.Linear(64, classes)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.fc3(self.fc2(self.fc1(x).relu()).relu())
        return logits


def train(
    model: Net, images: Tensor, labels: Tensor, epochs: int, lr: float, proximal_mu: float = 0.0
) -> None:
    """`proximal_mu` is FedProx's pull toward the weights that training starts from."""
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    anchors = [(weight, weight.detach().clone()) for weight in model.parameters() if proximal_mu]
    for _ in range(epochs):
        for rows in torch.randperm(len(labels)).tensor_split(len(labels) // 16 or 1):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
            distance = sum((weight - start).square().sum() for weight, start in anchors)
            (loss + proximal_mu / 2 * distance).backward()
            optimizer.step()


@torch.no_grad()
def evaluate(model: Net, images: Tensor, labels: Tensor) -> dict[str, float]:
    logits = model(images)
    accuracy = (logits.argmax(dim=1) == labels).float().mean()
    return {"accuracy": accuracy.item(), "loss": nn.functional.cross_entropy(logits, labels).item()}
