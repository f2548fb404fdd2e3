import numpy as np
import pytest
import torch
from sklearn.cluster import AgglomerativeClustering, KMeans

from flwr_nmi import NMIRepresentations, nmi
from flwr_nmi.metrics.arrays import standardize
from flwr_nmi.metrics.kmeans import best_partition
from tests.support import IMAGES

ANCHORED = NMIRepresentations(clustering_method="anchored")
METHODS = ["kmeans", "anchored", AgglomerativeClustering(10), KMeans(10, n_init=1)]


@pytest.mark.parametrize("shape", [(600, 2), (600, 64), (400, 512), (600, 2_048)])
@pytest.mark.parametrize("seed", range(3))
def test_anchored_is_one_on_identical_and_chance_on_unrelated(shape, seed):
    rng = np.random.default_rng(seed)
    noise, other = rng.normal(size=(2, *shape))
    blobs = noise + 3 * rng.normal(size=(10, shape[1]))[rng.integers(10, size=shape[0])]
    for reference in (noise, blobs):
        assert ANCHORED.compute(reference, reference.copy()) == 1
        assert ANCHORED.compute(reference, other) < 0.1


@pytest.mark.parametrize("method", METHODS)
def test_falls_with_noise_and_repeats_exactly(method):
    measure = NMIRepresentations(clustering_method=method)
    x = IMAGES[:400]
    noise = torch.randn_like(x)
    scores = [measure.compute(x, x + size * noise) for size in (0, 0.3, 3, 0.3)]
    assert type(scores[0]) is float
    assert 1 == scores[0] > scores[1] == scores[3] > scores[2]
    assert not hasattr(method, "labels_")


def test_widths_and_types_may_differ():
    x = IMAGES[:300]
    wider = torch.cat([x, x], dim=1).bfloat16().requires_grad_()
    assert ANCHORED.compute(x.numpy(), wider) > 0.99


def test_own_search_is_as_tight_as_scikit_learns_and_a_fixed_point_of_it():
    points = standardize(IMAGES[:900].numpy(), "digits")
    labels = best_partition(points, 10, seed=0)
    centres = np.stack([points[labels == cluster].mean(axis=0) for cluster in range(10)])
    refit = KMeans(10, init=centres, n_init=1).fit(points)
    assert nmi(labels, refit.labels_) > 0.999
    assert refit.inertia_ < 1.005 * KMeans(10, n_init=10, random_state=0).fit(points).inertia_


def test_exactly_as_many_distinct_points_as_clusters():
    one_hot = np.eye(10)[np.r_[np.zeros(500, int), np.arange(10)]]
    assert ANCHORED.compute(one_hot, one_hot[:, ::-1]) == 1


@pytest.mark.parametrize(
    ("client", "message"),
    [
        (np.ones((50, 4)), "client_reps is constant"),
        (np.eye(3)[np.arange(50) % 3], "too few distinct points"),
        (np.full((50, 4), np.inf), "client_reps contains NaN"),
        (np.eye(49), "same length"),
    ],
)
def test_what_cannot_be_clustered_gets_no_score(client, message):
    with pytest.raises(ValueError, match=message):
        ANCHORED.compute(IMAGES[:50], client)


def test_too_few_samples():
    with pytest.raises(ValueError, match="5 samples are too few"):
        ANCHORED.compute(IMAGES[:5], IMAGES[:5])


def test_values_near_the_largest_float():
    x = 2 * IMAGES[:300] - 1
    assert ANCHORED.compute(x, x * 2.0**127) == 1
