import pytest

from flwr_nmi import DriftMonitor, read_log
from tests.support import PUBLIC, net, observe, one_round


def test_clients_are_compared_with_each_other():
    start, end, clients = one_round(net())
    monitor = DriftMonitor(net(), PUBLIC, strict=True, log_dir="logs")
    report = observe(monitor, start, end, clients | {"twin": clients["c0"], "end": end, "bad": {}})
    peers = {name: score.peer_nmi for name, score in report.clients.items()}
    assert peers["c0"]["c1"] == peers["c1"]["c0"] < peers["c0"]["twin"] == 1
    assert peers["c1"]["end"] == pytest.approx(report.clients["c1"].nmi, abs=1e-4)
    assert (peers["bad"], set(peers["c0"])) == (None, {"c1", "c2", "twin", "end"})
    assert read_log("logs")[0].clients["c0"].peer_nmi == peers["c0"]


@pytest.mark.parametrize(("count", "has_peers"), [(1, False), (20, True), (21, False)])
def test_only_in_rounds_of_two_to_twenty(count, has_peers):
    start, end, clients = one_round(net())
    many = {f"c{number}": clients[f"c{number % 3}"] for number in range(count)}
    report = observe(DriftMonitor(net(), PUBLIC), start, end, many)
    assert (report.clients["c0"].peer_nmi is not None) is has_peers
