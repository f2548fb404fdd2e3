import numpy as np
import pytest
from sklearn.metrics import silhouette_score

from flwr_nmi import read_log
from flwr_nmi.findings import groups
from flwr_nmi.metrics.partitions import partitions, unit_rows
from flwr_nmi.records.reports import WITHHELD
from tests.support import digits, federate

ROTATED = digits(clients=9, grouping="3 rotations")
TRUTH = (("c0", "c3", "c6"), ("c1", "c4", "c7"), ("c2", "c5", "c8"))


def test_groups_are_found_logged_and_part_of_the_verdict():
    report = federate(ROTATED, 8, log_dir="logs").history[-1]
    assert report.groups == read_log("logs")[-1].groups == TRUTH
    assert "3 groups" in report.health_reason


def test_clients_beyond_those_clustered_join_the_nearest_group(monkeypatch):
    monkeypatch.setattr(groups, "_MOST_CLUSTERED", 6)
    setup = digits(clients=9, grouping="2 label rules")
    found = federate(setup, 8).history[-1].groups
    assert found == (("c0", "c2", "c4", "c6", "c8"), ("c1", "c3", "c5", "c7"))


def test_without_per_client_only_their_sizes_are_told():
    assert federate(ROTATED, 8, per_client=False).history[-1].groups == ((WITHHELD,) * 3,) * 3


@pytest.mark.parametrize("setup", [digits(), digits(0.1), digits(grouping="2 label sets")])
def test_label_skew_alone_forms_none(setup):
    assert not any(report.groups for report in federate(setup, 8).history)


def test_the_silhouette_is_scikit_learns():
    directions = unit_rows(np.random.default_rng(0).normal(size=(20, 5)))
    splits = list(partitions(directions, 8))
    assert len(splits) == 7
    for score, labels in splits:
        assert score == pytest.approx(silhouette_score(directions, labels, metric="cosine"))
