"""Split directions into groups, and say how well each split holds."""

from collections.abc import Iterator

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from flwr_nmi.metrics.arrays import Floats, Labels

_TINY = 1e-12


def unit_rows(rows: Floats) -> Floats:
    """Scale each row to a length of 1. A row of zeros stays as it is."""
    scaled: Floats = rows / (np.linalg.norm(rows, axis=1, keepdims=True) + _TINY)
    return scaled


def partitions(directions: Floats, most: int) -> Iterator[tuple[float, Labels]]:
    """Yield the average-linkage splits into 2 to `most` groups, each with its mean silhouette.

    `directions` has rows of unit length, and their distance is 1 minus the cosine.
    """
    apart = np.maximum(1 - directions @ directions.T, 0).astype(np.float64)
    np.fill_diagonal(apart, 0)
    tree = linkage(squareform(apart, checks=False), "average")
    for count in range(2, most + 1):
        labels = fcluster(tree, count, "maxclust") - 1
        if labels.max() == count - 1:  # ties may leave fewer
            yield silhouette(apart, labels), labels


def silhouette(distances: Floats, labels: Labels) -> float:
    """Return what scikit-learn's `silhouette_score` does.

    That function's checks alone would take a tenth of a small model's round.
    """
    members = labels[:, None] == np.arange(labels.max() + 1)
    sums = distances @ members
    sizes = members.sum(axis=0)
    within = sums[members] / np.maximum(sizes[labels] - 1, 1)
    nearest = np.where(members, np.inf, sums / sizes).min(axis=1)
    scores = (nearest - within) / (np.maximum(nearest, within) + _TINY)
    return float((scores * (sizes[labels] > 1)).mean())
