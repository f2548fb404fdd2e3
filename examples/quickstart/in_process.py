"""Run the quickstart in this process, on one of several splits of its data."""

import logging
import random
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets
import torch
from flwr.app import ArrayRecord, Context, RecordDict
from flwr.serverapp.strategy import Strategy
from quickstart.client_app import app
from quickstart.data import count_classes, load_public
from quickstart.model import Net

from flwr_nmi import DriftMonitor, NMIStrategy
from flwr_nmi.demo.grid import LocalGrid

CLIENTS = 8
NODES = {
    100 + index: {"partition-id": index, "num-partitions": CLIENTS} for index in range(CLIENTS)
}

# What each split changes in the quickstart's run config.
SPLITS: Mapping[str, Mapping[str, Any]] = {
    "iid": {"partitioner": "iid"},
    "dirichlet-5": {"partitioner": "dirichlet", "dirichlet-alpha": 5},
    "dirichlet-1": {"partitioner": "dirichlet", "dirichlet-alpha": 1},
    "dirichlet-0.3": {"partitioner": "dirichlet", "dirichlet-alpha": 0.3},
    "dirichlet-0.1": {"partitioner": "dirichlet", "dirichlet-alpha": 0.1},
    "3-classes": {"partitioner": "pathological", "classes-per-partition": 3},
    "unequal-sizes": {"partitioner": "quantity"},
    "rotations": {"partitioner": "iid", "scanners": 2},
    "labelling-rules": {"partitioner": "iid", "label-rules": 2},
}


def silence_the_libraries() -> None:
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()


def run_config(split: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    project = tomllib.loads(Path(__file__).with_name("pyproject.toml").read_text())
    return {**project["tool"]["flwr"]["app"]["config"], **SPLITS[split], **changes}


def run(config: dict[str, Any], strategy: Strategy, rounds: int, **options: Any) -> DriftMonitor:
    """`options` are the monitor's."""
    context = Context(0, 0, {}, RecordDict(), config)
    public_data = load_public(context)
    torch.manual_seed(config["seed"])
    random.seed(config["seed"])  # Flower samples the clients with it
    model = Net(public_data.tensors[0].shape[1], count_classes(context))

    monitor = DriftMonitor(model, public_data, **options)
    strategy = NMIStrategy(strategy, monitor)

    strategy.start(LocalGrid(app, NODES, config), ArrayRecord(model.state_dict()), rounds)
    return monitor
