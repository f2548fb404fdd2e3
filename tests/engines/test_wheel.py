import re
import subprocess
import sys
from pathlib import Path

import pytest

from flwr_nmi import read_log
from tests.loopback import private_environment
from tests.support import ROOT


@pytest.mark.engine
def test_the_demo_runs_from_a_built_wheel(tmp_path):
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
    ]
    subprocess.run([*pip, "--target", "client", ROOT], check=True)
    assert Path("client/flwr_nmi/py.typed").exists()
    environment = private_environment(tmp_path / "home") | {"PYTHONPATH": str(tmp_path / "client")}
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
