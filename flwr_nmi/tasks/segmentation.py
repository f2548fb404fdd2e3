"""Classes pixel by pixel. A mean over the image would not see a shape that moved."""

from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.predictions import Outputs
from flwr_nmi.tasks.classification import read_classes
from flwr_nmi.tasks.multilabel import read_labels
from flwr_nmi.tasks.task import Scale, Task


def read_pixels(values: Floats, scale: Scale) -> Outputs:
    """Behind a sigmoid, each channel is a region of its own, and regions may overlap."""
    may_overlap = scale is Scale.SIGMOID and values.shape[1] > 1
    return read_labels(values, scale) if may_overlap else read_classes(values, scale)


SEGMENTATION = Task("segmentation", "pixel", read_pixels, channels_first=True)
