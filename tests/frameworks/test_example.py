"""The scikit-learn example under `flwr run`."""

from flwr_nmi import read_log
from tests.loopback import run_example, server
from tests.support import ROOT


def test_it_names_the_client_with_flipped_labels(tmp_path):
    config = f"log-dir='{tmp_path}/logs' num-server-rounds=5 bad-partition=2"
    nodes = "num-supernodes=5 client-resources-num-cpus=1 init-args-num-cpus=1"
    options = config, "--federation-config", nodes
    with server(tmp_path / "link", "flower-superlink", "--simulation") as port:
        run_example(tmp_path / "user", port, *options, app=ROOT / "examples" / "scikit-learn")
    last = read_log(tmp_path / "logs")[-1]
    assert (last.counts, list(last.ongoing)) == ({"ok": 5}, ["partition-2"])
