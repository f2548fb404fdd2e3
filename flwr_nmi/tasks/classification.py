"""One class a sample."""

from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.predictions import Predictions
from flwr_nmi.tasks.task import Scale, Task


def read_classes(values: Floats, scale: Scale) -> Predictions:
    return Predictions(scale.to_logits(values))


CLASSIFICATION = Task("classification", "sample", read_classes)
