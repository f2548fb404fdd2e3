"""Compare one client's model with the round's global models."""

import math
import threading
from collections.abc import Collection
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

import numpy as np

from flwr_nmi.backend.backend import Backend
from flwr_nmi.backend.payloads.weights import Update
from flwr_nmi.backend.running.passes import Snapshot
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.metrics.alignment import Gram
from flwr_nmi.metrics.arrays import CollapsedError, Floats, Labels
from flwr_nmi.metrics.harm import ClassHarm, PartHarm
from flwr_nmi.metrics.information import Average, Overlap, nmi_of_answers
from flwr_nmi.metrics.novelty import NoveltyMeter
from flwr_nmi.metrics.outputs import Outputs, Predictions, class_numbers
from flwr_nmi.metrics.pairs import OwnPairs, PairGrader
from flwr_nmi.metrics.profile import Profile, Profiler
from flwr_nmi.metrics.representations import Clustering, Representation, SavedClustering
from flwr_nmi.metrics.sketch import ChangeReader, OutputChange
from flwr_nmi.metrics.weight_samples import WeightSample
from flwr_nmi.records.reports import ClientScore
from flwr_nmi.records.statuses import Status, UnscorableError

_PART_TOLERANCE = 0.2
_FEW_VALUES = 1 << 18  # in an embedding's layers and outputs


@dataclass(frozen=True)
class EmbeddingPair:
    """The client's embedding, with its `partition`, and the reference model's."""

    partition: Labels
    overlap: Overlap
    average: Average
    client_gram: Gram
    reference_gram: Gram


@dataclass(frozen=True)
class OutputPair:
    """The client's outputs and the starting model's."""

    client: Outputs
    start: Outputs


@dataclass(frozen=True)
class Comparison:
    """A part is `None` where either side of it is unknown. Only a classifier has a profile."""

    embeddings: EmbeddingPair | None
    update: Update | None
    outputs: OutputPair | None
    profile: Profile | None
    harm: float | None = None
    prediction_nmi: float | None = None
    novelty: float | None = None

    def signals(self) -> dict[str, float]:
        """Return every signal that can be measured, by name."""
        values = {}
        for signal in SIGNALS:
            part = getattr(self, signal.reads)
            value = None if part is None else signal.measure(part)
            if value is not None and signal.bounds[0] <= value <= signal.bounds[1]:
                values[signal.name] = value
        return values


def score_outputs(outputs: Outputs, start: Outputs) -> ClientScore:
    """Return the signals that two models' outputs give by themselves."""
    prediction_nmi = nmi_of_answers(outputs.answers(start), start.answers(start), "geometric")
    comparison = Comparison(None, None, OutputPair(outputs, start), None, None, prediction_nmi)
    return ClientScore(Status.OK, **comparison.signals())  # type: ignore[arg-type]


