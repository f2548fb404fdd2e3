"""Read a model's raw predictions as its task means them, and grade them by the public labels."""

from functools import cached_property

import numpy as np

from flwr_nmi.backend.probing.truth import GroundTruth
from flwr_nmi.backend.running.passes import Embedding
from flwr_nmi.backend.running.plan import Plan
from flwr_nmi.backend.tasks import CLASSIFICATION, EMBEDDING
from flwr_nmi.metrics.arrays import Floats, Labels
from flwr_nmi.metrics.classes import ClassFigures
from flwr_nmi.metrics.outputs import MOST_CLASSES, Grade, Outputs, Predictions
from flwr_nmi.records.statuses import Status, UnscorableError


class OutputReader:
    """Reads the predictions of every model that follows one plan.

    `readout` is `None` for a model that makes no predictions, and `truth` without public labels.
    """

    def __init__(self, plan: Plan, truth: GroundTruth | None) -> None:
        self._plan = plan
        self.readout = plan.readout
        self.truth = truth

    @property
    def task(self) -> str:
        """The task's name, as in `DriftMonitor(task=...)`."""
        return self.readout.task.name if self.readout else EMBEDDING

    @property
    def classes(self) -> int | None:
        """How many a classifier has. One logit stands for two."""
        readout = self.readout
        return max(readout.width, 2) if readout and readout.task == CLASSIFICATION else None

    @cached_property
    def choices(self) -> int | None:
        """How many classes a sample, a pixel or a token is one of, where it is one of any."""
        outputs = self.read(np.zeros((1, self.readout.width), np.float32)) if self.readout else None
        return len(outputs.values) if isinstance(outputs, Predictions) else None

    @property
    def why_no_profile(self) -> str | None:
        """Why the outputs cannot be read class by class, if they cannot."""
        if self.classes is None:
            return f"it is read from a classifier's outputs, and the task is {self.task}"
        if self.classes > MOST_CLASSES:
            return f"it is read for up to {MOST_CLASSES} classes, and there are {self.classes:,}"
        return None

    def as_layer(self, embedding: Embedding) -> Floats:
        """Return the predictions with one row a sample, in the public data's order."""
        if embedding.output is None:
            raise UnscorableError(Status.NOT_MEASURABLE, "its outputs hold minus infinity")
        order = self._plan.row_order
        return embedding.output if order is None else embedding.output[order]

    def read(self, output: Floats | None) -> Outputs | None:
        """Return an embedding's predictions, as its task compares them."""
        if output is None or self.readout is None:
            return None
        return self.readout.task.read(output, self.readout.scale)

    def grade(self, output: Floats | None) -> Grade | None:
        """Return an embedding's predictions against the public labels, if there are any."""
        outputs = self.labelled(output)
        return outputs.grade(self.truth.labels) if outputs and self.truth else None

    def by_class(self, output: Floats | None) -> ClassFigures | None:
        """Return the figures by class, if there are labels and classes."""
        outputs = self.labelled(output)
        return outputs.by_class(self.truth.labels) if outputs and self.truth else None

    def figures(self, output: Floats | None) -> dict[str, float]:
        """Return the task's own figures, such as R² or Dice, if there are labels."""
        if not (self.readout and self.readout.task.figures and self.truth):
            return {}
        outputs = self.labelled(output)
        return self.readout.task.figures(outputs, self.truth.labels) if outputs else {}

    def labelled(self, output: Floats | None) -> Outputs | None:
        """Return the predictions for the units that have a label."""
        if output is None or self.truth is None:
            return None
        return self.read(output[self.truth.is_labelled])

    @cached_property
    def sample_of_each_unit(self) -> Labels:
        """For each row of the predictions, the row of the embedding that it belongs to."""
        feeds = self._plan.feeds
        order = self._plan.row_order
        starts = np.cumsum([0, *(feed.kept for feed in feeds)])
        rows = (
            np.arange(feed.kept) if feed.chosen is None else feed.chosen[:, 0].numpy()
            for feed in feeds
        )
        samples = np.concatenate([start + own for start, own in zip(starts, rows, strict=False)])
        return samples if order is None else np.argsort(order)[samples]
