"""A model of a framework that we know how to read, such as Keras or scikit-learn."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flwr_nmi.backend.frameworks.function_model import (
    TRIAL_ROWS,
    Arrays,
    Function,
    FunctionModel,
    ModelFacts,
    inputs_of,
)
from flwr_nmi.backend.public_data import batches
from flwr_nmi.backend.public_data.batches import Batch
from flwr_nmi.runtime.text import describe


class KnownModel(FunctionModel):
    """A model whose framework tells its `facts`.

    `apply(arrays, x)` returns the predictions and the features, or `None` for a model without any.
    """

    def __init__(
        self, apply: Function, weights: Arrays, facts: ModelFacts, has_features: bool
    ) -> None:
        super().__init__(apply, weights)
        self.facts = facts
        self._has_features = has_features
        for name, parameter in self.named_parameters():
            if name in facts.statistics | facts.frozen:
                parameter.requires_grad_(False)

    def forward(self, batch: Batch) -> Any:
        output, features = self._apply_to(self.arrays(), batch)
        if features is None:
            return output
        return {"output": output, "features": torch.from_numpy(np.array(features))}

    def embedding(self, batch: Batch) -> Tensor:
        features: Tensor = self(batch)["features"]
        return features

    @property
    def embed_fn(self) -> Callable[[Any, Batch], Tensor] | None:
        return KnownModel.embedding if self._has_features else None

    @property
    def output_fn(self) -> Callable[[Any, Batch], Any] | None:
        """How the monitor gets the predictions, unless they come with the features."""
        return None if self._has_features else nn.Module.__call__

    def __str__(self) -> str:
        return "the model's own, on the public inputs"

    def run(self, arrays: Arrays, batch: Batch, function: str = "predict") -> Tensor:
        return self._apply_to(arrays, batch)[0]

    def hand_back(self, tensors: Mapping[str, Tensor], data: Batch) -> None:
        """Do nothing, as nothing is ever loaded into the app's model."""

    def check(self, data: Batch) -> None:
        batch = batches.take(data, slice(TRIAL_ROWS))
        try:
            self.run(self.arrays(), batch)
        except Exception as error:
            raise ValueError(
                f"{self.facts.name} failed on the public samples ({describe(error)}); pass them "
                "as (x, y), prepared as for training"
            ) from error

    def _apply_to(self, arrays: Arrays, batch: Batch) -> tuple[Tensor, Any]:
        output, features = self._functions["predict"](arrays, inputs_of(batch))
        return torch.from_numpy(np.array(output)), features
