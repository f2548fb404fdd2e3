"""How the findings are run, whatever they find."""

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from flwr_nmi import DriftMonitor, Health
from flwr_nmi.findings import judging
from flwr_nmi.measuring import scorer
from tests.support import PUBLIC, net, observe, one_round


@pytest.mark.parametrize(
    ("finding", "health"),
    [
        *((name, "healthy") for name in ("find_groups", "find_costs", "find_reset", "calibrate")),
        *((name, "cannot-tell") for name in ("check_replies", "judge_behaviour", "judge_model")),
        *((name, "cannot-tell") for name in ("check_run", "observe_failures")),
    ],
)
def test_a_finding_that_fails_costs_no_other(monkeypatch, finding, health):
    monkeypatch.setattr(judging, finding, lambda *_: 1 / 0)
    model = net()
    monitor = DriftMonitor(model, PUBLIC)
    played = one_round(model)
    *_, report = (observe(monitor, *played, number) for number in range(1, 5))
    assert (report.health, report.skew is not None) == (Health(health), True)


def test_findings_wake_no_blas_threads(monkeypatch):
    def count_threads(now):
        seen.append([p["num_threads"] for p in threadpool_info() if p["user_api"] == "blas"])
        return {}

    seen = []
    monkeypatch.setattr(judging, "compare_peers", count_threads)
    with threadpool_limits(2, "blas"):
        observe(DriftMonitor(model := net(), PUBLIC, strict=True), *one_round(model))
    assert [max(counts, default=1) for counts in seen] == [1]


@pytest.mark.parametrize(("limit", "rows"), [(1 << 20, 200), (3 * 8 * 50, 50)])
def test_each_clients_arrays_are_kept_within_a_limit(monkeypatch, limit, rows):
    seen = []
    monkeypatch.setattr(judging, "compare_peers", lambda now: seen.append(now) or {})
    monkeypatch.setattr(scorer, "_BYTES_KEPT", limit)
    played = one_round(model := net())
    observe(DriftMonitor(model, PUBLIC, strict=True), *played)
    model.load_state_dict(played[2]["c1"])
    client = seen[0].clients["c1"]
    expected = model(PUBLIC).detach().numpy()
    assert len(client.partition) == rows
    assert client.outputs == (pytest.approx(expected, abs=1e-5) if rows == 200 else None)
