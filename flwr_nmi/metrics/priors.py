"""Take a classifier's bias toward some classes out of its predictions."""

import numpy as np

from flwr_nmi.metrics.arrays import Floats

MOST_CLASSES = 256  # that are read one by one: a client's class flow grows with their square

_FITTING_STEPS = 12
_LEAST_SHARE = 1e-4  # below this, a class that is never predicted gets no further offset


def rebalance(shares: Floats, prior: Floats) -> tuple[Floats, Floats]:
    """Reweight each class so that the mean of `shares`, of shape (n_classes, n), nears `prior`.

    Returns the new shares and the weights. It is iterative proportional fitting, stopped early.
    """
    floor = _LEAST_SHARE * shares.shape[1]
    wanted = prior * shares.shape[1] + floor
    shares, weights = shares.astype(np.float64), np.ones(len(prior))  # they span a wide range
    for _ in range(_FITTING_STEPS):
        weights *= wanted / (weights * (shares @ (1 / (weights @ shares))) + floor)
    shares *= weights[:, None] / (weights @ shares)
    return shares, weights
