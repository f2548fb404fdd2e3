import numpy as np
import pytest

from flwr_nmi.metrics.harm import ClassHarm, PartHarm, stratified
from flwr_nmi.metrics.outputs import Estimates, Predictions

RNG = np.random.default_rng(0)
TRUTH = RNG.integers(5, size=500)
ONE_HOT = np.eye(5)[TRUTH]
LOGITS = RNG.normal(size=(500, 5)) + 2 * ONE_HOT


def harm(logits):
    start, client = (Predictions(each.astype(np.float32)) for each in (LOGITS, logits))
    return ClassHarm(start, np.arange(500), TRUTH)(client)


def test_leaning_toward_its_own_classes_is_no_harm():
    assert harm(LOGITS + np.array([3, 2, -4, -4, -4])) == pytest.approx(0, abs=0.005)


def test_learning_is_a_gain_and_a_swap_is_harm():
    assert harm(LOGITS + ONE_HOT) < -0.1 < 0.1 < harm(LOGITS[:, [1, 0, 2, 3, 4]])


def test_a_swap_counts_by_how_much_the_client_holds_of_those_classes():
    swapped = LOGITS[:, [1, 0, 2, 3, 4]]
    lean = np.array([4, 4, -4, -4, -4])
    assert harm(swapped + lean) > 10 * abs(harm(swapped - lean))


def test_a_regression_is_harmed_only_if_every_part_gets_worse():
    targets = RNG.normal(size=(300, 1))
    parts = np.arange(300) % 3
    errors = RNG.normal(size=(300, 1))
    measure = PartHarm(Estimates(targets + errors), targets, parts)
    better_at_home = np.where(parts == 0, 0.5, 3)[:, None]
    assert measure(Estimates(targets + better_at_home * errors)) == pytest.approx(0.5**2 - 1)
    assert measure(Estimates(targets + 2 * errors)) == pytest.approx(2**2 - 1)


def test_a_large_set_is_thinned_but_keeps_its_rare_class():
    truth = (np.arange(20_000) % 1_000 == 7).astype(int)
    kept = stratified(truth, 2)
    assert (len(kept) < 700, truth[kept].sum()) == (True, 20)