@dataclass(frozen=True)
class ClientMeasurement:
    """What is reported of a client, and what only the findings get to see."""

    score: ClientScore
    profile: Profile | None = None
    outputs: Floats | None = None  # its model's raw predictions on the public data
    partition: Labels | None = None  # each public sample's cluster in its embedding
    local_layer: str | None = None  # one that it seems to train and not to send
    sample: WeightSample | None = None
    pairs: OwnPairs | None = None  # where there are public labels
    change: OutputChange | None = None  # where there are outputs, and no profile

    def within(self, limit: int) -> "ClientMeasurement":
        """Without outputs of over `limit` bytes, and with every n-th row of such a partition."""
        outputs = self.outputs
        partition = self.partition
        if partition is not None:
            partition = partition[:: math.ceil(partition.nbytes / limit)]
        fits = outputs is not None and outputs.nbytes <= limit
        return replace(self, outputs=outputs if fits else None, partition=partition)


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
        self._layers = backend.layers
        self._received = received
        self._settings = settings = backend.settings
        first = Representation(self._layer(model, 0))
        self._gram = Gram(first.points, debiased=True)
        # A small embedding is measured in hundreds of short NumPy calls. Two threads that do so at
        # once keep handing each other the GIL, so they take turns, and run models meanwhile.
        arrays = (*model.embedding.layers, model.embedding.output)
        is_small = sum(array.size for array in arrays if array is not None) <= _FEW_VALUES
        takes_turns = is_small and settings.clustering.is_anchored
        self.one_at_a_time = threading.Lock() if takes_turns else nullcontext()
        self._clusterings = {0: Clustering(first, settings.clustering)}
        for index, layer in enumerate(model.embedding.layers[1:], start=1):
            with suppress(CollapsedError):
                self._clusterings[index] = Clustering(Representation(layer), settings.clustering)
        self._start_norm = start.weights.norm() if start else 0.0
        self._start_outputs = backend.read(start.embedding.output) if start else None
        self._reference_outputs = backend.read(model.embedding.output)
        if self._reference_outputs:
            self._reference_answers = self._reference_outputs.answers(self._reference_outputs)
        self.profiler = None
        self._pair_grader = None
        self._class_harm: ClassHarm | None = None
        self._part_harm: PartHarm | None = None
        outputs = self._start_outputs
        truth = backend.truth
        if isinstance(outputs, Predictions) and backend.why_no_profile is None:
            answers = outputs.shares.argmax(axis=0)
            labels = None
            labelled = np.arange(len(answers)), answers  # its own answers stand in for labels
            if truth:
                labelled = np.flatnonzero(truth.is_labelled), class_numbers(truth.labels)
                self._pair_grader = PairGrader(outputs, *labelled)
                labels = np.full(len(answers), -1)
                labels[truth.is_labelled] = labelled[1]
            self.profiler = Profiler(outputs, labels)
            self._class_harm = ClassHarm(outputs, *labelled)
        elif truth and start and (outputs := backend.labelled(start.embedding.output)):
            parts = self._clusterings[0].labels[backend.sample_of_each_unit][truth.is_labelled]
            self._part_harm = PartHarm(outputs, truth.labels, parts)
        inputs = start.embedding.entry_inputs if start and not settings.stand_in else None
        self._novelty_meter = None if inputs is None else NoveltyMeter(inputs)
        self._change_reader = None
        if self._start_outputs and not self.profiler:
            self._change_reader = ChangeReader(self._start_outputs)

    @property
    def clustering(self) -> SavedClustering:
        return self._clusterings[0].saved()

    def measure(self, client: Snapshot) -> ClientMeasurement:
        """A client with no NMI keeps the signals that are measured from the starting model."""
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
        own_outputs = self._backend.read(client.embedding.output)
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
        partition = embeddings.partition if embeddings else None
        output = client.embedding.output
        sample = self._backend.sample(client.weights)
        change = self._change_reader(own_outputs) if self._change_reader and own_outputs else None
        return ClientMeasurement(
            score, profile, output, partition, local_layer, sample, pairs, change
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
        labelled = self._backend.labelled(client.embedding.output) if self._part_harm else None
        return self._part_harm(labelled) if self._part_harm and labelled else None

    def _novelty(self, client: Snapshot) -> float | None:
        layer = self._backend.entry_layer
        if layer is None or not (self._start and self._novelty_meter):
            return None
        return self._novelty_meter(layer.sample_update(client.weights, self._start.weights))

    def _check_is_not_a_delta(self, client: Snapshot, moved: float) -> None:
        """A delta has the shapes of weights, but lies far closer to zero than to the start."""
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
            return self._backend.outputs_as_layer(model.embedding)
        return model.embedding.layers[index]

    def _layer_cannot_show_change(self, client: Snapshot, index: int) -> bool:
        if self._start:
            return self._differs_only_later(client, self._start, index, tolerance=0.0)
        return self._differs_only_later(client, self.model, index, client.weights.averaging_error)

    def _differs_only_later(self, a: Snapshot, b: Snapshot, index: int, tolerance: float) -> bool:
        """Return whether the weights differ in ways that this layer cannot show."""
        x = self._layer(a, index)
        y = self._layer(b, index)
        is_same = abs(x - y).max() <= tolerance * abs(y).max() if tolerance else (x == y).all()
        return bool(is_same) and not a.weights.equals(b.weights, tolerance)
