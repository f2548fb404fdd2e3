"""Cluster two embeddings of the same samples and compare the partitions."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.cluster import KMeans

from flwr_nmi.metrics.arrays import (
    CollapsedError,
    Floats,
    Labels,
    as_labels,
    as_matrix,
    check_same_length,
    standardize,
)
from flwr_nmi.metrics.information import Average, Overlap, check_average
from flwr_nmi.metrics.kmeans import best_partition, follow_anchor


class Clusterer(Protocol):
    """Any scikit-learn clusterer."""

    def fit_predict(self, X: Any, /) -> Any: ...


ClusteringMethod = Literal["kmeans", "anchored"] | Clusterer


class Representation:
    """A finite embedding, as given and standardized."""

    def __init__(self, raw: Floats, name: str = "the embedding") -> None:
        self.raw = raw
        # Laid out feature by feature, in which k-means multiplies twice as fast.
        self.points = standardize(raw, name, order="F")


@dataclass(frozen=True)
class NMIRepresentations:
    """NMI between the clusterings of two embeddings.

    Parameters
    ----------
    n_clusters : int
        Clusters in each space. A clusterer of your own keeps its own number.
    clustering_method : {"kmeans", "anchored"} or a scikit-learn clusterer
        "kmeans" clusters each space on its own, with ten starts. "anchored" starts the
        client's k-means from the global partition: faster, and far less noisy.
    random_state : int
        Seeds the clustering, and a clusterer that has no seed of its own.
    average : {"geometric", "arithmetic", "min", "max"}
        As in `nmi`.

    Raises
    ------
    ValueError
        If an option is out of range.

    Examples
    --------
    >>> points = [[0.0], [0.1], [5.0], [5.1]]
    >>> NMIRepresentations(n_clusters=2).compute(points, points)
    1.0
    """

    n_clusters: int = 10
    clustering_method: ClusteringMethod = "kmeans"
    random_state: int = 42
    average: Average = "geometric"

    def __post_init__(self) -> None:
        check_average(self.average)
        method = self.clustering_method
        seed = self.random_state
        if not isinstance(self.n_clusters, Integral) or self.n_clusters < 2:
            raise ValueError(f"n_clusters must be an integer from 2 up; got {self.n_clusters!r}")
        if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32:
            raise ValueError(f"random_state must be an integer in [0, 2**32); got {seed!r}")
        is_clusterer = hasattr(method, "fit_predict") and not isinstance(method, type)
        if not is_clusterer and method not in ("kmeans", "anchored"):
            raise ValueError(
                'clustering_method must be "anchored", "kmeans" or an instance of a '
                f"scikit-learn clusterer; got {method!r}"
            )

    @property
    def is_anchored(self) -> bool:
        """Whether a client's k-means starts from the global model's partition."""
        return self.clustering_method == "anchored"

    def compute(self, global_reps: ArrayLike, client_reps: ArrayLike) -> float:
        """Cluster two embeddings of the same samples, and compare the clusters.

        Parameters
        ----------
        global_reps, client_reps : array or tensor of shape (n_samples, n_features)
            Their widths may differ.

        Returns
        -------
        float
            The NMI, in [0, 1].

        Raises
        ------
        ValueError
            If an embedding cannot be clustered, or the two differ in length.
        """
        left = as_matrix(global_reps, "global_reps")
        right = as_matrix(client_reps, "client_reps")
        check_same_length(global_reps=left, client_reps=right)
        if isinstance(self.clustering_method, str) and len(left) < self.n_clusters:
            raise ValueError(
                f"{len(left)} samples are too few for n_clusters={self.n_clusters}; "
                "pass more samples or lower n_clusters"
            )
        reference = Clustering(Representation(left, "global_reps"), self)
        return reference.overlap(Representation(right, "client_reps")).nmi(self.average)


@dataclass(frozen=True)
class SavedClustering:
    """A cluster for each sample, and the partition that anchored clustering started from."""

    labels: tuple[int, ...]
    anchor: tuple[int, ...] | None


class Clustering:
    """A representation that is clustered once, to be compared with many."""

    def __init__(
        self, source: Representation | SavedClustering, options: NMIRepresentations
    ) -> None:
        self._options = options
        self._anchor: Labels | None = None
        if isinstance(source, SavedClustering):
            self._anchor = None if source.anchor is None else np.array(source.anchor)
            self.labels = np.array(source.labels)
            return
        if options.is_anchored:
            self._anchor = best_partition(source.points, options.n_clusters, options.random_state)
        # The same steps as for a client, so that an identical embedding scores exactly 1.
        self.labels = self.cluster(source)

    def saved(self) -> SavedClustering:
        anchor = None if self._anchor is None else tuple(self._anchor.tolist())
        return SavedClustering(tuple(self.labels.tolist()), anchor)

    def overlap(self, other: Representation) -> Overlap:
        return Overlap(self.labels, self.cluster(other))

    def cluster(self, other: Representation) -> Labels:
        """Return a cluster for each sample of another embedding, found in the same way."""
        method = self._options.clustering_method
        k = self._options.n_clusters
        seed = self._options.random_state
        if self._anchor is not None:
            return follow_anchor(other.points, self._anchor, k)
        if isinstance(method, str):
            found = KMeans(k, n_init=10, random_state=seed).fit_predict(other.points)
            needed = k
        else:
            found = _seeded(method, seed).fit_predict(other.raw.copy())
            needed = 2
        if len(set(found)) < needed:
            raise CollapsedError(f"the embedding splits into fewer than {needed} clusters")
        return as_labels(found, "the clusterer's result")


def _seeded(clusterer: Clusterer, seed: int) -> Any:
    """Return a copy that leaves NumPy's global generator alone, in every step of a pipeline too."""
    seeded = clone(clusterer, safe=False)
    nested = seeded.get_params().values() if hasattr(seeded, "get_params") else ()
    for step in (seeded, *nested):
        if getattr(step, "random_state", seed) is None:
            step.random_state = seed
    return seeded
