"""FedAvg on scikit-learn's digits: ten clients, and a public set that none of them holds."""

import random
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from flwr_nmi.demo.grid import LocalGrid
from flwr_nmi.flower.client_name import client_name_mod
from flwr_nmi.flower.strategy import NMIStrategy
from flwr_nmi.monitor import DriftMonitor
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.rounds.quarantine import Quarantine

CLIENTS = 10
CLASSES = 10
PUBLIC_SAMPLES = 400
_CLASS_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")

# What a client trains on, given its number, the round, and its own images and labels.
Spoil = Callable[[int, int, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Scenario:
    """A federation in which each client holds `classes` classes."""

    name: str
    rounds: int
    classes: int = CLASSES
    spoil: Spoil | None = None
    quarantine: Quarantine | None = None
    loads_the_global_model: bool = True


def federate(
    scenario: Scenario, folder: Path, on_round: Callable[[RoundReport], object]
) -> DriftMonitor:
    """Run a scenario, with its log under `folder`, and return its monitor."""
    random.seed(0)  # the demo is an app of its own, and any app may seed its generators
    torch.manual_seed(0)
    images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    images = images.float() / 16
    public, private = torch.randperm(len(labels)).tensor_split([PUBLIC_SAMPLES])
    split = _split(private, labels, scenario.classes)
    shards = [(images[rows], labels[rows]) for rows in split]
    nodes = {100 + client: {"partition-id": client} for client in range(CLIENTS)}
    grid = LocalGrid(_client_app(shards, scenario), nodes)
    model = _new_model()

    monitor = DriftMonitor(
        model,
        TensorDataset(images[public], labels[public]),
        class_names=_CLASS_NAMES,
        log_dir=folder / scenario.name,
        callbacks=[on_round],
        strict=True,
    )
    strategy = NMIStrategy(FedAvg(fraction_evaluate=0.0), monitor, scenario.quarantine)
    strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=scenario.rounds)
    return monitor


def _new_model() -> nn.Module:
    fc1 = nn.Linear(64, 128)
    fc2 = nn.Linear(128, 64)
    fc3 = nn.Linear(64, CLASSES)
    return nn.Sequential(OrderedDict(fc1=fc1, relu1=nn.ReLU(), fc2=fc2, relu2=nn.ReLU(), fc3=fc3))


def _split(rows: Tensor, labels: Tensor, classes: int) -> list[Tensor]:
    """Share each class evenly among `classes` clients. With all ten, that is IID."""
    shards: list[list[Tensor]] = [[] for _ in range(CLIENTS)]
    for label in range(CLASSES):
        for offset, part in enumerate(rows[labels[rows] == label].tensor_split(classes)):
            shards[(label + offset) % CLIENTS].append(part)
    return [torch.cat(parts) for parts in shards]


def _client_app(shards: list[tuple[Tensor, Tensor]], scenario: Scenario) -> ClientApp:
    app = ClientApp(mods=[client_name_mod])

    @app.train()
    def train(message: Message, context: Context) -> Message:
        client = int(context.node_config["partition-id"])
        server_round = int(str(message.content["config"]["server-round"]))
        images, labels = shards[client]
        if scenario.spoil:
            images, labels = scenario.spoil(client, server_round, images, labels)
        model = _new_model()
        if scenario.loads_the_global_model:
            model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
        for _ in range(3):
            for rows in torch.randperm(len(labels)).tensor_split(8):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
                optimizer.step()
        metrics = MetricRecord({"num-examples": len(labels)})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    return app
