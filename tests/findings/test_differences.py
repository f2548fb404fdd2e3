"""What is said of clients that differ in other ways than their label mix."""

from dataclasses import replace

import pytest

from benchmarks.validation.apps.app import run_app
from benchmarks.validation.apps.sites import Consortium
from benchmarks.validation.apps.splits import SPLITS, TINY
from flwr_nmi import Band, Difference

DIGITS = Consortium("digits", 6, None, adam=False, evaluates=False, seed=0)


def test_the_difference_is_named_and_counts_in_the_band():
    last = run_app(DIGITS, SPLITS["another gain and offset, BatchNorm"], rounds=6).history[-1]
    assert last.data_difference is Difference.INPUTS
    assert last.band.level > last.skew_band.level
    assert "less sure" in last.skew_reason
    assert not last.health_reason.startswith("no alerts")


def test_plain_label_skew_stays_a_firm_reading():
    last = run_app(replace(DIGITS, alpha=0.3), SPLITS["alike, BatchNorm"], rounds=6).history[-1]
    assert (last.data_difference, last.skew_reason, last.groups) == (None, None, ())
    assert last.skew_band in (Band.HIGH, Band.EXTREME)
    sizes = [score.num_examples for score in last.clients.values()]
    assert (Difference.SIZES in last.differences) is (max(sizes) >= 4 * min(sizes))


def test_the_alerted_clients_and_the_rest_are_no_groups():
    history = run_app(DIGITS, SPLITS["all labels shifted"], rounds=8).history
    assert (len(history[-1].ongoing), history[-1].groups) == (3, ())


@pytest.mark.parametrize("seed", range(3))
def test_a_random_split_with_one_common_class_has_no_groups(seed):
    consortium = replace(DIGITS, dataset="mostly one digit", seed=seed)
    assert not any(report.groups for report in run_app(consortium, SPLITS["alike"], 8).history)


def test_tiny_clients_of_a_random_split_differ_by_chance_alone():
    history = run_app(replace(DIGITS, sites=12, adam=True, is_tiny=True), TINY["tiny"], 6).history
    assert {report.band for report in history} <= {None, Band.IID, Band.LOW}
