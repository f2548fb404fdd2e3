"""The snippets of docs/trackers.md, against the real libraries, read back from their files."""

import json
import os
from pathlib import Path

import pytest

from flwr_nmi.runtime.text import metric_key
from tests.loopback import private_environment
from tests.support import net, observe, one_round, recipe

pytestmark = pytest.mark.engine

NAME = "../病院 <b>:%\n"
KEYS = ["nmi-mean", "nmi-predictions", f"nmi-client/{metric_key(NAME)}"]


@pytest.fixture(autouse=True)
def _private_home(tmp_path, monkeypatch):
    for key, value in private_environment(tmp_path / "home").items():
        if os.environ.get(key) != value:
            monkeypatch.setenv(key, value)


def track(heading):
    model = net()
    names = recipe(heading, "docs/trackers.md", model=model)
    for number in (1, 2):
        if heading == "Weights & Biases":
            names["run"].log({"the app's own": number}, step=100 * number)
        start, end, clients = one_round(net())
        observe(names["monitor"], start, end, clients | {NAME: clients["c0"]}, number)
    history = names["monitor"].history
    return names, {k: {r.round: pytest.approx(r.scalars()[k]) for r in history} for k in KEYS}


def test_tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    names, expected = track("TensorBoard")
    names["writer"].close()
    events = EventAccumulator("runs/tensorboard").Reload()
    assert {key: {e.step: e.value for e in events.Scalars(key)} for key in KEYS} == expected


def test_mlflow(tmp_path, monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    names, expected = track("MLflow")
    mlflow.end_run()
    client = mlflow.MlflowClient()
    run = names["run"].info.run_id
    assert {
        k: {m.step: m.value for m in client.get_metric_history(run, k)} for k in KEYS
    } == expected


def test_weights_and_biases():
    import wandb

    names, expected = track("Weights & Biases")
    names["run"].finish()
    wandb.teardown()
    rows = list(wandb_history(next(Path("wandb").glob("offline-run-*/*.wandb"))))
    assert {
        key: {row["nmi-round"]: row[key] for row in rows if key in row} for key in KEYS
    } == expected


def wandb_history(path):
    """A short offline run is one block of records, each behind a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()[7:]
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        record = Record.FromString(data[7:end])
        data = data[end:]
        if items := record.history.item:
            yield {i.key or "/".join(i.nested_key): json.loads(i.value_json) for i in items}
