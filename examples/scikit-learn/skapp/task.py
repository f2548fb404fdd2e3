"""The model and the data."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier

CLASSES = 10
PIXELS = 64
PUBLIC_ROWS = 400


def build(weights: list[np.ndarray]) -> SGDClassifier:
    model = SGDClassifier("log_loss", learning_rate="constant", eta0=0.02, random_state=0)
    model.classes_ = np.arange(CLASSES)
    model.coef_, model.intercept_ = weights
    return model


def public_data() -> tuple[np.ndarray, np.ndarray]:
    x, y = load_digits(return_X_y=True)
    return x[:PUBLIC_ROWS] / 16, y[:PUBLIC_ROWS]


def partition(number: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = load_digits(return_X_y=True)
    return x[PUBLIC_ROWS + number :: count] / 16, y[PUBLIC_ROWS + number :: count]
