import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import silhouette_score

from flwr_nmi.metrics.partitions import silhouette


def test_the_silhouette_is_scikit_learns():
    points = np.random.default_rng(0).normal(size=(9, 3))
    labels = np.array([0, 1] * 4 + [2])
    expected = silhouette_score(points, labels)
    assert silhouette(cdist(points, points), labels) == pytest.approx(expected)
