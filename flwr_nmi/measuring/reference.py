"""Measure each client's model against the round's global models."""

import threading
from collections.abc import Collection
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np

from flwr_nmi.backend.backend import Backend
from flwr_nmi.backend.running.passes import Snapshot
from flwr_nmi.measuring.comparison import ClientMeasurement, Comparison, EmbeddingPair, OutputPair
from flwr_nmi.metrics.alignment import Gram
from flwr_nmi.metrics.arrays import CollapsedError, Floats
from flwr_nmi.metrics.harm import ClassHarm, PartHarm
from flwr_nmi.metrics.information import Overlap, nmi_of_answers
from flwr_nmi.metrics.novelty import NoveltyMeter
from flwr_nmi.metrics.outputs import Outputs, Predictions, class_numbers
from flwr_nmi.metrics.pairs import PairGrader
from flwr_nmi.metrics.profile import Profiler
from flwr_nmi.metrics.representations import Clustering, Representation, SavedClustering
from flwr_nmi.metrics.sketch import ChangeReader
from flwr_nmi.records.reports import ClientScore
from flwr_nmi.records.statuses import Status, UnscorableError

_PART_TOLERANCE = 0.2
_FEW_VALUES = 1 << 18  # in an embedding's layers and outputs


class Reference:
    """The reference model, clustered once, and the model that the round started from.

    If it `watches_outputs`, the predictions take the place of the watched layer. `received`
    names the tensors that the server has ever sent.
    """

    def __init__(
        self,
        model: Snapshot,
        start: Snapshot | None,
        backend: Backend,
        watches_outputs: bool,
        received: Collection[str],
    ) -> None:
        self.model = model
        self._start = start
        self.watches_outputs = watches_outputs
        self._backend = backend
        self._reader = backend.outputs
        self._layers = backend.layers
        self._received = received
        self._settings = backend.settings
        first = Representation(self._layer(model, 0))
        self._gram = Gram(first.points, debiased=True)
        self._clusterings = self._cluster_layers(first)
        self.one_at_a_time = threading.Lock() if self._threads_take_turns else nullcontext()
        self._reference_outputs = self._reader.read(model.embedding.output)
        if self._reference_outputs:
            self._reference_answers = self._reference_outputs.answers(self._reference_outputs)

        self._start_norm = 0.0
        self._start_outputs: Outputs | None = None
        self.profiler: Profiler | None = None
        self._pair_grader: PairGrader | None = None
        self._class_harm: ClassHarm | None = None
        self._part_harm: PartHarm | None = None
        self._novelty_meter: NoveltyMeter | None = None
        self._change_reader: ChangeReader | None = None
        if start:
            self._prepare_for_updates(start)

    @property
    def _threads_take_turns(self) -> bool:
        """Whether one client is measured at a time, while the other threads run models.

        A small embedding is measured in hundreds of short NumPy calls. Two threads that did so at
        once would keep handing each other the GIL.
        """
        arrays = (*self.model.embedding.layers, self.model.embedding.output)
        is_small = sum(array.size for array in arrays if array is not None) <= _FEW_VALUES
        return is_small and self._settings.clustering.is_anchored

    def _cluster_layers(self, first: Representation) -> dict[int, Clustering]:
        """Cluster each watched layer. A later one that has collapsed is left out."""
        options = self._settings.clustering
        clusterings = {0: Clustering(first, options)}
        for index, layer in enumerate(self.model.embedding.layers[1:], start=1):
            with suppress(CollapsedError):
                clusterings[index] = Clustering(Representation(layer), options)
        return clusterings

    def _prepare_for_updates(self, start: Snapshot) -> None:
        """Set up what compares a client with the starting model, as far as the task allows."""
        reader = self._reader
        self._start_norm = start.weights.norm()
        self._start_outputs = reader.read(start.embedding.output)
        if start.embedding.entry_inputs is not None and not self._settings.stand_in:
            self._novelty_meter = NoveltyMeter(start.embedding.entry_inputs)
        if isinstance(self._start_outputs, Predictions) and reader.why_no_profile is None:
            self._prepare_for_classes(self._start_outputs)
            return
        if self._start_outputs:
            self._change_reader = ChangeReader(self._start_outputs)
        truth = reader.truth
        if truth and (labelled := reader.labelled(start.embedding.output)):
            parts = self._clusterings[0].labels[reader.sample_of_each_unit][truth.is_labelled]
            self._part_harm = PartHarm(labelled, truth.labels, parts)

    def _prepare_for_classes(self, start: Predictions) -> None:
        answers = start.shares.argmax(axis=0)
        truth = self._reader.truth
        if truth is None:  # the model's own answers stand in for labels
            self.profiler = Profiler(start)
            self._class_harm = ClassHarm(start, np.arange(len(answers)), answers)
            return
        rows = np.flatnonzero(truth.is_labelled)
        classes = class_numbers(truth.labels)
        labels = np.full(len(answers), -1)
        labels[rows] = classes
        self.profiler = Profiler(start, labels)
        self._class_harm = ClassHarm(start, rows, classes)
        self._pair_grader = PairGrader(start, rows, classes)

    @property
    def clustering(self) -> SavedClustering:
        return self._clusterings[0].saved()

    def measure(self, client: Snapshot) -> ClientMeasurement:
        """Measure a client. One with no NMI keeps the signals that need only the starting model."""
        embeddings = None
        status = Status.OK
        reason = None
        try:
            embeddings = self._embeddings(client)
        except CollapsedError as error:
            status = Status.COLLAPSED
            reason = str(error)
        layers = self._backend.layer_order
        update = client.weights.update_from(self._start.weights, layers) if self._start else None
        own_outputs = self._reader.read(client.embedding.output)
        outputs = None
        profile = None
        pairs = None
        if own_outputs and self._start_outputs:
            outputs = OutputPair(own_outputs, self._start_outputs)
        if self.profiler and outputs and isinstance(outputs.client, Predictions):
            profile = self.profiler(outputs.client)
            pairs = self._pair_grader(outputs.client) if self._pair_grader else None
        local_layer = self._backend.find_local_layer(client.weights.sent, self._received)
        harm = None if local_layer or self._settings.stand_in else self._harm(client, outputs)
        prediction_nmi = self._prediction_nmi(own_outputs)
        novelty = None if local_layer else self._novelty(client)
        comparison = Comparison(embeddings, update, outputs, profile, harm, prediction_nmi, novelty)
        signals = comparison.signals()
        if status is Status.OK:
            self._check_is_not_a_delta(client, signals.get("update_norm", 0.0))
        if status is Status.OK and embeddings is None:
            status = Status.NOT_MEASURABLE
            reason = (
                f'its weights differ only after the watched layer ("{self._layers[0]}"), so it '
                'has no NMI; for one, watch a later layer, such as layer="output"'
            )
        score = ClientScore(status, reason, **signals)  # type: ignore[arg-type]
        if score.nmi is not None:
            score = replace(score, layers=self._all_layers(client, score.nmi))
        change = self._change_reader(own_outputs) if self._change_reader and own_outputs else None
        return ClientMeasurement(
            score,
            profile,
            outputs=client.embedding.output,
            partition=embeddings.partition if embeddings else None,
            local_layer=local_layer,
            sample=self._backend.sample(client.weights),
            pairs=pairs,
            change=change,
        )

    def nmi_to_model(self, other: Snapshot) -> float | None:
        """Return the NMI of the reference and the round's other global model."""
        if self._differs_only_later(other, self.model, 0, other.weights.averaging_error):
            return None
        return self._layer_nmi(other, 0)

    def nmi_to_clustering(self, saved: SavedClustering) -> float | None:
        """Return the NMI of the reference and a model of which only the clusters are known."""
        options = self._settings.clustering
        with suppress(CollapsedError):
            earlier = Clustering(saved, options)
            return earlier.overlap(Representation(self._layer(self.model, 0))).nmi(options.average)
        return None

    def _embeddings(self, client: Snapshot) -> EmbeddingPair | None:
        representation = Representation(self._layer(client, 0))
        if self._layer_cannot_show_change(client, 0):
            return None
        clustering = self._clusterings[0]
        average = self._settings.clustering.average
        partition = clustering.cluster(representation)
        overlap = Overlap(clustering.labels, partition)
        gram = Gram(representation.points, debiased=True)
        return EmbeddingPair(partition, overlap, average, gram, self._gram)

    def _prediction_nmi(self, client: Outputs | None) -> float | None:
        reference = self._reference_outputs
        if client is None or reference is None:
            return None
        average = self._settings.clustering.average
        return nmi_of_answers(client.answers(reference), self._reference_answers, average)

    def _harm(self, client: Snapshot, outputs: OutputPair | None) -> float | None:
        if self._class_harm and outputs and isinstance(outputs.client, Predictions):
            return self._class_harm(outputs.client)
        if self._part_harm and (labelled := self._reader.labelled(client.embedding.output)):
            return self._part_harm(labelled)
        return None

    def _novelty(self, client: Snapshot) -> float | None:
        layer = self._backend.entry_layer
        if layer is None or not (self._start and self._novelty_meter):
            return None
        return self._novelty_meter(layer.sample_update(client.weights, self._start.weights))

    def _check_is_not_a_delta(self, client: Snapshot, moved: float) -> None:
        """Refuse a delta, which has the shapes of weights but lies nearer to 0 than the start."""
        if self._settings.updates != "weights" or moved <= self._start_norm / 2:
            return  # nearly every client passes this test, which needs no further norm
        size = client.weights.norm()
        # A narrow sub-model is small too, but what it holds is a part of the start.
        overlap = (size**2 + self._start_norm**2 - moved**2) / 2
        is_part_of_start = abs(overlap - size**2) < _PART_TOLERANCE * size**2
        if size < moved / 4 and not is_part_of_start:
            raise UnscorableError(
                Status.INCOMPATIBLE,
                'its weights are so small that they look like a delta; if so, pass updates="delta"',
            )

    def _all_layers(self, client: Snapshot, first: float) -> dict[str, float | None] | None:
        if len(self._layers) == 1:
            return None
        scores: dict[str, float | None] = {**dict.fromkeys(self._layers), self._layers[0]: first}
        for index, layer in enumerate(self._layers[1:], start=1):
            if not self._layer_cannot_show_change(client, index):
                scores[layer] = self._layer_nmi(client, index)
        return scores

    def _layer_nmi(self, other: Snapshot, index: int) -> float | None:
        if index in self._clusterings:
            with suppress(CollapsedError):
                representation = Representation(self._layer(other, index))
                overlap = self._clusterings[index].overlap(representation)
                return overlap.nmi(self._settings.clustering.average)
        return None

    def _layer(self, model: Snapshot, index: int) -> Floats:
        if self.watches_outputs:
            return self._reader.as_layer(model.embedding)
        return model.embedding.layers[index]

    def _layer_cannot_show_change(self, client: Snapshot, index: int) -> bool:
        if self._start:
            return self._differs_only_later(client, self._start, index, tolerance=0.0)
        return self._differs_only_later(client, self.model, index, client.weights.averaging_error)

    def _differs_only_later(self, a: Snapshot, b: Snapshot, index: int, tolerance: float) -> bool:
        """Return whether the weights differ in ways that this layer cannot show."""
        x = self._layer(a, index)
        y = self._layer(b, index)
        if tolerance:
            is_same = abs(x - y).max() <= tolerance * abs(y).max()
        else:
            is_same = np.array_equal(x, y)
        return bool(is_same) and not a.weights.equals(b.weights, tolerance)
