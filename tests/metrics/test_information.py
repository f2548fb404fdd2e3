import math

import numpy as np
import pytest
import torch
from sklearn import metrics

from flwr_nmi import ami, entropy, mutual_information, nmi

AVERAGES = ["geometric", "arithmetic", "min", "max"]
MEASURES = [nmi, ami, mutual_information]


def labelings():
    """Seeded pairs of many lengths, with unequal cluster counts and any degree of agreement."""
    rng = np.random.default_rng(0)
    for n in [12, 50, 400, 5_000] * 10:
        u, v = (rng.integers(rng.integers(2, min(n // 2, 40)), size=n) for _ in range(2))
        u[:2] = (0, 1)
        v[:2] = (0, 1)
        yield u, np.where(rng.random(n) < rng.random(), u, v)


@pytest.mark.parametrize("average", AVERAGES)
def test_matches_scikit_learn(average):
    for u, v in labelings():
        theirs = metrics.normalized_mutual_info_score(u, v, average_method=average)
        assert nmi(u, v, average=average) == pytest.approx(theirs, abs=1e-9)
        theirs = metrics.adjusted_mutual_info_score(u, v, average_method=average)
        assert ami(u, v, average=average) == pytest.approx(theirs, abs=1e-9)
        assert mutual_information(u, v) == pytest.approx(metrics.mutual_info_score(u, v), abs=1e-9)


@pytest.mark.parametrize("clusters", [2, 300])
def test_ami_matches_scikit_learn_on_large_input(clusters):
    u, v = np.random.default_rng(1).integers(clusters, size=(2, 20_000))
    theirs = metrics.adjusted_mutual_info_score(u, v, average_method="max")
    assert ami(u, v) == pytest.approx(theirs, abs=1e-9)


@pytest.mark.parametrize("measure", MEASURES)
def test_symmetric_and_blind_to_relabelling(measure):
    for u, v in labelings():
        assert measure(u, v) == pytest.approx(measure(v, u), abs=1e-12)
        assert measure([f"class {-label}" for label in u], 7 - 3 * v) == measure(u, v)


@pytest.mark.parametrize("average", AVERAGES)
def test_range_and_identity(average):
    for u, v in labelings():
        assert 0 <= nmi(u, v, average=average) <= 1
        assert ami(u, v, average=average) <= 1
        assert nmi(u, u, average=average) == ami(u, u, average=average) == 1


def test_independence():
    rows, columns = np.divmod(np.arange(600), 20)
    assert nmi(rows, columns) == pytest.approx(0, abs=1e-12)
    assert ami(rows, columns) < 0


def test_refinement_lies_between():
    for u, _ in labelings():
        finer = 2 * u + np.arange(len(u)) % 2
        assert 0 < nmi(u, finer) < 1
        assert nmi(u, finer, average="min") == 1


def test_documented_results_of_permetrics():
    assert nmi([0, 0, 1, 1, 2, 2], [0, 0, 1, 1, 2, 2], average="arithmetic") == 1.0
    assert nmi([0, 0, 0], [0, 0, 0], average="arithmetic") == 0.0


def test_one_cluster():
    assert nmi([0, 0, 0], [0, 1, 2], finite_value=-1) == -1
    assert ami([0, 0, 0], [0, 1, 2]) == entropy([5, 5]) == 0
    with pytest.raises(ValueError, match="single cluster"):
        nmi([0, 1, 2], [0, 0, 0], force_finite=False)


@pytest.mark.parametrize(
    "labels",
    [[1, "1", None, (1,)], torch.tensor([9, -1, 3, 0]), np.array([0.5, 1, 2, 3]), iter("abcd")],
)
def test_any_hashable_labels(labels):
    assert entropy(labels) == pytest.approx(math.log(4))


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize(
    ("u", "v", "message"),
    [
        ([0, 1], [0, 1, 2], "same length.*2 and 3"),
        ([], [], "u is empty"),
        ([0, 1], [0, math.nan], "v contains NaN"),
        (np.array([0, np.nan]), [0, 1], "u contains NaN"),
        (np.zeros((2, 2)), [0, 1], "one label a sample"),
        ([[0], [1]], [0, 1], "hashable"),
    ],
)
def test_bad_input(measure, u, v, message):
    with pytest.raises(ValueError, match=message):
        measure(u, v)


def test_unknown_average():
    with pytest.raises(ValueError, match=r"geometric.*'mean'"):
        nmi([0, 1], [0, 1], average="mean")


@pytest.mark.parametrize("measure", [nmi, ami])
@pytest.mark.parametrize("form", [np.asarray, list, lambda values: values.round(2)])
def test_measurements_in_place_of_labels_are_questioned(measure, form, recwarn):
    values = np.random.default_rng(0).random(400)
    measure((5 * values).round() + 0.5, np.arange(400.0))
    assert not recwarn
    with pytest.warns(UserWarning, match="u looks like measurements"):
        measure(form(values), values > 0.5)
