"""Shrink a change in a model's outputs to a few numbers that keep its size and direction."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from flwr_nmi.metrics.arrays import Floats, Labels
from flwr_nmi.metrics.outputs import Outputs

_ROWS = 512
_ROWS_A_CLASS = 20  # enough for a mean over a class to settle
_SKETCH_SIZE = 256
_MOST_OUTPUTS = 32  # more, as of a vocabulary, are projected to so many
_MOST_ANSWERS = 2_048


@dataclass(frozen=True)
class Sketcher:
    """A random projection of values of shape (n_outputs, len(rows)). It is fixed for a run."""

    rows: Labels  # the samples that are used
    signs: Floats
    buckets: Labels

    def __call__(self, values: Floats) -> Floats:
        sums = np.bincount(self.buckets, (values * self.signs).ravel(), _SKETCH_SIZE)
        return sums.astype(np.float32)


@lru_cache(maxsize=8)
def sketcher_for(outputs: int, samples: int) -> Sketcher:
    rng = np.random.default_rng(0)
    rows = np.sort(rng.permutation(samples)[: max(_ROWS, _ROWS_A_CLASS * outputs)])
    signs = rng.choice(np.array([-1, 1], np.float32), (outputs, len(rows)))
    return Sketcher(rows, signs, rng.integers(_SKETCH_SIZE, size=signs.size))


@dataclass(frozen=True)
class OutputChange:
    """What local training did to outputs that are not read class by class. It is never logged."""

    lean: Floats  # the mean change of each output
    sketch: Floats  # of the rest of the change
    answers: Labels  # the client's, for a fixed few of the public samples


class ChangeReader:
    """Makes each client's `OutputChange` against one starting model."""

    def __init__(self, start: Outputs) -> None:
        self._start = start
        outputs, samples = start.values.shape
        self._projection = _projection_for(outputs) if outputs > _MOST_OUTPUTS else None
        self._sketcher = sketcher_for(min(outputs, _MOST_OUTPUTS), samples)
        self._before = self._sampled(start)

    def __call__(self, client: Outputs) -> OutputChange:
        change = self._sampled(client) - self._before
        lean = change.mean(axis=1)
        sketch = self._sketcher(change - lean[:, None]) / np.sqrt(change.size / _SKETCH_SIZE)
        answers = client.answers(self._start)
        step = len(answers) // _MOST_ANSWERS + 1
        return OutputChange(lean, sketch, answers[::step].copy())

    def _sampled(self, outputs: Outputs) -> Floats:
        values = outputs.without_units(self._start).take(self._sketcher.rows, axis=1)
        return values if self._projection is None else self._projection @ values


@lru_cache(maxsize=1)
def _projection_for(outputs: int) -> Floats:
    signs = np.array([-1, 1], np.float32) / np.float32(np.sqrt(_MOST_OUTPUTS))
    return np.asarray(np.random.default_rng(0).choice(signs, (_MOST_OUTPUTS, outputs)))
