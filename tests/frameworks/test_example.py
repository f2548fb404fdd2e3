"""Apps without a PyTorch model, under `flwr run`."""

import os

import pytest

from flwr_nmi import read_log
from tests.loopback import run_example, server
from tests.support import ROOT


@pytest.mark.parametrize("app", ["examples/scikit-learn", "tests/frameworks/keras_app"])
def test_it_names_the_client_with_flipped_labels(app, tmp_path):
    config = f"log-dir='{tmp_path}/logs' num-server-rounds=5 bad-partition=2"
    nodes = "num-supernodes=5 client-resources-num-cpus=1 init-args-num-cpus=1"
    options = config, "--federation-config", nodes
    backend = {"KERAS_BACKEND": os.environ.get("KERAS_BACKEND", "jax")}
    with server(tmp_path / "link", "flower-superlink", "--simulation", variables=backend) as port:
        run_example(tmp_path / "user", port, *options, app=ROOT / app)
    last = read_log(tmp_path / "logs")[-1]
    assert (last.counts, list(last.ongoing)) == ({"ok": 5}, ["partition-2"])
