"""What every client of a round is measured against."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from flwr_nmi.embedding.embedder import Snapshot
from flwr_nmi.measuring.comparison import Change, Comparison, EmbeddingPair
from flwr_nmi.metrics.alignment import Gram
from flwr_nmi.metrics.arrays import CollapsedError
from flwr_nmi.metrics.predictions import Predictions
from flwr_nmi.metrics.representations import Clustering, Representation, SavedClustering
from flwr_nmi.records import ClientScore, Status, UnscorableError, band
from flwr_nmi.settings import Settings
from flwr_nmi.weights.tensors import averaging_error, close, same


class Reference:
    """The reference model, clustered once, and the model that the round started from."""

    def __init__(
        self, model: Snapshot, start: Snapshot | None, layers: Sequence[str], settings: Settings
    ) -> None:
        self.model, self._start = model, start
        self._layers, self._settings = layers, settings
        first = Representation(model.embedding.layers[0])
        self._gram = Gram(first.points)
        self._clusterings = {0: Clustering(first, settings.clustering)}
        for index, layer in enumerate(model.embedding.layers[1:], start=1):
            with suppress(CollapsedError):
                self._clusterings[index] = Clustering(Representation(layer), settings.clustering)
        self._start_norm = start.weights.norm() if start else 0.0
        output = start.embedding.output if start else None
        self._start_predictions = None if output is None else Predictions(output)

    @property
    def clustering(self) -> SavedClustering:
        return self._clusterings[0].saved()

    def score(self, client: Snapshot) -> ClientScore:
        """Raises `UnscorableError` or `CollapsedError` where a number would mislead."""
        comparison = Comparison(
            self._embeddings(client),
            Change(client.weights, self._start.weights) if self._start else None,
            self._outputs(client),
        )
        signals = comparison.signals()
        self._check_is_no_delta(client, signals.get("update_norm", 0.0))
        score = replace(ClientScore(Status.OK), **signals)  # type: ignore[arg-type]
        nmi = signals["nmi"]
        return replace(
            score, band=band(nmi, self._settings.thresholds), layers=self._all_layers(client, nmi)
        )

    def nmi_to_model(self, other: Snapshot) -> float | None:
        """The NMI of the reference and the round's other global model."""
        tolerance = averaging_error(other.weights.tensors)
        if _differs_only_later(other, self.model, 0, tolerance):
            return None
        return self._layer_nmi(other, 0)

    def nmi_to_clustering(self, saved: SavedClustering) -> float | None:
        """The NMI of the reference and a model of which only the clusters are known."""
        options = self._settings.clustering
        with suppress(CollapsedError):
            earlier = Clustering(saved, options)
            return earlier.overlap(Representation(self.model.embedding.layers[0])).nmi(
                options.average
            )
        return None

    def _embeddings(self, client: Snapshot) -> EmbeddingPair:
        representation = Representation(client.embedding.layers[0])
        if self._is_blind(client, 0):
            raise UnscorableError(
                Status.NOT_MEASURABLE,
                f'its weights differ only after the watched layer ("{self._layers[0]}"); '
                'watch a later one, such as layer="output"',
            )
        overlap = self._clusterings[0].overlap(representation)
        average = self._settings.clustering.average
        return EmbeddingPair(overlap, average, Gram(representation.points), self._gram)

    def _outputs(self, client: Snapshot) -> Change[Predictions] | None:
        if self._start_predictions is None or client.embedding.output is None:
            return None
        return Change(Predictions(client.embedding.output), self._start_predictions)

    def _check_is_no_delta(self, client: Snapshot, moved: float) -> None:
        """A delta has the shapes of weights, but lies far closer to zero than to the start."""
        # The first test is free, and spares nearly every client the second.
        if (
            self._settings.updates == "weights"
            and moved > self._start_norm / 2
            and client.weights.norm() < moved / 4
        ):
            raise UnscorableError(
                Status.INCOMPATIBLE,
                'its weights are so small that they look like a delta; if so, pass updates="delta"',
            )

    def _all_layers(self, client: Snapshot, first: float) -> dict[str, float | None] | None:
        if len(self._layers) == 1:
            return None
        others = (
            None if self._is_blind(client, index) else self._layer_nmi(client, index)
            for index in range(1, len(self._layers))
        )
        return dict(zip(self._layers, (first, *others), strict=True))

    def _layer_nmi(self, other: Snapshot, index: int) -> float | None:
        if index in self._clusterings:
            with suppress(CollapsedError):
                representation = Representation(other.embedding.layers[index])
                overlap = self._clusterings[index].overlap(representation)
                return overlap.nmi(self._settings.clustering.average)
        return None

    def _is_blind(self, client: Snapshot, index: int) -> bool:
        if self._start:
            return _differs_only_later(client, self._start, index, tolerance=0.0)
        tolerance = averaging_error(client.weights.tensors)
        return _differs_only_later(client, self.model, index, tolerance)


def _differs_only_later(a: Snapshot, b: Snapshot, index: int, tolerance: float) -> bool:
    """Whether the weights differ in ways that this layer cannot show."""
    x, y = (torch.from_numpy(model.embedding.layers[index]) for model in (a, b))
    return close(x, y, tolerance) and not same(a.weights.tensors, b.weights.tensors, tolerance)
