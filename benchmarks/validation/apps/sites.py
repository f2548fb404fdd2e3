"""A few unequal sites: their data, and the model that they train."""

from dataclasses import astuple, dataclass
from functools import cache, partial

import numpy as np
from torch import Tensor, nn

from benchmarks import data
from benchmarks.data import Samples
from benchmarks.validation.corpora import CORPORA

_PUBLIC_ROWS, _ROWS_A_SITE, _FEWEST_ROWS, _TINY_ROWS = 500, 300, 30, 20
_SIZE_SPREAD = 0.7  # the standard deviation of a site's log size
_HIDDEN, _RANK = 48, 4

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
        (x, y), rng = _load(self.dataset), self.rng("data")
        order = rng.permutation(len(y))
        public = order[: min(_PUBLIC_ROWS, len(y) // 4)]
        pool = order[len(public) :][: _ROWS_A_SITE * self.sites]
        if self.is_tiny:
            parts = pool[: _TINY_ROWS * self.sites].reshape(self.sites, -1)
            return (x[public], y[public]), [(x[rows], y[rows]) for rows in parts]
        while True:
            owners = self._owners(y[pool].numpy(), rng)
            if np.bincount(owners, minlength=self.sites).min() >= _FEWEST_ROWS:
                held = (pool[owners == site] for site in range(self.sites))
                return (x[public], y[public]), [(x[rows], y[rows]) for rows in held]

    def warm_up(self) -> Samples:
        """Rows for pretraining. In a small data set, the sites hold some of them too."""
        (x, y), rng = _load(self.dataset), self.rng("data")
        rows = rng.permutation(len(y))[-_ROWS_A_SITE:]
        return x[rows], y[rows]

    def _owners(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        sizes = rng.lognormal(0, _SIZE_SPREAD, self.sites)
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
        self.down, self.up = nn.Linear(inputs, _RANK, False), nn.Linear(_RANK, outputs, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.frozen(x) + self.up(self.down(x))
        return output


def new_model(kind: str, inputs: int, classes: int) -> nn.Module:
    """`kind` is "plain", "batch norm" or "lora"."""
    linear = LowRankLinear if kind == "lora" else nn.Linear
    norm = [nn.BatchNorm1d(_HIDDEN)] if kind == "batch norm" else []
    body = [linear(inputs, _HIDDEN), *norm, nn.ReLU(), linear(_HIDDEN, _HIDDEN), nn.ReLU()]
    return nn.Sequential(*body, nn.Linear(_HIDDEN, classes))


@cache
def _load(dataset: str) -> Samples:
    """Flat rows. Fashion-MNIST is halved to 14 pixels a side, which trains four times as fast."""
    x, y = _LOADERS[dataset]()
    return (nn.functional.avg_pool2d(x, 2) if x.shape[-1] == 28 else x).flatten(1), y
