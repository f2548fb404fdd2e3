"""A few unequal sites: their data, and the model that they train."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import data, models
from benchmarks.data import Samples
from benchmarks.validation.corpora import CORPORA

_PUBLIC_ROWS = 500
_ROWS_A_SITE = 300
_FEWEST_ROWS = 30
_TINY_ROWS = 20
_SIZE_SPREAD = 0.7  # the standard deviation of a site's log size
_HIDDEN = 48
_RANK = 4

_LOADERS = {name: corpus.load for name, corpus in CORPORA.items()} | {
    "vehicle": partial(data.uci_table, "Vehicle", "Class"),
    "vowel": partial(data.uci_table, "Vowel", "Class"),
    # Two classes, of which one is about a tenth of the samples.
    "rare coats": partial(data.one_against_the_rest, CORPORA["fashion"].load, 4),
    "rare stubble": partial(data.one_against_the_rest, CORPORA["satellite"].load, 4),
    # Several classes, of which one is most of the samples.
    "mostly one garment": partial(data.first_classes_merged, CORPORA["fashion"].load, 7),
    "mostly one digit": partial(data.first_classes_merged, CORPORA["digits"].load, 7),
    "mostly one soil": partial(data.first_classes_merged, CORPORA["satellite"].load, 4),
    "mostly one vowel": partial(
        data.first_classes_merged, partial(data.uci_table, "Vowel", "Class"), 8
    ),
}
# Whole images, dealt out by class as Flower's DirichletPartitioner does it.
TEXTBOOK = {"textbook": CORPORA["fashion"].load, "textbook, two classes": data.fashion_in_two}
_TEXTBOOK_ROWS = 4_000


def _one_column(column: int, x: Tensor) -> Samples:
    return torch.cat([x[:, :column], x[:, column + 1 :]], dim=1), x[:, column, None]


def _lower_half(x: Tensor) -> Samples:
    """From the upper half of an image, the ink in each quarter of its lower half."""
    upper, lower = x.chunk(2, dim=1)
    ink = lower.reshape(len(x), 4, -1).mean(dim=2)
    return upper, (ink - ink.mean()) / ink.std()


def _outline(side: int, x: Tensor) -> Samples:
    """Find the pixels of the object, in front of a faint other one and under noise."""
    images = x.reshape(-1, 1, side, side)
    generator = torch.Generator().manual_seed(0)
    noise = 0.1 * torch.randn(images.shape, generator=generator)
    return images + 0.3 * images.roll(1, 0).transpose(2, 3) + noise, (images[:, 0] > 0.25).long()


# Other tasks: a data set, and its inputs and targets. Sites are still dealt out by class, so under
# a Dirichlet split their inputs differ.
OTHER_TASKS: dict[str, tuple[str, Callable[[Tensor], Samples]]] = {
    "a letter's width": ("letters", partial(_one_column, 2)),
    "a digit's ink": ("digits", _lower_half),
    "a satellite band": ("satellite", partial(_one_column, 17)),
    "a garment's ink": ("fashion", lambda x: _lower_half(x[:, :192])),
    "a vehicle's compactness": ("vehicle", partial(_one_column, 0)),
    "a digit's outline": ("digits", partial(_outline, 8)),
    "a garment's outline": ("fashion", partial(_outline, 14)),
}


@dataclass(frozen=True)
class Consortium:
    """`alpha` is the Dirichlet concentration of the label split; `None` is IID."""

    dataset: str
    sites: int
    alpha: float | None
    adam: bool
    evaluates: bool
    seed: int
    is_tiny: bool = False  # every site has 20 samples

    @property
    def split(self) -> str:
        return "IID" if self.alpha is None else f"Dirichlet {self.alpha:g}"

    def rng(self, purpose: str) -> np.random.Generator:
        """The same whether or not it `is_tiny`."""
        return np.random.default_rng(list(f"{purpose} {astuple(self)[:-1]}".encode()))

    def deal(self) -> tuple[Samples, list[Samples]]:
        """The public data, and each site's."""
        source, to_task = OTHER_TASKS.get(self.dataset, (self.dataset, None))
        (x, classes) = _load(source)
        rng = self.rng("data")
        order = rng.permutation(len(classes))
        public = order[: min(_PUBLIC_ROWS, len(classes) // 4)]
        size = _TEXTBOOK_ROWS if self.dataset in TEXTBOOK else _ROWS_A_SITE * self.sites
        pool = order[len(public) :][:size]
        held = list(pool[: _TINY_ROWS * self.sites].reshape(self.sites, -1)) * self.is_tiny
        while not held:
            owners = self._owners(classes[pool].numpy(), rng)
            if np.bincount(owners, minlength=self.sites).min() >= _FEWEST_ROWS:
                held = [pool[owners == site] for site in range(self.sites)]
        parts = [
            to_task(x[rows]) if to_task else (x[rows], classes[rows]) for rows in (public, *held)
        ]
        return parts[0], parts[1:]

    def warm_up(self) -> Samples:
        """Rows for pretraining. In a small data set, the sites hold some of them too."""
        (x, y) = _load(self.dataset)
        rng = self.rng("data")
        rows = rng.permutation(len(y))[-_ROWS_A_SITE:]
        return x[rows], y[rows]

    def _owners(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        sizes = rng.lognormal(0, _SIZE_SPREAD * (self.dataset not in TEXTBOOK), self.sites)
        owners = np.empty(len(labels), int)
        for label in np.unique(labels):
            shares = sizes * (rng.gamma(self.alpha, size=self.sites) if self.alpha else 1) + 1e-12
            rows = labels == label
            owners[rows] = rng.choice(self.sites, rows.sum(), p=shares / shares.sum())
        return owners


class LowRankLinear(nn.Module):
    """A frozen linear layer with a LoRA adapter."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.frozen = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down = nn.Linear(inputs, _RANK, False)
        self.up = nn.Linear(_RANK, outputs, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.frozen(x) + self.up(self.down(x))
        return output


def new_model(kind: str, inputs: int, classes: int) -> nn.Module:
    """`kind` is "plain", "batch norm", "lora", "segmenter" or, for images, "lenet" or "mlp"."""
    if kind == "lenet":
        return models.lenet(classes)
    if kind == "mlp":
        return models.mlp(classes=classes)
    if kind == "segmenter":
        first, second = (nn.Conv2d(width, 8, 3, padding=1) for width in (1, 8))
        return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Conv2d(8, classes, 1))
    linear = LowRankLinear if kind == "lora" else nn.Linear
    norm = [nn.BatchNorm1d(_HIDDEN)] if kind == "batch norm" else []
    body = [linear(inputs, _HIDDEN), *norm, nn.ReLU(), linear(_HIDDEN, _HIDDEN), nn.ReLU()]
    return nn.Sequential(*body, nn.Linear(_HIDDEN, classes))


@cache
def _load(dataset: str) -> Samples:
    """Flat rows. Fashion-MNIST is halved to 14 pixels a side, which trains four times as fast."""
    if dataset in TEXTBOOK:
        return TEXTBOOK[dataset]()
    x, y = _LOADERS[dataset]()
    return (nn.functional.avg_pool2d(x, 2) if x.shape[-1] == 28 else x).flatten(1), y
