"""A public set for the server, and a partition of the rest for each client."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from datasets import Dataset, load_dataset
from flwr.app import Context
from flwr_datasets.partitioner import (
    DirichletPartitioner,
    IidPartitioner,
    Partitioner,
    PathologicalPartitioner,
    SquarePartitioner,
)
from sklearn.datasets import load_digits
from torch import Tensor
from torch.utils.data import TensorDataset


def load_public(context: Context) -> TensorDataset:
    return TensorDataset(*_tensors(_splits(str(context.run_config["dataset"]))["test"], context))


def load_partition(context: Context) -> tuple[Tensor, Tensor]:
    """The partitioner skews labels or sizes. None of Flower's changes inputs or labelling rules."""
    config = context.run_config
    number = int(context.node_config["partition-id"])
    partitioner = _partitioner(int(context.node_config["num-partitions"]), **config)
    images, labels = _tensors(partitioner.load_partition(number), context)
    if quarters := number % int(config["scanners"]):
        side = math.isqrt(images.shape[1])
        images = images.reshape(-1, side, side).rot90(quarters, (1, 2)).flatten(1)
    return images, (labels + number % int(config["label-rules"])) % count_classes(context)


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
    parts = dataset.train_test_split(test_size=min(2_000, len(dataset) // 4), seed=0)
    return {part: rows.flatten_indices() for part, rows in parts.items()}


@cache
def _partitioner(count: int, **config: Any) -> Partitioner:
    partitioner = _new_partitioner(count, config)
    partitioner.dataset = _splits(config["dataset"])["train"]
    return partitioner


def _new_partitioner(count: int, config: Mapping[str, Any]) -> Partitioner:
    label = config["label-column"]
    seed = int(config["seed"])
    match config["partitioner"]:
        case "iid":
            return IidPartitioner(count)
        case "dirichlet":
            return DirichletPartitioner(count, label, float(config["dirichlet-alpha"]), seed=seed)
        case "pathological":
            classes = config["classes-per-partition"]
            return PathologicalPartitioner(count, label, classes, "first-deterministic", seed=seed)
        case "quantity":
            return SquarePartitioner(count)
        case other:
            raise ValueError(
                f"partitioner must be iid, dirichlet, pathological or quantity; got {other!r}"
            )


def _tensors(dataset: Dataset, context: Context) -> tuple[Tensor, Tensor]:
    columns = dataset.with_format("numpy")[:]
    config = context.run_config
    images = torch.tensor(np.stack(columns[config["image-column"]])).flatten(1).float() / 255
    return images, torch.tensor(columns[config["label-column"]])
