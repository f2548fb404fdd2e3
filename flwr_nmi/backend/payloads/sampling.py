"""Sample a model's weights, for the checks that need no forward pass."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from flwr_nmi.backend.payloads.weights import ModelWeights
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.weight_samples import WeightSample

_WEIGHTS = 3_000
_FEWEST_A_MATRIX = 64


class WeightSampler:
    """Takes the same few thousand weights from every model.

    Vectors are left out: a norm layer's weights are near 1 in any model, trained or not.

    `norms` names the BatchNorm layers, and `order` the parameters as a pass uses them.
    """

    def __init__(self, template: ModelWeights, norms: Sequence[str], order: Sequence[str]) -> None:
        parameters = {name: template.tensors[name] for name in template.parameters}
        sizes = {
            n: t.numel() for n, t in parameters.items() if t.ndim > 1 and t.is_floating_point()
        }
        each = max(_WEIGHTS // max(len(sizes), 1), _FEWEST_A_MATRIX)
        rng = np.random.default_rng(0)
        self._places = {
            name: torch.from_numpy(np.sort(rng.choice(size, min(each, size), replace=False)))
            for name, size in sizes.items()
        }
        self._first_matrix = [name for name in order if name in sizes][:1]
        layers = [name.rpartition(".")[0] for name in order]
        self._first_norm = [norm for norm in (*layers, *norms) if norm in norms][:1]

    def __call__(self, weights: ModelWeights) -> WeightSample:
        tensors = weights.tensors
        taken = {name: tensors[name].take(places) for name, places in self._places.items()}
        return WeightSample(
            _joined(list(taken.values())),
            _joined([taken[name] for name in self._first_matrix]),
            _joined([tensors[f"{norm}.running_var"] for norm in self._first_norm]),
        )


def _joined(parts: list[Tensor]) -> Floats:
    return torch.cat(parts).float().numpy() if parts else np.zeros(0, np.float32)
