"""Entropy and mutual information of labelings, in nats."""

import math
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from typing import Literal

import numpy as np
from scipy.special import gammaln

from flwr_nmi.metrics.arrays import Floats, Labels, as_labels, check_same_length
from flwr_nmi.runtime.flags import check_flags

Average = Literal["geometric", "arithmetic", "min", "max"]

_MEANS: dict[str, Callable[[float, float], float]] = {
    "geometric": lambda a, b: math.sqrt(a * b),
    "arithmetic": lambda a, b: (a + b) / 2,
    "min": min,
    "max": max,
}
_MOST_PEER_LABELS = 256  # the tokens of a vocabulary share so many, to keep the table small
_TAIL = 30  # overlaps less likely than exp(-30) are lost in the rounding of the rest


def entropy(u: Iterable[Hashable]) -> float:
    """Compute the entropy of a labeling.

    Parameters
    ----------
    u : array-like of shape (n_samples,)
        Any hashable labels.

    Returns
    -------
    float
        In nats, from 0 to log(n_samples).

    Raises
    ------
    ValueError
        If the labels are empty or hold NaN.

    Examples
    --------
    >>> round(entropy(["a", "a", "b", "b"]), 4)
    0.6931
    """
    return _entropy(_sizes(as_labels(u, "u")))


def mutual_information(u: Iterable[Hashable], v: Iterable[Hashable]) -> float:
    """Compute the mutual information of two labelings.

    Parameters
    ----------
    u, v : array-like of shape (n_samples,)
        Any hashable labels.

    Returns
    -------
    float
        In nats, from 0 to the smaller entropy.

    Raises
    ------
    ValueError
        If the labels are empty, hold NaN or differ in length.

    Examples
    --------
    >>> round(mutual_information([0, 0, 1, 1], [0, 1, 2, 3]), 4)
    0.6931
    """
    return _overlap(u, v).information


def nmi(
    u: Iterable[Hashable],
    v: Iterable[Hashable],
    *,
    average: Average = "geometric",
    force_finite: bool = True,
    finite_value: float = 0.0,
) -> float:
    """Compute the normalized mutual information of two labelings.

    Parameters
    ----------
    u, v : iterables of shape (n_samples,)
        Any hashable labels. The numbers of clusters may differ.
    average : {"geometric", "arithmetic", "min", "max"}
        The mean of the two entropies that divides the mutual information.
    force_finite, finite_value : bool, float
        NMI is undefined if either side is one cluster. Then `finite_value` is returned,
        or `ValueError` is raised when `force_finite` is false.

    Returns
    -------
    float
        From 0 (independent) to 1 (the same partition).

    Raises
    ------
    ValueError
        If the labels are empty, hold NaN or differ in length.

    Examples
    --------
    >>> nmi([0, 0, 1, 1], ["b", "b", "a", "a"])
    1.0
    """
    check_average(average)
    check_flags(force_finite=force_finite)
    overlap = _overlap(u, v)
    if not overlap.has_one_cluster:
        return overlap.nmi(average)
    if force_finite:
        return float(finite_value)
    raise ValueError(
        "NMI is undefined when u or v is a single cluster; "
        "pass force_finite=True to get finite_value instead"
    )


def ami(u: Iterable[Hashable], v: Iterable[Hashable], *, average: Average = "max") -> float:
    """Compute the mutual information of two labelings, adjusted for chance.

    Parameters
    ----------
    u, v, average
        As for `nmi`.

    Returns
    -------
    float
        1 for the same partition, near 0 for independent ones, and negative below chance.
        0 if either side is one cluster, which shares no information with anything.

    Raises
    ------
    ValueError
        If the labels are empty, hold NaN or differ in length.

    Examples
    --------
    >>> round(ami([0, 0, 1, 1], [0, 1, 0, 1]), 4)
    -0.5
    """
    check_average(average)
    overlap = _overlap(u, v)
    return 0.0 if overlap.has_one_cluster else overlap.ami(average)


def check_average(average: str) -> None:
    """Raise `ValueError` unless `average` names a normalisation."""
    if average not in _MEANS:
        raise ValueError(f"average must be one of {', '.join(_MEANS)}; got {average!r}")


def nmi_of_answers(u: Labels, v: Labels, average: Average) -> float:
    """Return the NMI of two checked labelings, or 0 if either is one cluster, as `nmi` does."""
    overlap = Overlap(u, v)
    return 0.0 if overlap.has_one_cluster else overlap.nmi(average)


