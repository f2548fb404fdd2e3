"""The input checks and array types that the metrics share."""

import math
import warnings
from collections.abc import Sized
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

# Not NDArray: from NumPy 2.5 it is a lazy alias, in which a state's loader cannot see an array.
Floats = np.ndarray[Any, np.dtype[np.floating[Any]]]
Labels = np.ndarray[Any, np.dtype[np.intp]]
Counts = np.ndarray[Any, np.dtype[np.int32]]
Mask = np.ndarray[Any, np.dtype[np.bool_]]

_ROUNDING = 16  # spread, in units of the last place, that is still only rounding error
_FEW_LABELS = 10


class CollapsedError(ValueError):
    """An embedding has too little variety to be measured."""


def from_tensor(values: Any) -> Any:
    """Turn a torch tensor into an array, without importing torch. Anything else is kept."""
    if not hasattr(values, "detach"):
        return values
    values = values.detach().cpu()
    half = values.is_floating_point() and values.element_size() < 4
    return (values.float() if half else values).numpy()


def as_labels(values: Any, name: str) -> Labels:
    """Number any hashable labels with integers below their count, possibly with gaps."""
    values = from_tensor(values)
    if getattr(values, "ndim", 1) != 1:
        raise ValueError(f"{name} must hold one label a sample; got shape {values.shape}")
    if hasattr(values, "__array__"):
        values = np.asarray(values)
    elif not isinstance(values, list):
        values = list(values)
    if len(values) == 0:
        raise ValueError(f"{name} is empty; pass at least one label")
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        if values.dtype.kind != "f" and values.min() >= 0 and values.max() < len(values):
            return values.astype(np.intp, copy=False)
        distinct, labels = np.unique(values, return_inverse=True)
        has_nan = bool(np.isnan(distinct[-1]))
        fractions = int((distinct != distinct.round()).sum()) if values.dtype.kind == "f" else 0
    else:  # a dict keeps 1 and "1" apart, which an array would not
        codes: dict[Any, int] = {}
        try:
            labels = np.array([codes.setdefault(label, len(codes)) for label in values])
        except TypeError as error:
            raise ValueError(f"{name} must hold one hashable label a sample; {error}") from None
        has_nan = any(label != label for label in codes)
        fractions = sum(isinstance(c, float | np.floating) and not c.is_integer() for c in codes)
    if has_nan:
        raise ValueError(f"{name} contains NaN; drop those samples or give them a label")
    if fractions > min(len(values) / 2, max(_FEW_LABELS, math.sqrt(len(values)))):
        warnings.warn(
            f"{name} looks like measurements and not labels: it has {fractions:,} distinct "
            "fractions, each counted as a cluster; bin or cluster them, or use cka",
            stacklevel=4,
        )
    return labels


def as_matrix(values: Any, name: str) -> Floats:
    """Check an embedding and return it with shape (n_samples, n_features)."""
    matrix = np.asarray(from_tensor(values))
    if matrix.ndim == 0 or matrix.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be numbers of shape (n_samples, n_features)")
    if matrix.size == 0:
        raise ValueError(f"{name} is empty: its shape is {matrix.shape}")
    if not np.isfinite(matrix).all():
        raise ValueError(f"{name} contains NaN or infinity; check the model that produced it")
    dtype = np.float32 if matrix.dtype == np.float32 else np.float64
    return matrix.reshape(len(matrix), -1).astype(dtype, copy=False)


def check_same_length(**named: Sized) -> None:
    """Raise `ValueError` unless both arguments describe as many samples."""
    (first, a), (second, b) = named.items()
    if len(a) != len(b):
        raise ValueError(
            f"{first} and {second} must have the same length, one entry a sample; "
            f"got {len(a)} and {len(b)}"
        )


def standardize(
    matrix: Floats, name: str, dtype: DTypeLike = np.float32, order: Literal["K", "F"] = "K"
) -> Floats:
    """Centre a finite matrix and scale it to about 1, so that no square overflows."""
    centred = np.array(matrix, np.promote_types(matrix.dtype, dtype), order=order)
    with np.errstate(over="ignore"):
        centred -= matrix[0]
    spread = max(centred.max(), -centred.min())
    if np.isinf(spread) and np.isfinite(matrix).all():  # a diverging model, near the largest float
        return standardize(matrix / 4, name, dtype, order)
    if spread <= _ROUNDING * np.finfo(matrix.dtype).eps * np.abs(matrix[0]).max():
        raise CollapsedError(f"{name} is constant: the same for every sample")
    centred /= spread
    centred -= np.full(len(centred), 1 / len(centred), centred.dtype) @ centred
    standardized: Floats = centred.astype(dtype, copy=False)
    return standardized
