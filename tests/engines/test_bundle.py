"""The package travels inside an app, as docs/deployment.md says, to machines that lack it."""

import shutil
from contextlib import ExitStack

import pytest

from flwr_nmi import read_log
from tests.loopback import run_example, server, without_our_package
from tests.support import ROOT

pytestmark = pytest.mark.engine


def test_a_bundled_app_raises_an_alert_and_quarantines_the_client(tmp_path):
    app = shutil.copytree(ROOT / "tests" / "engines" / "bundled_app", tmp_path / "app")
    shutil.copytree(ROOT / "flwr_nmi", app / "flwr_nmi")
    options = {"variables": without_our_package(tmp_path / "venv"), "gently": False}
    with ExitStack() as stack:
        port = stack.enter_context(server(tmp_path / "link", "flower-superlink", **options))
        for node in range(3):
            command = "flower-supernode", "--superlink", f"127.0.0.1:{port}"
            config = "--node-config", f"partition-id={node}"
            stack.enter_context(server(tmp_path / f"node-{node}", *command, *config, **options))
        output = run_example(tmp_path / "user", port, f"log-dir='{tmp_path}/logs'", app=app)
    assert "the monitor could not" not in output
    assert "partition-2 changed in round 3" in output, output
    reports = read_log(tmp_path / "logs")
    assert [report.quarantined for report in reports] == [(), (), ("partition-2",)]
    assert reports[-1].skew_band