def nmi_between_peers(answers: Labels) -> tuple[float, float]:
    """Return the NMI between two different clients' answers, and the share that they agree on.

    `answers` has a row a client. Every pair of clients is counted, in one table.
    """
    samples = answers.shape[1]
    labels = answers.astype(np.intp) % _MOST_PEER_LABELS
    cells = (labels * samples + np.arange(samples)).ravel()
    votes = np.bincount(cells, minlength=(labels.max() + 1) * samples).astype(np.float64)
    votes = votes.reshape(-1, samples)
    pairs = votes @ votes.T - np.diag(votes.sum(axis=1))
    totals = pairs.sum(axis=1)
    own_entropy = _entropy(totals[totals > 0])
    information = max(2 * own_entropy - _entropy(pairs[pairs > 0]), 0.0)
    return information / own_entropy if own_entropy else 0.0, float(pairs.trace() / pairs.sum())


class Overlap:
    """How two checked labelings overlap: counted once, for every measure."""

    def __init__(self, u: Labels, v: Labels) -> None:
        self._sizes = _sizes(u), _sizes(v)
        self._entropies = _entropy(self._sizes[0]), _entropy(self._sizes[1])
        self.has_one_cluster = min(map(len, self._sizes)) == 1
        cells = _sizes(u * (v.max() + 1) + v)
        if len(cells) == max(map(len, self._sizes)):  # one side refines the other: exact
            self.information = min(self._entropies)
        else:
            self.information = max(sum(self._entropies) - _entropy(cells), 0.0)

    def nmi(self, average: Average) -> float:
        return min(self.information / _MEANS[average](*self._entropies), 1.0)

    def ami(self, average: Average) -> float:
        ceiling = _MEANS[average](*self._entropies)
        if self.information >= ceiling:  # also where chance reaches the ceiling, making 0 / 0
            return 1.0
        expected = _expected_information(*self._sizes)
        return (self.information - expected) / (ceiling - expected)


def _overlap(u: Iterable[Hashable], v: Iterable[Hashable]) -> Overlap:
    left = as_labels(u, "u")
    right = as_labels(v, "v")
    check_same_length(u=left, v=right)
    return Overlap(left, right)


def _sizes(labels: Labels) -> Labels:
    """Return the clusters' sizes, sorted so that relabelling cannot change even the rounding."""
    if labels.max() > 16 * len(labels):
        return np.sort(np.unique(labels, return_counts=True)[1])
    counts = np.bincount(labels)
    return np.sort(counts[counts > 0])


def _entropy(sizes: Labels | Floats) -> float:
    shares = sizes / sizes.sum()
    return abs(float((shares * np.log(shares)).sum()))


@lru_cache(maxsize=1)  # a monitor asks for the same table for every client
def _log_factorials(n: int) -> Floats:
    table: Floats = gammaln(np.arange(1, n + 2))
    return table


def _expected_information(rows: Labels, columns: Labels) -> float:
    """Return the mean mutual information of all labelings with these cluster sizes.

    The formula is that of Vinh, Epps and Bailey (2010).
    """
    n = int(rows.sum())
    rows, row_repeats = np.unique(rows, return_counts=True)
    columns, column_repeats = np.unique(columns, return_counts=True)
    a = np.repeat(rows, len(columns))
    b = np.tile(columns, len(rows))

    # A cell's count is hypergeometric; Bernstein's inequality bounds how far it can stray.
    mean = a * b / n
    reach = _TAIL / 3 + np.sqrt(_TAIL**2 / 9 + 2 * _TAIL * mean)
    low = np.maximum(np.maximum(a + b - n, 1), (mean - reach).astype(np.intp))
    lengths = np.minimum(np.minimum(a, b), (mean + reach).astype(np.intp)) - low + 1
    starts = np.cumsum(lengths) - lengths
    count = np.arange(lengths.sum()) + np.repeat(low - starts, lengths)

    log_factorial = _log_factorials(n)
    margins = log_factorial[[a, b, n - a, n - b]].sum(axis=0) - log_factorial[n]
    # The four cells of each 2 x 2 table: first at a count of 0, and then at each count.
    cells = np.repeat([np.zeros_like(a), a, b, n - a - b], lengths, axis=1)
    cells[0::3] += count
    cells[1:3] -= count
    chance = np.exp(np.repeat(margins, lengths) - log_factorial.take(cells).sum(axis=0))
    terms = np.add.reduceat(count * np.log(count / np.repeat(mean, lengths)) * chance, starts)
    return float((terms * np.outer(row_repeats, column_repeats).ravel()).sum() / n)
