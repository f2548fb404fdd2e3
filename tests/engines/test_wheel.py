import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from flwr_nmi import read_log
from tests.loopback import private_environment
from tests.support import ROOT

pytestmark = pytest.mark.engine

APP = """
from flwr_nmi import DriftMonitor, NMIStrategy, RoundReport
from flwr_nmi import DriftMoniter

def last(monitor: DriftMonitor) -> RoundReport:
    return monitor.history[-1]

def wrong(strategy: NMIStrategy) -> int:
    return last(strategy.monitor).band
"""


@pytest.fixture
def installed():
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--target", "client"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, ROOT], check=True)
    assert Path("client/flwr_nmi/py.typed").exists()
    return Path("client").resolve()


def test_a_users_type_checker_knows_the_names_and_their_types(installed):
    Path("app.py").write_text(APP)
    command = [sys.executable, "-m", "mypy", "--strict", "app.py"]
    environment = os.environ | {"PYTHONPATH": str(installed)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    errors = re.findall(r"^(.*?:\d+): error: .*\[(.*)\]$", result.stdout, re.MULTILINE)
    assert errors == [("app.py:3", "attr-defined"), ("app.py:9", "return-value")]


def test_the_demo_runs_from_a_built_wheel(installed, tmp_path):
    environment = private_environment(tmp_path / "home") | {"PYTHONPATH": str(installed)}
    output = subprocess.check_output(["client/bin/flwr-nmi", "demo"], env=environment, text=True)

    splits = ["iid", "5-classes", "2-classes", "1-class"]
    first_round = [read_log(f"runs/demo/{split}")[0].nmi for split in splits]
    assert first_round == sorted(first_round, reverse=True)
    assert first_round[0] - first_round[-1] > 0.3
    bands = [read_log(f"runs/demo/{name}")[-1].band for name in splits]
    assert bands == ["iid", "high", "extreme", "extreme"]
    assert re.search(r"partition-3 changed in round 9: .* Its model mixes up", output)
    assert not any(report.alerts for split in splits for report in read_log(f"runs/demo/{split}"))
    assert len(read_log("runs/demo/groups")[-1].groups) == 3
    left_in, left_out = (
        read_log(f"runs/demo/{name}")[-1] for name in ("no-quarantine", "quarantine")
    )
    assert (len(left_out.quarantined), left_out.accuracy > left_in.accuracy) == (4, True)
    assert Path(output.split()[-1]).samefile("runs/demo/report.html")
    assert left_out.groups == ()  # the alerted clients and the rest are no groups
