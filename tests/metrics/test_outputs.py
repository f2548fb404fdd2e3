import numpy as np
import pytest

from flwr_nmi.metrics.outputs import Predictions

LOGITS = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)


def test_reversal_sees_direction_and_not_size():
    start = Predictions(LOGITS)
    assert Predictions(0.9 * LOGITS).reversal(start) == pytest.approx(1)
    assert Predictions(-5 * LOGITS).reversal(start) == pytest.approx(1)
    assert Predictions(2 * LOGITS).reversal(start) == pytest.approx(-1)
    assert start.reversal(start) is None


def test_shift_is_the_probability_that_moved():
    sure = np.array([[50.0], [-50.0]], np.float32)
    assert Predictions(sure).shift(Predictions(-sure)) == pytest.approx(1)
    assert Predictions(sure).shift(Predictions(0 * sure)) == pytest.approx(0.5)
    assert Predictions(LOGITS + 3).shift(Predictions(LOGITS)) == pytest.approx(0, abs=1e-6)
