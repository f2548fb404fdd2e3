"""The study's data sets. Every sample has a class, by which it is dealt out to the clients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from sklearn.datasets import make_classification
from torch import Tensor, nn

from benchmarks import data
from benchmarks.data import Samples


@dataclass(frozen=True)
class Source:
    """Inputs and their targets. For a classifier, the targets are the classes."""

    inputs: Tensor
    classes: Tensor
    targets: Tensor
    task: str = "classification"

    @property
    def n_classes(self) -> int:
        return int(self.classes.max()) + 1

    @property
    def n_outputs(self) -> int:
        if self.task == "classification":
            return self.n_classes
        if self.task in ("segmentation", "language"):
            return int(self.targets.max()) + 1
        return self.targets.shape[1]


def _halved(samples: Samples) -> Samples:
    """Images of 14 pixels a side train four times as fast as those of 28."""
    images, labels = samples
    return nn.functional.avg_pool2d(images, 2), labels


@cache
def _garments() -> Samples:
    return _halved(data.fashion_mnist("train"))


def _noise_like(values: Tensor) -> Tensor:
    return torch.randn(values.shape, generator=torch.Generator().manual_seed(0))


def _noisy_garments() -> Samples:
    """A hard task: a small model gets about half of them right."""
    images, labels = _garments()
    return images + 0.7 * _noise_like(images), labels


def _blobs(classes: int, separation: float) -> Samples:
    inputs, labels = make_classification(
        20_000,
        n_features=30,
        n_informative=12,
        n_classes=classes,
        class_sep=separation,
        random_state=classes,
    )
    columns = torch.tensor(inputs).float()
    return columns / columns.std(dim=0), torch.tensor(labels)


_letters = partial(data.uci_table, "LetterRecognition", "lettr")
_satellite = partial(data.uci_table, "Satellite", "classes")


def _classifier(load: Callable[[], Samples]) -> Source:
    inputs, labels = load()
    return Source(inputs, labels, labels)


def _regression(inputs: Tensor, targets: Tensor) -> Source:
    """Its classes are the tenths of its first target, so that a skewed split skews the targets."""
    ranks = targets[:, 0].argsort(stable=True).argsort()
    targets = (targets - targets.mean(dim=0)) / targets.std(dim=0)
    return Source(inputs, 10 * ranks // len(ranks), targets, "regression")


def _one_column(load: Callable[[], Samples], column: int) -> Source:
    table, _ = load()
    others = torch.cat([table[:, :column], table[:, column + 1 :]], dim=1)
    return _regression(others, table[:, column, None])


def _ink(load: Callable[[], Samples], parts: int) -> Source:
    """From the upper half of an image, the ink in each part of its lower half."""
    upper, lower = load()[0].flatten(1).chunk(2, dim=1)
    ink = [part.mean(dim=1) for part in lower.chunk(parts, dim=1)]
    return _regression(upper, torch.stack(ink, dim=1))


def _outlines(load: Callable[[], Samples]) -> Source:
    """Mark an object's pixels with its class, under noise. The rest is background."""
    images, labels = load()
    masks = (images[:, 0] > 0.25) * (labels[:, None, None] + 1)
    return Source(images + 0.1 * _noise_like(images), labels, masks, "segmentation")


def _attributes(load: Callable[[], Samples]) -> Source:
    """Each class has its own set of eight labels."""
    inputs, labels = load()
    sets = np.random.default_rng(0).random((int(labels.max()) + 1, 8)) < 0.3
    return Source(inputs, labels, torch.tensor(sets).float()[labels], "multilabel")


def _topics(seed: int) -> Source:
    """Texts of 40 tokens on ten topics. Each topic has its own chances for the next token."""
    rng = np.random.default_rng(seed)
    shared = rng.dirichlet([0.1] * 40, 40)
    chances = shared * rng.gamma(0.7, size=(10, 1, 40)) + 1e-9
    chances /= chances.sum(axis=2, keepdims=True)
    topics = rng.integers(10, size=10_000)
    tokens = [rng.integers(40, size=len(topics))]
    for _ in range(8):
        tokens.append(rng.multinomial(1, chances[topics, tokens[-1]]).argmax(axis=1))
    texts = torch.tensor(np.stack(tokens, axis=1))
    return Source(texts[:, :-1], torch.tensor(topics), texts[:, 1:], "language")


def _unlabelled(load: Callable[[], Samples]) -> Source:
    """For a bare encoder, which learns to tell a sample's two noisy views from other samples."""
    inputs, labels = load()
    return Source(inputs, labels, inputs.new_zeros(len(inputs), 16), "embedding")


TUNED_ON: dict[str, Callable[[], Source]] = {
    "garments": partial(_classifier, _garments),
    "noisy garments": partial(_classifier, _noisy_garments),
    "digits": partial(_classifier, data.digits),
    "letters": partial(_classifier, _letters),
    "two garments": lambda: _classifier(lambda: _halved(data.fashion_in_two())),
    "three letters": partial(_classifier, partial(data.first_classes, _letters, 12, 3)),
    "five garments": partial(_classifier, partial(data.first_classes, _garments, 5, 5)),
    "unbalanced garments": lambda: _classifier(lambda: _halved(data.fashion_unbalanced())),
    "digit pairs": partial(_classifier, data.digit_pairs),
    "easy blobs": partial(_classifier, partial(_blobs, 4, 2.0)),
    "hard blobs": partial(_classifier, partial(_blobs, 7, 0.8)),
    "many blobs": partial(_classifier, partial(_blobs, 16, 1.5)),
    "a letter's width": partial(_one_column, _letters, 2),
    "a garment's ink": partial(_ink, _garments, 1),
    "a digit's ink": partial(_ink, data.digits, 2),
    "a digit's outline": partial(_outlines, data.digits),
    "a letter's attributes": partial(_attributes, _letters),
    "a garment's attributes": partial(_attributes, _garments),
    "topics": partial(_topics, 0),
    "unlabelled garments": partial(_unlabelled, _garments),
}
NEVER_TUNED_ON: dict[str, Callable[[], Source]] = {
    "whole garments": partial(_classifier, partial(data.fashion_mnist, "t10k")),
    "satellite": partial(_classifier, _satellite),
    "dna": partial(_classifier, partial(data.uci_table, "DNA", "Class")),
    "vowel": partial(_classifier, partial(data.uci_table, "Vowel", "Class")),
    "a satellite band": partial(_one_column, _satellite, 17),
    "a garment's outline": partial(_outlines, _garments),
    "a soil's attributes": partial(_attributes, _satellite),
    "other topics": partial(_topics, 1),
}


@cache
def load_source(name: str) -> Source:
    return (TUNED_ON | NEVER_TUNED_ON)[name]()
