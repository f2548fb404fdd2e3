from contextlib import ExitStack

import pytest

from flwr_nmi import read_log
from tests.loopback import run_example, server

pytestmark = pytest.mark.engine


def test_the_example_on_the_simulation_engine_names_the_client_that_goes_bad(tmp_path):
    config = (
        f"log-dir='{tmp_path}/logs' partitioner='iid' num-server-rounds=5 "
        "bad-partition=2 bad-from-round=4"
    )
    nodes = "num-supernodes=4 client-resources-num-cpus=1 init-args-num-cpus=1"
    with server(tmp_path / "link", "flower-superlink", "--simulation") as port:
        output = run_example(tmp_path / "user", port, config, "--federation-config", nodes)
    assert "NMI round 5" in output, output
    reports = read_log(tmp_path / "logs")
    assert [report.counts for report in reports] == [{"ok": 4}] * 5
    alerts = [alert.message for report in reports for alert in report.alerts]
    assert any(message.startswith("partition-2 changed in round 4") for message in alerts)


def test_the_example_on_a_superlink_with_two_named_supernodes(tmp_path):
    with ExitStack() as servers:
        port = servers.enter_context(server(tmp_path / "link", "flower-superlink"))
        for index, name in enumerate(["clinic-a", "clinic-b"]):
            config = f"partition-id={index} num-partitions=2 client-name='{name}'"
            options = "--superlink", f"127.0.0.1:{port}", "--node-config", config
            servers.enter_context(server(tmp_path / name, "flower-supernode", *options))
        output = run_example(
            tmp_path / "user", port, f"log-dir='{tmp_path}/logs' num-server-rounds=1"
        )
    assert "NMI round 1" in output, output
    (report,) = read_log(tmp_path / "logs")
    assert {name: c.status for name, c in report.clients.items()} == {
        "clinic-a": "ok",
        "clinic-b": "ok",
    }
