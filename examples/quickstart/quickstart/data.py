"""A public set for the server, and a partition of the rest for each client."""

from functools import cache

import numpy as np
import torch
from datasets import Dataset, load_dataset
from flwr.app import Context
from flwr_datasets.partitioner import (
    DirichletPartitioner,
    IidPartitioner,
    Partitioner,
    PathologicalPartitioner,
)
from sklearn.datasets import load_digits
from torch import Tensor


def load_public(context: Context) -> Tensor:
    return _tensors(_splits(str(context.run_config["dataset"]))["test"], context)[0]


def load_partition(context: Context) -> tuple[Tensor, Tensor]:
    partitioner = _partitioner(context)
    partitioner.dataset = _splits(str(context.run_config["dataset"]))["train"]
    return _tensors(partitioner.load_partition(int(context.node_config["partition-id"])), context)


def count_classes(context: Context) -> int:
    private = _splits(str(context.run_config["dataset"]))["train"]
    return int(max(private.unique(context.run_config["label-column"]))) + 1


@cache
def _splits(name: str) -> dict[str, Dataset]:
    """The clients' data under "train", and the public set, held apart, under "test"."""
    if name == "digits":
        images, labels = load_digits(return_X_y=True)
        dataset = Dataset.from_dict({"image": images * (255 / 16), "label": labels})
    else:
        dataset = load_dataset(name, split="train")
    return dict(dataset.train_test_split(test_size=min(2_000, len(dataset) // 4), seed=0))


def _partitioner(context: Context) -> Partitioner:
    config, count = context.run_config, int(context.node_config["num-partitions"])
    label = config["label-column"]
    match config["partitioner"]:
        case "iid":
            return IidPartitioner(count)
        case "dirichlet":
            return DirichletPartitioner(count, label, float(config["dirichlet-alpha"]))
        case "pathological":
            classes = config["classes-per-partition"]
            return PathologicalPartitioner(count, label, classes, "first-deterministic")
        case other:
            raise ValueError(f"partitioner must be iid, dirichlet or pathological; got {other!r}")


def _tensors(dataset: Dataset, context: Context) -> tuple[Tensor, Tensor]:
    columns, config = dataset.with_format("numpy")[:], context.run_config
    images = torch.tensor(np.stack(columns[config["image-column"]])).flatten(1).float() / 255
    return images, torch.tensor(columns[config["label-column"]])
