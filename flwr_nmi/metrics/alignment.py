"""Centered kernel alignment (Kornblith et al., 2019)."""

import math
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from flwr_nmi.metrics.arrays import Floats, as_matrix, check_same_length, standardize
from flwr_nmi.runtime.flags import check_flags
from flwr_nmi.runtime.guard import require_memory

Kernel = Literal["linear", "rbf"]


def cka(x: ArrayLike, y: ArrayLike, *, kernel: Kernel = "linear", debiased: bool = False) -> float:
    """Compute the centered kernel alignment of two embeddings of the same samples.

    Parameters
    ----------
    x, y : arrays or tensors of shape (n_samples, n_features)
        The widths may differ. Neither may be constant.
    kernel : {"linear", "rbf"}
        The RBF bandwidth is the median distance between distinct samples. It needs
        n_samples x n_samples matrices, and raises `MemoryError` if they cannot fit.
    debiased : bool
        Use the unbiased HSIC estimator (Song et al., 2012), which needs four samples.

    Returns
    -------
    float
        From 0 to 1, unmoved by scale, offset or rotation. Debiased, it may be negative.

    Raises
    ------
    ValueError
        If an embedding is empty, constant or not finite, or the two differ in length.

    Examples
    --------
    >>> x = np.array([[0.0, 1.0], [1.0, 0.0], [2.0, 2.0], [3.0, 1.0]])
    >>> round(cka(x, 5 * x + 1), 6)
    1.0
    """
    if kernel not in ("linear", "rbf"):
        raise ValueError(f"kernel must be linear or rbf; got {kernel!r}")
    check_flags(debiased=debiased)
    left = as_matrix(x, "x")
    right = as_matrix(y, "y")
    check_same_length(x=left, y=right)
    n = len(left)
    if debiased and n < 4:
        raise ValueError(f"debiased CKA needs at least 4 samples; got {n}")
    if kernel == "rbf":
        require_memory(
            4 * 8 * n**2, f"RBF CKA on {n:,} samples", 'use kernel="linear" or fewer samples'
        )
    left_gram = Gram(standardize(left, "x", np.float64), kernel, debiased)
    right_gram = Gram(standardize(right, "y", np.float64), kernel, debiased)
    value = left_gram.cka(right_gram)
    if value is None:
        raise ValueError("debiased CKA is undefined: x or y has too few distinct samples")
    return value


class Gram:
    """The centred kernel matrix of centred points, built only where that is the cheaper way."""

    def __init__(self, points: Floats, kernel: Kernel = "linear", debiased: bool = False) -> None:
        self._points = points
        self._debiased = debiased
        self._matrix: Floats | None = None
        if kernel == "rbf":
            self._matrix = _centred_rbf(points)
        elif points.shape[1] > len(points):
            self._matrix = points @ points.T
        self._own_hsic = self._hsic(self)

    def cka(self, other: "Gram") -> float | None:
        """Return the alignment, or `None` if either side has too few distinct samples for it."""
        if min(self._own_hsic, other._own_hsic) <= 0:
            return None
        value = self._hsic(other) / math.sqrt(self._own_hsic * other._own_hsic)
        return min(max(value, -1.0 if self._debiased else 0.0), 1.0)

    def _hsic(self, other: "Gram") -> float:
        """Return HSIC, up to a factor that depends on the sample count alone and so cancels."""
        if self._matrix is None and other._matrix is None:
            total = float(np.square(self._points.T @ other._points).sum(dtype=np.float64))
        else:
            total = float(np.einsum("ij,ij->i", self._full(), other._full()).sum(dtype=np.float64))
        if not self._debiased:
            return total
        a = self._diagonal
        b = other._diagonal
        n = len(self._points)
        hsic = float(total - n / (n - 2) * (a @ b) + a.sum() * b.sum() / ((n - 1) * (n - 2)))
        return hsic if abs(hsic) > 1e-12 * total else 0.0

    def _full(self) -> Floats:
        return self._points @ self._points.T if self._matrix is None else self._matrix

    @cached_property
    def _diagonal(self) -> Floats:
        if self._matrix is not None:
            return self._matrix.diagonal().astype(np.float64)
        squares: Floats = np.einsum("ij,ij->i", self._points, self._points)
        return squares.astype(np.float64)


def _centred_rbf(points: Floats) -> Floats:
    matrix: Floats = points @ points.T
    squares = matrix.diagonal().copy()
    matrix *= -2
    matrix += squares
    matrix += squares[:, None]
    apart = matrix[matrix > 1e-12 * squares.max()]
    matrix /= -2 * np.median(apart, overwrite_input=True)
    np.exp(matrix, out=matrix)
    matrix -= matrix.mean(axis=0)
    matrix -= matrix.mean(axis=1, keepdims=True)
    return matrix
