"""The small fitted networks that turn features into an estimate.

`python -m benchmarks.validation.fit` writes them. They are in TOML, which Flower keeps in an app
bundle, unlike NumPy's files.
"""

import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import numpy as np
from scipy.special import expit

from flwr_nmi.findings.heterogeneity.evidence import Source
from flwr_nmi.metrics.arrays import Floats

MOST_DEVIATIONS = 4.0  # a feature is held this near to its mean in the study


@dataclass(frozen=True)
class Estimate:
    """A distance between the clients, and an interval that holds it nine times in ten.

    All three are log odds. The distance is the skew of the labels or other targets. `other_odds`
    are the log odds that inputs or labelling rules differ too, and `other_share` is the
    distance that those would give.
    """

    low: float
    middle: float
    high: float
    other_odds: float
    other_share: float

    @property
    def width(self) -> float:
        return self.high - self.low

    def holds(self, log_odds: float) -> bool:
        return self.low <= log_odds <= self.high

    @classmethod
    def from_outputs(cls, outputs: Sequence[float]) -> "Estimate":
        middle, log_below, log_above, other_odds, other_share = outputs
        low = middle - math.exp(log_below)
        high = middle + math.exp(log_above)
        return cls(low, middle, high, other_odds, float(expit(other_share)))


@dataclass(frozen=True)
class Network:
    """A small perceptron over standardized features.

    Each layer is a matrix, whose last row is the bias. Between layers there is a SiLU.

    `farthest` is how far the study's features lay from their means, in standard deviations.
    """

    features: Sequence[str]
    means: Floats
    deviations: Floats
    farthest: float
    layers: Sequence[Floats]

    def __call__(self, features: Mapping[str, float]) -> Estimate | None:
        """Return the estimate, or `None` for features unlike all that it was fitted on."""
        values = np.array([features[name] for name in self.features])
        values = np.clip((values - self.means) / self.deviations, -MOST_DEVIATIONS, MOST_DEVIATIONS)
        if not math.sqrt(np.square(values).mean()) <= self.farthest:
            return None
        *hidden, last = self.layers
        for layer in hidden:
            values = values @ layer[:-1] + layer[-1]
            values *= expit(values)
        return Estimate.from_outputs((values @ last[:-1] + last[-1]).tolist())


@cache
def network_for(source: Source) -> Network:
    saved = tomllib.loads((files(__package__) / "networks" / f"{source}.toml").read_text())
    means, deviations = np.array(list(saved["features"].values())).T
    layers = [np.array(layer) for layer in saved["layers"]]
    return Network(list(saved["features"]), means, deviations, saved["farthest"], layers)
