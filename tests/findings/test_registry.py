"""A new finding needs its own code, a line in the list and its field in the record."""

import json
from dataclasses import dataclass, replace
from itertools import combinations

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from flwr_nmi import DriftMonitor, Health, nmi
from flwr_nmi.findings.finding import Finding, NoMemory
from flwr_nmi.findings.registry import FINDINGS
from flwr_nmi.measuring import scorer
from flwr_nmi.rounds import state, steps
from tests.support import PUBLIC, net, observe, one_round


@dataclass(frozen=True)
class PairMemory:
    pairs: tuple[tuple[str, str], ...] = ()


def find_least_alike(memory, now, report):
    """It borrows a field that names clients, as a test cannot add one."""
    partitions = {name: client.partition for name, client in now.clients.items()}
    pair = min(combinations(partitions, 2), key=lambda names: nmi(*map(partitions.get, names)))
    return PairMemory((*memory.pairs, pair)), replace(report, self_scored=pair)


@pytest.fixture
def listed(monkeypatch):
    def add(finding):
        for module in (steps, state):
            monkeypatch.setattr(module, "FINDINGS", (*FINDINGS, finding))

    return add


def test_a_listed_finding_is_run_saved_restored_and_withheld(listed):
    played = one_round(model := net())
    older_state = DriftMonitor(model, PUBLIC).state_dict()
    listed(Finding("pairs", "compare the clients", PairMemory, find_least_alike))
    first, second = (DriftMonitor(model, PUBLIC, strict=True) for _ in range(2))
    first.load_state_dict(older_state)
    pair = observe(first, *played).self_scored
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    observe(second, *played, 2)
    assert second.state_dict()["state"]["pairs"] == {"pairs": [list(pair)] * 2}
    assert observe(DriftMonitor(model, PUBLIC, per_client=False), *played).self_scored == ()


@pytest.mark.parametrize(("decides", "health"), [(False, "healthy"), (True, "cannot-tell")])
def test_a_finding_that_fails_costs_no_other(listed, decides, health):
    listed(Finding("broken", "divide", NoMemory, lambda *_: 1 / 0, decides_health=decides))
    monitor, played = DriftMonitor(model := net(), PUBLIC), one_round(model)
    *_, report = (observe(monitor, *played, number) for number in range(1, 5))
    assert (report.health, report.skew is not None) == (Health(health), True)


def test_findings_wake_no_blas_threads(listed):
    def count_threads(memory, now, report):
        seen.append([p["num_threads"] for p in threadpool_info() if p["user_api"] == "blas"])
        return memory, report

    seen = []
    listed(Finding("spy", "look", NoMemory, count_threads))
    with threadpool_limits(2, "blas"):
        observe(DriftMonitor(model := net(), PUBLIC, strict=True), *one_round(model))
    assert [max(counts, default=1) for counts in seen] == [1]


@pytest.mark.parametrize(("limit", "rows"), [(1 << 20, 200), (3 * 8 * 50, 50)])
def test_each_clients_arrays_are_kept_within_a_limit(listed, monkeypatch, limit, rows):
    seen = []
    listed(Finding("spy", "look", NoMemory, lambda m, now, report: seen.append(now) or (m, report)))
    monkeypatch.setattr(scorer, "_BYTES_KEPT", limit)
    played = one_round(model := net())
    observe(DriftMonitor(model, PUBLIC, strict=True), *played)
    model.load_state_dict(played[2]["c1"])
    client, expected = seen[0].clients["c1"], model(PUBLIC).detach().numpy()
    assert len(client.partition) == rows
    assert client.outputs == (pytest.approx(expected, abs=1e-5) if rows == 200 else None)
