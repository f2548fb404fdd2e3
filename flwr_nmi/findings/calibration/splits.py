"""Draw labelled public data at known skews, as the simulated clients' training sets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import Subset

from flwr_nmi.embedding.batches import LABEL_KEYS
from flwr_nmi.records import SKEWS, Band
from flwr_nmi.text import describe

_MAX_ROWS = 20_000


class LabelledPool:
    """A data set's rows, by class."""

    def __init__(self, data: Any, rng: np.random.Generator) -> None:
        self._data, self._rng = data, rng
        by_label: dict[int, list[int]] = {}
        try:
            for row in rng.permutation(len(data))[:_MAX_ROWS].tolist():
                by_label.setdefault(_label(data[row]), []).append(row)
        except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(
                f"cannot read class labels from the calibration data ({describe(error)}); "
                'pass a Dataset of (x, label) pairs, or of dicts with a "label" key'
            ) from error
        if len(by_label) < 2:
            raise ValueError(
                f"the calibration data has {len(by_label)} classes; label skew needs at least two"
            )
        self._classes = [np.array(by_label[label]) for label in sorted(by_label)]
        self.size = sum(map(len, self._classes))

    def draw(self, level: Band, size: int, rng: np.random.Generator | None = None) -> Subset[Any]:
        """`size` rows with the label mix of one client. A class that runs out repeats."""
        rng = rng or self._rng
        shares = np.array([len(rows) for rows in self._classes], float)
        if (alpha := SKEWS[level]) is not None:
            shares *= rng.dirichlet([alpha] * len(shares))
        counts = rng.multinomial(size, shares / shares.sum())
        pairs = zip(self._classes, counts, strict=True)
        chosen = np.concatenate([np.resize(rng.permutation(rows), n) for rows, n in pairs])
        return Subset(self._data, rng.permutation(chosen).tolist())


def _label(sample: Any) -> int:
    if isinstance(sample, Mapping):
        label = sample[next((key for key in LABEL_KEYS if key in sample), "label")]
    elif isinstance(sample, tuple | list) and len(sample) > 1:
        label = sample[-1]
    else:
        raise TypeError("a sample has no label")
    if int(label) != label:
        raise ValueError(f"the label {label} is not a whole number")
    return int(label)
