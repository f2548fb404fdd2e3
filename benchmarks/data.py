"""The real data sets that the benchmarks use."""

import gzip
import os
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
