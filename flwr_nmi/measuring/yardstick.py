"""What every client of a round is measured against."""

import math
from contextlib import suppress
from dataclasses import dataclass

import torch

from flwr_nmi.embedding.embedder import Embedding
from flwr_nmi.metrics.alignment import Gram
from flwr_nmi.metrics.arrays import CollapsedError, Floats
from flwr_nmi.metrics.predictions import Predictions
from flwr_nmi.metrics.representations import Clustering, Representation
from flwr_nmi.records import ClientScore, Status, UnscorableError, band
from flwr_nmi.settings import Settings
from flwr_nmi.weights.tensors import Tensors, close, distance, norm, same


@dataclass(frozen=True)
class Snapshot:
    """A model's weights and what it made of the public data."""

    state: Tensors
    embedding: Embedding


class Yardstick:
    """The reference model, clustered once, and the model that the round started from."""

    def __init__(
        self,
        reference: Snapshot,
        start: Snapshot | None,
        layers: list[str],
        parameters: list[str],
        settings: Settings,
    ) -> None:
        self._reference, self._start = reference, start
        self._layers, self._parameters, self._settings = layers, parameters, settings
        space = Representation(reference.embedding.layers[0])
        self._gram = Gram(space.points)
        self._clustered = {0: Clustering(space, settings.clustering)}
        for index, layer in enumerate(reference.embedding.layers[1:], start=1):
            with suppress(CollapsedError):
                self._clustered[index] = Clustering(Representation(layer), settings.clustering)
        self._start_norm = norm(start.state, parameters) if start else 0.0
        output = start.embedding.output if start else None
        self._start_predictions = None if output is None else Predictions(output)

    def score(self, client: Snapshot) -> ClientScore:
        """Raises `UnscorableError` where a number would mislead."""
        space = Representation(client.embedding.layers[0])
        if self._is_blind(client, 0):
            raise UnscorableError(
                Status.NOT_MEASURABLE,
                f'its weights differ only after the watched layer ("{self._layers[0]}"); '
                'watch a later one, such as layer="output"',
            )
        overlap = self._clustered[0].overlap(space)
        nmi = overlap.nmi(self._settings.clustering.average)
        moved = shift = reversal = None
        if self._start:
            moved = distance(client.state, self._start.state, self._parameters)
            self._check_is_no_delta(client.state, moved)
        if self._start_predictions and client.embedding.output is not None:
            predictions = Predictions(client.embedding.output)
            shift = predictions.shift(self._start_predictions)
            reversal = predictions.reversal(self._start_predictions)
        return ClientScore(
            Status.OK,
            nmi=nmi,
            ami=overlap.ami("max"),
            cka=self._gram.cka(Gram(space.points)),
            update_norm=_finite(moved),
            band=band(nmi, self._settings.thresholds),
            output_shift=_finite(shift),
            reversal=reversal,
            layers=self._all_layers(client, nmi),
        )

    def nmi(self, model: Snapshot, other: Snapshot) -> float | None:
        """The NMI of two global models, of which one is the reference."""
        if _differs_only_later(model, other, 0, _averaging_error(model.state)):
            return None
        return self._nmi((other if model is self._reference else model).embedding.layers[0], 0)

    def _check_is_no_delta(self, state: Tensors, moved: float) -> None:
        """A delta has the shapes of weights, but lies far closer to zero than to the start."""
        # The first test is free, and spares nearly every client the second.
        if (
            self._settings.updates == "weights"
            and moved > self._start_norm / 2
            and norm(state, self._parameters) < moved / 4
        ):
            raise UnscorableError(
                Status.INCOMPATIBLE,
                'its weights are so small that they look like a delta; if so, pass updates="delta"',
            )

    def _all_layers(self, client: Snapshot, first: float) -> dict[str, float | None] | None:
        if len(self._layers) == 1:
            return None
        others = (
            None if self._is_blind(client, index) else self._nmi(layer, index)
            for index, layer in enumerate(client.embedding.layers[1:], start=1)
        )
        return dict(zip(self._layers, (first, *others), strict=True))

    def _nmi(self, layer: Floats, index: int) -> float | None:
        if index in self._clustered:
            with suppress(CollapsedError):
                overlap = self._clustered[index].overlap(Representation(layer))
                return overlap.nmi(self._settings.clustering.average)
        return None

    def _is_blind(self, client: Snapshot, index: int) -> bool:
        if self._start:
            return _differs_only_later(client, self._start, index, tolerance=0.0)
        return _differs_only_later(client, self._reference, index, _averaging_error(client.state))


def _differs_only_later(a: Snapshot, b: Snapshot, index: int, tolerance: float) -> bool:
    """Whether the weights differ in ways that this layer cannot show."""
    x, y = (torch.from_numpy(model.embedding.layers[index]) for model in (a, b))
    return close(x, y, tolerance) and not same(a.state, b.state, tolerance)


def _averaging_error(state: Tensors) -> float:
    """Averaging rounds even the weights that nobody trained."""
    dtypes = {tensor.dtype for tensor in state.values() if tensor.is_floating_point()}
    return max([1e-5, *(4 * torch.finfo(dtype).eps for dtype in dtypes)])


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
