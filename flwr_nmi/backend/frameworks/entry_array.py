"""Find out, by trial, which array of a function is a linear layer on its inputs."""

import numpy as np
from scipy.linalg import null_space

from flwr_nmi.backend.frameworks.function_model import FunctionModel, inputs_of
from flwr_nmi.backend.public_data import batches
from flwr_nmi.backend.public_data.batches import Batch
from flwr_nmi.backend.running.entry_layer import EntryLayer

_TRIAL_ROWS = 3
_FEATURES_TRIED = 64
_ROUNDING = 1e-3  # of the change that a step along the inputs makes


def find_entry_array(model: FunctionModel, data: Batch) -> EntryLayer | None:
    """Return the array that is a linear layer on the inputs, if there is one.

    Such an array can be changed at right angles to some samples, and their outputs stay.
    """
    batch = batches.take(data, slice(_TRIAL_ROWS))
    x = inputs_of(batch)
    if not (isinstance(x, np.ndarray) and x.dtype.kind == "f" and x[0].size > _TRIAL_ROWS):
        return None
    x = x.reshape(len(x), -1)
    tried = np.argsort(-np.abs(x).sum(axis=0))[:_FEATURES_TRIED]
    across = np.zeros(x.shape[1])
    across[tried] = null_space(x[:, tried]).sum(axis=1)
    along = x[0] * np.linalg.norm(across) / (np.linalg.norm(x[0]) or 1)
    usual = model.run(model.noisy_arrays(), batch)

    def effect(name: str, axis: int, direction: np.ndarray) -> float:
        arrays = model.noisy_arrays()
        units = np.random.default_rng(0).normal(size=arrays[name].shape[1 - axis])
        step = np.outer(direction, units)
        arrays[name] += (step.T if axis else step).astype(arrays[name].dtype)
        return float((model.run(arrays, batch) - usual).abs().max())

    for name, array in model.named_parameters():
        if array.ndim != 2 or not array.requires_grad:
            continue
        for axis in (0, 1):
            fits = array.shape[axis] == x.shape[1]
            if fits and effect(name, axis, across) < _ROUNDING * effect(name, axis, along):
                return EntryLayer(None, name, inputs_axis=axis)
    return None
