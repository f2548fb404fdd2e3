"""Read the public labels at the units that are compared."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flwr_nmi.backend.public_data.batches import at, tensors_in
from flwr_nmi.backend.public_data.feeds import IGNORED_LABEL, Feed
from flwr_nmi.backend.running.plan import Readout
from flwr_nmi.backend.tasks import LANGUAGE, REGRESSION
from flwr_nmi.metrics.arrays import Floats, Mask
from flwr_nmi.runtime.guard import logger


@dataclass(frozen=True)
class GroundTruth:
    """The public labels, with a row for each unit at which `is_labelled` is true."""

    labels: Floats
    is_labelled: Mask


def read_truth(readout: Readout | None, feeds: Sequence[Feed]) -> GroundTruth | None:
    """Return the labels, or `None` if there are none or they are all the same."""
    if readout is None or readout.labels is None:
        return None
    picked = torch.cat([feed.pick(_by_unit(readout, feed)) for feed in feeds])
    labels = picked.cpu().double().numpy()  # on the CPU first, as MPS has no float64
    is_labelled = np.isfinite(labels).all(axis=1)
    if readout.task is not REGRESSION:  # any other number marks a unit that has no label
        is_labelled &= ((labels >= 0) & (labels < max(readout.width, 2))).all(axis=1)
    labels = labels[is_labelled]
    if len(labels) and (labels != labels[0]).any():
        return GroundTruth(labels, is_labelled)
    logger.warning("NMI: there is no accuracy, as the public labels are all the same.")
    return None


def _by_unit(readout: Readout, feed: Feed) -> Tensor:
    labels = readout.coding.numbers(at(feed.batch, readout.labels or ()))
    if readout.labels_are_values and readout.width > 1:
        return readout.layout(labels, feed.rows)
    if readout.task is LANGUAGE and _repeats_the_text(labels, readout, feed):
        labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
    return labels.reshape(feed.rows, -1, 1)


def _repeats_the_text(labels: Tensor, readout: Readout, feed: Feed) -> bool:
    """Return whether the labels are the input's own tokens.

    A causal model is given its own input as labels, and each position predicts the next.
    """
    others = (part for path, part in tensors_in(feed.batch).items() if path != readout.labels)
    texts = (other for other in others if other.shape == labels.shape)
    return any(bool(((text == labels) | (labels < 0)).all()) for text in texts)
