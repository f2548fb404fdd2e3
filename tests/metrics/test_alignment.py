import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import pdist, squareform

from flwr_nmi import cka

VARIANTS = [{"kernel": k, "debiased": d} for k in ("linear", "rbf") for d in (False, True)]


def by_the_book(x, y, kernel, debiased):
    n = len(x)

    def gram(points):
        squared = pdist(points, "sqeuclidean")
        rbf = np.exp(-squareform(squared) / (2 * np.median(squared)))
        return points @ points.T if kernel == "linear" else rbf

    def hsic(a, b):
        if not debiased:
            centring = np.eye(n) - 1 / n
            return np.trace(a @ centring @ b @ centring)
        a = a - np.diag(np.diag(a))
        b = b - np.diag(np.diag(b))
        ab = a @ b
        return np.trace(ab) + a.sum() * b.sum() / (n - 1) / (n - 2) - 2 * ab.sum() / (n - 2)

    a = gram(x)
    b = gram(y)
    return hsic(a, b) / np.sqrt(hsic(a, a) * hsic(b, b))


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize("widths", [(5, 9), (80, 3), (80, 90)])
def test_matches_the_definition_and_ignores_scale_and_offset(options, widths):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, widths[0]))
    y = np.tanh(x @ rng.normal(size=widths)) + rng.normal(size=(40, widths[1]))
    expected = pytest.approx(by_the_book(x, y, **options), abs=1e-9)
    assert cka(x, y, **options) == expected
    assert cka(1e150 * y, 1e-3 * x + 50, **options) == expected
    assert cka(x, x, **options) == pytest.approx(1)


def test_debiasing_removes_the_similarity_of_wide_noise():
    x, y = np.random.default_rng(0).normal(size=(2, 60, 500))
    assert cka(x, y) > 0.8
    assert abs(cka(x, y, debiased=True)) < 0.1


def test_linear_builds_no_n_by_n_matrix_and_rbf_is_refused_if_it_cannot_fit():
    x = np.random.default_rng(0).normal(size=(1_000_000, 2))
    tracemalloc.start()
    assert cka(x, x, debiased=True) == pytest.approx(1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * x.nbytes
    with pytest.raises(MemoryError, match=r'1,000,000 samples.*kernel="linear"'):
        cka(x, x, kernel="rbf")


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (np.eye(2), {}, "same length"),
        (np.empty((0, 3)), {}, "y is empty"),
        (np.full((3, 3), np.nan), {}, "y contains NaN"),
        (np.full((3, 3), 0.1), {}, "y is constant"),
        (np.eye(3), {"debiased": True}, "at least 4"),
        (np.eye(3), {"kernel": "poly"}, "linear or rbf"),
    ],
)
def test_bad_input(y, options, message):
    with pytest.raises(ValueError, match=message):
        cka(np.eye(3), y, **options)
