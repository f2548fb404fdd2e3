"""The real data sets that the benchmarks use."""

import gzip
import os
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor

Samples = tuple[Tensor, Tensor]


@cache
def fashion_mnist(part: str) -> Samples:
    """The "train" or "t10k" images of Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017)."""
    folder = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))
    if not folder.is_dir():
        raise SystemExit(
            "Fashion-MNIST is missing: install Debian's dataset-fashion-mnist, "
            "or set FASHION_MNIST_DIR to a folder with its four .gz files"
        )

    def read(name: str, header: int) -> Tensor:
        raw = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(raw, np.uint8, offset=header))

    return read("images-idx3", 16).reshape(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


def prose() -> str:
    """English text that every Python has: its reference manual's topics."""
    return " ".join(topics.values())


@cache
def digits() -> Samples:
    """The 1,797 handwritten digits that scikit-learn bundles."""
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 16).float().reshape(-1, 1, 8, 8), torch.tensor(labels)


@cache
def uci_table(name: str, label: str) -> Samples:
    """A table of the UCI repository, as R's mlbench packs it, with standardised columns."""
    import rdata

    folder = Path(os.environ.get("MLBENCH_DIR", "/usr/lib/R/site-library/mlbench/data"))
    if not folder.is_dir():
        raise SystemExit(
            "The UCI tables are missing: install Debian's r-cran-mlbench, "
            "or set MLBENCH_DIR to the folder with its .rda files"
        )
    with warnings.catch_warnings(action="ignore"):  # the files declare no text encoding
        frame = rdata.read_rda(folder / f"{name}.rda")[name]
    labels = torch.tensor(frame.pop(label).cat.codes.to_numpy()).long()
    columns = torch.tensor(frame.astype(float).to_numpy()).float()
    return (columns - columns.mean(dim=0)) / columns.std(dim=0), labels


def fashion_in_two() -> Samples:
    """Even classes against odd ones, with the sandal and the shirt crossing over."""
    images, labels = fashion_mnist("train")
    return images, torch.tensor([0, 1, 0, 1, 0, 0, 1, 1, 0, 1])[labels]


def first_classes(load: Callable[[], Samples], count: int, merged_into: int) -> Samples:
    inputs, labels = load()
    return inputs[labels < count], labels[labels < count] % merged_into


def first_classes_merged(load: Callable[[], Samples], count: int) -> Samples:
    inputs, labels = load()
    return inputs, (labels - count + 1).clamp(min=0)


def one_against_the_rest(load: Callable[[], Samples], positive: int) -> Samples:
    inputs, labels = load()
    return inputs, (labels == positive).long()


def fashion_unbalanced() -> Samples:
    """Each class is rarer than the one before it, and the last ten times rarer than the first."""
    images, labels = fashion_mnist("train")
    tickets = torch.rand(len(labels), generator=torch.Generator().manual_seed(0))
    kept = tickets < 0.1 ** (labels / 9)
    return images[kept], labels[kept]


@cache
def digit_pairs() -> Samples:
    """Two digits side by side: 100 classes."""
    images, labels = digits()
    left, right = torch.randint(
        len(labels), (2, 30_000), generator=torch.Generator().manual_seed(0)
    )
    return torch.cat([images[left], images[right]], dim=-1), 10 * labels[left] + labels[right]
