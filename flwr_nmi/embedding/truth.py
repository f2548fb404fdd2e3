"""Line the public data's labels up with the units that are compared."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flwr_nmi.embedding.batches import at, tensors_in
from flwr_nmi.embedding.feeds import IGNORED_LABEL, Feed
from flwr_nmi.embedding.labels import IGNORED_PIXEL
from flwr_nmi.embedding.readout import Readout
from flwr_nmi.guard import logger
from flwr_nmi.metrics.arrays import Floats, Mask
from flwr_nmi.tasks.language import LANGUAGE
from flwr_nmi.tasks.regression import REGRESSION


@dataclass(frozen=True)
class GroundTruth:
    """`labels` has a row for each unit at which `is_labelled` is true."""

    labels: Floats
    is_labelled: Mask


def read_truth(readout: Readout | None, feeds: Sequence[Feed]) -> GroundTruth | None:
    """`None` without labels, and for placeholders that are all the same."""
    if readout is None or readout.labels is None:
        return None
    labels = (  # on the CPU first, as MPS has no float64
        torch.cat([feed.pick(_by_unit(readout, feed)) for feed in feeds]).cpu().double().numpy()
    )
    is_labelled = np.isfinite(labels).all(axis=1)
    if readout.task is not REGRESSION:
        classes = max(readout.width, 2)
        is_ignored = (labels < 0) | ((labels == IGNORED_PIXEL) & (labels >= classes))
        is_labelled &= ~is_ignored.any(axis=1)
        if (labels[is_labelled] >= classes).any():
            logger.warning(
                "NMI: there is no accuracy, as the public labels reach %g and the model has %d "
                "classes; number the classes from 0.",
                labels[is_labelled].max(),
                classes,
            )
            return None
    labels = labels[is_labelled]
    return GroundTruth(labels, is_labelled) if len(labels) and (labels != labels[0]).any() else None


def _by_unit(readout: Readout, feed: Feed) -> Tensor:
    labels = at(feed.batch, readout.labels or ())
    if readout.labels_are_values and readout.width > 1:
        return readout.layout(labels, feed.rows)
    if readout.task is LANGUAGE and _repeats_the_text(labels, readout, feed):
        labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
    by_unit: Tensor = labels.reshape(feed.rows, -1, 1)
    return by_unit


def _repeats_the_text(labels: Tensor, readout: Readout, feed: Feed) -> bool:
    """A causal model is given its own input as labels, and each position predicts the next."""
    others = (part for path, part in tensors_in(feed.batch).items() if path != readout.labels)
    texts = (other for other in others if other.shape == labels.shape)
    return any(bool(((text == labels) | (labels < 0)).all()) for text in texts)
