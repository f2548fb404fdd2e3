import re
import subprocess
import sys
from pathlib import Path

import pytest

from flwr_nmi import Band, read_log
from flwr_nmi.cli import main
from tests.loopback import run_example, server
from tests.support import ROOT

pytestmark = pytest.mark.engine


def test_the_example_on_the_simulation_engine_names_the_client_that_goes_bad(tmp_path, capsys):
    config = (
        f"log-dir='{tmp_path}/logs' partitioner='iid' num-server-rounds=5 "
        "bad-partition=2 bad-from-round=4 quarantine=true"
    )
    nodes = "num-supernodes=4 client-resources-num-cpus=1 init-args-num-cpus=1"
    with server(tmp_path / "link", "flower-superlink", "--simulation") as port:
        output = run_example(tmp_path / "user", port, config, "--federation-config", nodes)
    assert "NMI round 5" in output, output
    reports = read_log(tmp_path / "logs")
    assert [report.counts for report in reports] == [{"ok": 4}] * 5
    alerts = [alert.message for report in reports for alert in report.alerts]
    assert any(message.startswith("partition-2 changed in round 4") for message in alerts)
    assert reports[-1].quarantined == ("partition-2",)
    assert re.search(r"heterogeneity (iid|low)\. NMI .* Label skew .* Accuracy", output)
    assert main(["show", "--all", str(tmp_path / "logs")]) == 0
    table = capsys.readouterr().out.split("Each client's own figures")[1]
    for name, figures in reports[-1].evaluations.items():
        assert re.search(rf"{name} +{figures['accuracy']:.2f} ", table)
    assert (len(reports[-1].evaluations), reports[-1].end.state) == (4, "finished")


def test_the_sweep_ends_in_a_table_and_a_figure():
    command = [sys.executable, ROOT / "examples/quickstart/sweep.py", "--seeds=1", "--rounds=1"]
    table = subprocess.check_output(command, text=True).splitlines()
    assert len([line for line in table if "| FedProx |" in line]) == 5
    assert Path("runs/sweep/sweep.pdf").read_bytes().startswith(b"%PDF")


def test_the_example_of_splits_reads_each_within_one_band():
    command = [sys.executable, ROOT / "examples/quickstart/splits.py"]
    rows = subprocess.check_output(command, text=True).splitlines()[1:]
    levels = [Band(row.split()[2]).level for row in rows]
    assert all(abs(found - level) <= 1 for level, found in enumerate(levels[:5]))
    assert (levels[0], min(levels[-2:]) > 0) == (0, True)
