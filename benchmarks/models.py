"""The benchmarks' models, and plain local training."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

State = dict[str, Tensor]


def mlp(inputs: int = 784, classes: int = 10) -> nn.Module:
    return nn.Sequential(nn.Flatten(), *_dense(inputs, 128, 64, classes))


def lenet(classes: int = 10) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), *_dense(400, 120, 84, classes)),
    )


def small_cnn(side: int = 28, classes: int = 10) -> nn.Module:
    """Two strided convolutions: light enough to train hundreds of federations."""
    stride = 2 if side > 8 else 1
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, stride, padding=1), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3, 2, padding=1), nn.ReLU()),
        *(nn.Flatten(), *_dense(16 * (side // stride // 2) ** 2, 64, classes)),
    )


def resnet18() -> nn.Module:
    """ResNet-18 (He et al., 2016) for one input channel: 11 million weights."""
    layers: list[nn.Module] = [*_conv(1, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for before, width in ((64, 64), (64, 128), (128, 256), (256, 512)):
        layers += [_Block(before, width), _Block(width, width)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


def train(
    model: nn.Module, x: Tensor, y: Tensor, epochs: int = 1, batch: int = 32, lr: float = 0.03
) -> None:
    optimizer = torch.optim.SGD(model.train().parameters(), lr, momentum=0.9)
    for _ in range(epochs):
        # Even batches: a last one of one or two samples would take a wild step.
        for rows in torch.randperm(len(x)).tensor_split(max(1, round(len(x) / batch))):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()


def state_of(model: nn.Module) -> State:
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def average(states: Sequence[State], sizes: Sequence[int]) -> State:
    """FedAvg."""
    shares = [size / sum(sizes) for size in sizes]
    return {
        name: torch.as_tensor(sum(w * s[name] for w, s in zip(shares, states, strict=True)))
        for name in states[0]
    }


def _dense(*widths: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return layers[:-1]


def _conv(before: int, after: int, size: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)]


class _Block(nn.Module):
    def __init__(self, before: int, width: int) -> None:
        super().__init__()
        stride = width // before
        self.body = nn.Sequential(
            *_conv(before, width, 3, stride), nn.ReLU(inplace=True), *_conv(width, width, 3, 1)
        )
        self.skip = nn.Sequential(*(_conv(before, width, 1, stride) if stride > 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.skip(x))
