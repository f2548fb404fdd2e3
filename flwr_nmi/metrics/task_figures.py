"""The figures by which regression, segmentation and language models are usually judged."""

import numpy as np

from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.outputs import LabelChances, Outputs, class_numbers


def errors(outputs: Outputs, labels: Floats) -> dict[str, float]:
    """Return R² as a mean over the outputs that vary, and the mean of each output's RMSE."""
    squares = ((outputs.values - labels.T) ** 2).mean(axis=1)
    variances = labels.var(axis=0)
    varies = variances > 0
    r2 = 1 - float((squares[varies] / variances[varies]).mean())
    return {"r2": r2, "rmse": float(np.sqrt(squares).mean())}


def overlaps(outputs: Outputs, labels: Floats) -> dict[str, float]:
    """Return Dice and IoU, as means over the regions that are marked or found.

    Class 0 is the background.
    """
    if isinstance(outputs, LabelChances):
        found = outputs.values > 0
        marked = outputs.by_label(labels) > 0.5
        if (marked.sum(axis=0) == 1).all():  # regions that overlap have no class for the background
            found = found[1:]
            marked = marked[1:]
    else:
        regions = np.arange(1, len(outputs.values))[:, None]
        found = outputs.values.argmax(axis=0) == regions
        marked = class_numbers(labels) == regions
    both = (found & marked).sum(axis=1)
    either = (found | marked).sum(axis=1)
    iou = both[either > 0] / either[either > 0]
    return {"dice": float((2 * iou / (1 + iou)).mean()), "iou": float(iou.mean())}


def perplexity(outputs: Outputs, labels: Floats) -> dict[str, float]:
    """Return the exponential of the mean loss a token."""
    return {"perplexity": float(np.exp(outputs.grade(labels).loss))}
