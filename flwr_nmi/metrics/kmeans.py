"""K-means that can start from a partition, on centred float32 points.

At these sizes scikit-learn's set-up for one fit costs more than a client's whole clustering.
"""

import numpy as np

from flwr_nmi.metrics.arrays import CollapsedError, Floats, Labels

_STARTS = 5
_SEARCH_ROWS = 2_000
_MAX_STEPS = 300
_CONVERGED = 1_000  # converged once at most one point in this many changes cluster


def best_partition(points: Floats, k: int, seed: int) -> Labels:
    """Search for the tightest k clusters.

    Each start forms 3k rough clusters and merges them down to k by Ward's rule. That
    reaches good optima in far fewer steps than restarting from k-means++.
    """
    rng = np.random.default_rng(seed)
    rows = max(_SEARCH_ROWS, 20 * k)
    sample = points[rng.choice(len(points), rows, replace=False)] if len(points) > rows else points
    candidates = []
    for _ in range(_STARTS):
        seeds = sample[rng.choice(len(sample), min(3 * k, len(sample)), replace=False)]
        rough = _Partition(sample, _nearest(sample, seeds), len(seeds)).converge(steps=4)
        candidates.append(_Partition(sample, _nearest(sample, rough.merged(k)), k).converge())
    best = max(candidates, key=_Partition.tightness)
    return _Partition(points, _nearest(points, best.centres()), k).converge().complete_labels()


def follow_anchor(points: Floats, anchor: Labels, k: int) -> Labels:
    """Run k-means on `points`, starting from the means of the `anchor` partition."""
    partition = _Partition(points, anchor, k)
    partition.reassign_without_self()
    return partition.converge().complete_labels()


def _closeness(points: Floats, centres: Floats) -> Floats:
    """Return (|x|^2 - |x - c|^2) / 2, with shape (k, n), which NumPy reduces fastest."""
    closeness: Floats = centres @ points.T
    closeness -= (centres * centres).sum(axis=1, keepdims=True) / 2
    return closeness


def _nearest(points: Floats, centres: Floats) -> Labels:
    """Return the index of each point's nearest centre."""
    labels: Labels = _closeness(points, centres).argmax(axis=0)
    return labels


class _Partition:
    """Labels with running sums, so that a step pays only for the points that move."""

    def __init__(self, points: Floats, labels: Labels, k: int) -> None:
        self.points = points
        self.labels = labels.copy()
        self._rows = np.arange(len(points))
        self._one_hot = np.eye(k, dtype=points.dtype)
        self.sums = (points.T @ self._one_hot.take(labels, axis=0)).T
        self.sizes = np.bincount(labels, minlength=k).astype(points.dtype)

    def centres(self) -> Floats:
        centres: Floats = self.sums / np.maximum(self.sizes, 1)[:, None]
        return centres

    def tightness(self) -> float:
        """Return the variance that the clusters explain: the total, less the k-means objective."""
        return float((self.sums * self.centres()).sum(dtype=np.float64))

    def converge(self, steps: int = _MAX_STEPS) -> "_Partition":
        """Run Lloyd's algorithm, for at most so many steps."""
        for _ in range(steps):
            self._fill_empty_clusters()
            closeness = _closeness(self.points, self.centres())
            if self._move_to_closest(closeness) * _CONVERGED <= len(self.points):
                break
        return self

    def complete_labels(self) -> Labels:
        """Return the labels, or raise `CollapsedError` if a cluster has to stay empty."""
        self._fill_empty_clusters()
        if not self.sizes.all():
            raise CollapsedError(
                f"the embedding has too few distinct points for {len(self.sizes)} clusters"
            )
        return self.labels

    def reassign_without_self(self) -> None:
        """Assign each point as if it had been left out of the centres.

        A point pulls its own centre, so in a wide space plain k-means never leaves its
        start and noise would score near 1. Distances also drop each centre's sampling
        error, or unrelated points would all go to the largest cluster.
        """
        squares = np.einsum("ij,ij->i", self.points, self.points)
        distances = squares - 2 * _closeness(self.points, self.centres())
        own = distances[self.labels, self._rows]
        size = self.sizes[self.labels]
        scatter = np.bincount(self.labels, own, len(self.sizes)).astype(own.dtype)
        distances -= (scatter / np.maximum(self.sizes * (self.sizes - 1), 1))[:, None]

        stretch = size / np.maximum(size - 1, 1)
        error = (scatter[self.labels] - own * stretch) / np.maximum((size - 1) * (size - 2), 1)
        distances[self.labels, self._rows] = np.where(size > 1, own * stretch**2 - error, np.inf)
        self._move_to_closest(-distances)

    def merged(self, k: int) -> Floats:
        """Return at most k centres, joining the two clusters that cost least again and again."""
        centres = self.centres()[self.sizes > 0]
        sizes = self.sizes[self.sizes > 0]
        while len(sizes) > k:
            products = centres @ centres.T
            squares = products.diagonal()
            cost = (squares + squares[:, None] - 2 * products) / (1 / sizes + 1 / sizes[:, None])
            np.fill_diagonal(cost, np.inf)
            keep, drop = sorted(divmod(int(cost.argmin()), len(sizes)))
            sizes[keep] += sizes[drop]
            centres[keep] += (centres[drop] - centres[keep]) * (sizes[drop] / sizes[keep])
            centres[drop] = centres[-1]
            sizes[drop] = sizes[-1]
            centres = centres[:-1]
            sizes = sizes[:-1]
        return centres

    def _move_to_closest(self, closeness: Floats) -> int:
        """Give each point its closest cluster, and return how many have moved."""
        own = closeness.take(self.labels * len(self._rows) + self._rows)
        movers = (own < closeness.max(axis=0)).nonzero()[0]
        self._move(movers, closeness.take(movers, axis=1).argmax(axis=0))
        return len(movers)

    def _move(self, movers: Labels, targets: Labels) -> None:
        change = self._one_hot.take(targets, axis=0)
        change -= self._one_hot.take(self.labels[movers], axis=0)
        self.labels[movers] = targets
        self.sums += (self.points.T.take(movers, axis=1) @ change).T
        self.sizes += change.sum(axis=0)

    def _fill_empty_clusters(self) -> None:
        """Give each empty cluster the point farthest from its centre, with its duplicates."""
        for _ in range(len(self.sizes) - np.count_nonzero(self.sizes)):
            self.sums[self.sizes == 0] = 0
            errors = np.square(self.points - self.centres()[self.labels]).sum(axis=1)
            farthest = errors.argmax()
            duplicates = np.square(self.points - self.points[farthest]).sum(axis=1) < 1e-10
            movers = (duplicates & (self.labels == self.labels[farthest])).nonzero()[0]
            if len(movers) == self.sizes[self.labels[farthest]]:
                return  # only rounding error is left to split
            self._move(movers, np.full(len(movers), self.sizes.argmin()))
