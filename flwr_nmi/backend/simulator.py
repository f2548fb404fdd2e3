"""Train simulated clients of a known label skew, with the app's own `train_fn`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from flwr_nmi.backend.backend import Backend
from flwr_nmi.backend.payloads.weights import ModelWeights
from flwr_nmi.backend.public_data.batches import LABEL_KEYS
from flwr_nmi.records.bands import SKEWS, Band
from flwr_nmi.runtime.random_state import PrivateGenerator, moves_global_generators
from flwr_nmi.runtime.text import describe
from flwr_nmi.settings import check_callable, check_count

_TRIAL_ROWS = 128
_MAX_ROWS = 20_000
_MAX_REPEATS = 10  # of the public data in one simulated client: clients' sizes are only claims


@dataclass(frozen=True)
class Calibration:
    """How to train simulated clients on the server.

    Parameters
    ----------
    train_fn : function (model, dataset)
        Trains `model` in place for one round, exactly as a client does. It may draw with torch,
        but not from the global generators of NumPy or `random`.
    data : Dataset
        Labelled public samples: (x, label) pairs, or dicts with a "label" key.
    references : int
        Clients trained at each of the five skews, in a calibration round.
    first_rounds, every : int
        Calibrate in the first scored rounds, then in each `every`-th.

    Raises
    ------
    TypeError, ValueError
        If `train_fn` is no function, or a count is out of range.
    """

    train_fn: Callable[[Any, Any], object]
    data: Any
    references: int = 3
    first_rounds: int = 5
    every: int = 10

    def __post_init__(self) -> None:
        check_callable("train_fn", self.train_fn)
        check_count("references", self.references, least=2)  # their spread measures the noise
        check_count("first_rounds", self.first_rounds)
        check_count("every", self.every)


class ClientSimulator:
    """Trains simulated clients.

    It tries `train_fn` at construction, and `first_state` is its generator's state after that.
    """

    def __init__(self, calibration: Calibration, backend: Backend) -> None:
        if not isinstance(calibration, Calibration):
            raise TypeError(f"calibration must be Calibration(train_fn, data); got {calibration!r}")
        self.options = calibration
        self._backend = backend
        seed = backend.settings.clustering.random_state
        rng = np.random.default_rng(seed)
        with PrivateGenerator(seed):
            self._pool = LabelledPool(calibration.data, rng)
        self._try_train_fn(rng)
        self.first_state = rng.bit_generator.state
        self.max_size = _MAX_REPEATS * self._pool.size

    @property
    def schedule(self) -> str:
        options = self.options
        return (
            f"{options.references} references a level, in the first {options.first_rounds} "
            f"scored rounds and then one in {options.every}"
        )

    def train(
        self, start: ModelWeights, level: Band, size: int, rng: np.random.Generator
    ) -> ModelWeights:
        """Train from `start` on so many samples, with the label skew of a band."""
        seed = int(rng.integers(2**32))
        reader = self._backend.reader
        with PrivateGenerator(seed), torch.inference_mode(False), torch.enable_grad():
            model = reader.build(start.tensors).to(self._backend.app_device).train()
            self.options.train_fn(model, self._pool.draw(level, size, rng))
        return start.overlaid(reader.tensors_from(model))

    def _try_train_fn(self, rng: np.random.Generator) -> None:
        initial = self._backend.template
        try:
            trained = self.train(initial, Band.IID, _TRIAL_ROWS, rng)
        except Exception as error:
            raise ValueError(
                f"train_fn failed on a trial with {_TRIAL_ROWS} samples ({describe(error)}); "
                "it must take (model, dataset) and train as a client does"
            ) from error
        if trained.equals(initial):
            raise ValueError("train_fn changed nothing; it must train the given model in place")
        trial_rng = np.random.default_rng(0)
        if moves_global_generators(lambda: self.train(initial, Band.IID, _TRIAL_ROWS, trial_rng)):
            raise ValueError(
                "train_fn seeds a global random generator, or draws from NumPy's or Python's, "
                "which would change the app's own random numbers; draw with torch or from "
                "np.random.default_rng(), and seed nothing"
            )


class LabelledPool:
    """A data set's rows, by class."""

    def __init__(self, data: Any, rng: np.random.Generator) -> None:
        self._data = data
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

    def draw(self, level: Band, size: int, rng: np.random.Generator) -> Subset[Any]:
        """Draw `size` rows with the label mix of one client. A class that runs out repeats."""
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
