"""Leave the process's random state as it was found, around code that is free to draw from it.

This writes to the global generators, so what other threads draw meanwhile is undone too.
Scoring uses `flwr_nmi.draws`.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def isolated_random_state(seed: int | None = None) -> Iterator[None]:
    """Whatever is drawn inside, from `random`, NumPy or torch, is undone afterwards."""
    python, numpy, cpu = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        if seed is not None:
            _seed_everything(seed)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if cuda:
            torch.cuda.set_rng_state_all(cuda)


def _seed_everything(seed: int) -> None:
    random.seed(int(seed))
    np.random.seed(seed)
    # Not torch.manual_seed: it would also queue a seed for a GPU that is not yet started.
    torch.default_generator.manual_seed(int(seed))
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
