"""The package travels inside an app, as docs/deployment.md says, to machines that lack it."""

import shutil

import pytest

from flwr_nmi import read_log
from tests.loopback import run_example, server, without_our_package
from tests.support import ROOT

pytestmark = pytest.mark.engine


def test_a_bundled_app_quarantines_a_client_and_resumes_after_a_node_is_killed(tmp_path):
    app = shutil.copytree(ROOT / "tests" / "engines" / "bundled_app", tmp_path / "app")
    shutil.copytree(ROOT / "flwr_nmi", app / "flwr_nmi")
    options = {"variables": without_our_package(tmp_path / "venv"), "gently": False}

    def node(index, home):
        command = "flower-supernode", "--superlink", f"127.0.0.1:{port}"
        config = "--node-config", f"partition-id={index} client-name='clinic-{index}'"
        return server(tmp_path / home, *command, *config, **options)

    def run(rounds):
        config = f"log-dir='{tmp_path}/logs' rounds={rounds}"
        return run_example(tmp_path / "user", port, config, app=app)

    link = server(tmp_path / "link", "flower-superlink", **options)
    with link as port, node(0, "a"), node(1, "b"):
        with node(2, "c"):
            output = run(3)
        with node(2, "c-again"):
            output += run(1)
    assert "the monitor could not" not in output
    assert "clinic-2 changed in round 3" in output, output
    assert "NMI round 4" in output, output
    (log,) = (tmp_path / "logs").glob("*.jsonl")
    reports = read_log(log)
    assert [report.quarantined for report in reports[:3]] == [(), (), ("clinic-2",)]
    assert reports[2].skew_band
    statuses = [(r.round, {name: c.status for name, c in r.clients.items()}) for r in reports]
    assert statuses == [(n, {f"clinic-{index}": "ok" for index in range(3)}) for n in (1, 2, 3, 4)]
