import numpy as np
import pytest

from flwr_nmi.metrics.outputs import Predictions
from flwr_nmi.metrics.profile import Profiler

RNG = np.random.default_rng(0)
CLASSES = RNG.integers(5, size=3_000)
LOGITS = (RNG.normal(size=(3_000, 5)) + 3 * np.eye(5)[CLASSES]).astype(np.float32)


def profile(logits):
    return Profiler(Predictions(LOGITS))(Predictions(logits.astype(np.float32)))


def test_a_shift_of_the_prior_is_found_and_leaves_nothing_unexplained():
    offsets = np.array([1.0, -2.0, 0.0, 0.5, 0.5])
    found = profile(LOGITS + offsets)
    assert found.offsets == pytest.approx(offsets, abs=0.02)
    assert found.logit_change == pytest.approx(offsets, abs=1e-4)
    assert found.unexplained < 0.005
    assert np.abs(found.sketch).max() < 1e-4


def test_a_swap_takes_from_its_two_classes():
    found = profile(LOGITS[:, [0, 3, 2, 1, 4]])
    assert np.flatnonzero(found.own_change < -0.3).tolist() == [1, 3]
    assert found.unexplained > 0.3


def test_a_less_sure_model_gains_entropy():
    assert profile(LOGITS / 3).entropy_change > 0.3 > -0.2 > profile(LOGITS * 3).entropy_change


@pytest.mark.filterwarnings("error")
def test_a_model_that_has_blown_up_has_a_finite_profile():
    for logits in (LOGITS * 1e20, LOGITS * 0, LOGITS + np.array([1e9, 0, 0, 0, 0])):
        assert all(np.isfinite(part).all() for part in vars(profile(logits)).values())
