"""Each client's own figures, and who is served worst."""

import csv
import io
import json
import math

import numpy as np
import pytest
from flwr.clientapp import ClientApp
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp.strategy import FedAvg

from flwr_nmi import (
    ClientScore,
    DriftMonitor,
    Health,
    LegacyNMIStrategy,
    NMIStrategy,
    Status,
    client_name_mod,
    read_log,
)
from flwr_nmi.cli import main
from flwr_nmi.records.figures import direction
from tests.flower.apps import legacy_client_fn, message_app, run_workflow, start
from tests.support import PUBLIC, net, observe, one_round, untimed_log

pytestmark = pytest.mark.many_rounds


def evaluated(figures, rounds=8, names="abcd", **options):
    """`figures(client, round)` gives a client's evaluation."""
    monitor = DriftMonitor(net(), PUBLIC, strict=True, **options)
    start, end, clients = one_round(net(), clients=len(names))
    for number in range(1, rounds + 1):
        observe(monitor, start, end, dict(zip(names, clients.values(), strict=True)), number)
        monitor.record_evaluations(number, {client: figures(client, number) for client in names})
    return monitor


@pytest.mark.parametrize("api", ["message", "legacy"])
def test_the_figures_reach_the_history_the_log_the_csv_and_the_terminal(api, capsys):
    model = net()
    monitor = DriftMonitor(model, PUBLIC, log_dir="logs", strict=True)
    if api == "legacy":
        app = ClientApp(legacy_client_fn(model), [client_name_mod])
        run_workflow(LegacyNMIStrategy(LegacyFedAvg(), monitor), app)
        sent = {"loss": 1}
        evaluation = {"loss": 0.5, "num-examples": 1}
    else:
        app = message_app(model, [client_name_mod])
        start(NMIStrategy(FedAvg(), monitor), app, model.state_dict())
        sent = {"num-examples": 100, "train_loss": 1}
        evaluation = {"num-examples": 1, "x": 2}
    assert read_log("logs") == monitor.history
    for report in monitor.history:
        assert report.clients["partition-1"].metrics == sent
        assert report.evaluations == {f"partition-{i}": evaluation for i in range(3)}
    main(["export", "logs"])
    row = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))[-1]
    assert {name: float(row[f"train[{name}]"]) for name in sent} == sent
    assert {name: float(row[f"evaluate[{name}]"]) for name in evaluation} == evaluation
    main(["show", "logs"])
    assert "Each client's own figures, from evaluating" in capsys.readouterr().out


def test_what_a_client_sends_is_bounded_and_stays_text(capsys):
    odd = {"[bold]\x1b=x" * 99: 1, "nan": math.nan, "huge": 10**400, "list": [1], "text": "a"}
    sent = odd | {f"m{i}": i for i in range(5_000)} | {"accuracy": 0.5}
    figures = evaluated(lambda *_: sent, 1, log_dir="logs").history[0].evaluations["a"]
    assert (len(figures), figures["accuracy"]) == (32, 0.5)
    assert max(map(len, figures)) == 64
    assert not figures.keys() & {"nan", "huge", "list", "text"}
    for command in ("show", "export"):
        assert main([command, "logs"]) == 0
        assert "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["accuracy", "eval_acc", "val/AUC", "macro-f1", "top5_accuracy", "ROC AUC"], 1),
        (["loss", "trainLoss", "test_rmse"], -1),
        (["accuracy_drop", "loss_scale", "glossary", "num-examples", "acc_loss", "损失loss"], 0),
    ],
)
def test_only_a_plain_name_has_a_direction(names, expected):
    assert [direction(name) for name in names] == [expected] * len(names)


@pytest.mark.parametrize(
    ("metric", "usual", "own", "words"),
    [
        ("accuracy", lambda n: 90, lambda n: 50, "its own accuracy is 50, where the median client"),
        ("loss", lambda n: 0.3, lambda n: 1.2, "its own loss is 1.2"),
        ("auc", lambda n: 0.6 + n / 50, lambda n: 0.95 - n / 30, "while the others' improved"),
        ("val_dice", lambda n: -0.9, lambda n: -0.2, None),
        ("accuracy", lambda n: 0.9, lambda n: 0.9 if n < 4 else -1, None),
        ("score", lambda n: 0.9, lambda n: 0.1, None),
        ("accuracy", lambda n: 0.9 - n / 20, lambda n: 0.88 - n / 20, None),
    ],
)
def test_who_is_served_worst(metric, usual, own, words):
    report = evaluated(lambda client, n: {metric: (own if client == "b" else usual)(n)}).history[-1]
    assert (list(report.served_worst), report.health) == (["b"] * bool(words), Health.HEALTHY)
    assert words is None or words in report.health_reason


@pytest.mark.parametrize("per_client", [True, False])
@pytest.mark.parametrize("clients", [["secret", "a"], ["secret", "a", "b", "c"]])
def test_a_recall_that_collapses_needs_attention_and_pages_once(per_client, clients):
    def figures(client, number):
        return {"recall": 0.0213 if client == "secret" and 5 <= number <= 8 else 0.7123}

    seen = []
    options = {"callbacks": seen.append, "per_client": per_client, "log_dir": "logs"}
    monitor = evaluated(figures, 9, clients, **options)
    assert [r.round for r in monitor.history if r.health is Health.NEEDS_ATTENTION] == [6, 7, 8]
    (alert,) = (alert for report in seen for alert in report.alerts)
    assert (alert.kind, alert.client) == ("client-underserved", "secret" if per_client else None)
    assert ("fell from 0.712 to 0.0213" in alert.message) is per_client
    assert read_log("logs") == monitor.history
    text = untimed_log(monitor)
    assert [word in text for word in ("secret", "0.0213", "0.7123")] == [per_client] * 3


@pytest.mark.parametrize(
    "bad",
    [np.float32("inf"), np.float16("-inf"), np.float32("nan"), 10**400, -(10**400)],
    ids=range(5),
)
def test_a_bad_number_costs_only_itself(bad):
    monitor = DriftMonitor(net(), PUBLIC, log_dir="logs", strict=True)
    sent = {"loss": bad, "f1": 1}
    observe(
        monitor,
        *one_round(net()),
        metrics={"c0": sent, "c1": None},
        num_examples={"c0": bad, "c1": 7},
        reported={"own": ClientScore(Status.OK, nmi=0.5, metrics=sent)},
    )
    monitor.record_evaluations(1, {"c0": sent, "c1": {"loss": 2}})
    (report,) = read_log("logs")
    assert report.counts == {"ok": 4}
    assert report.clients["c0"].metrics == report.clients["own"].metrics == {"f1": 1}
    assert [report.clients[name].num_examples for name in ("c0", "c1")] == [None, 7]
    assert report.evaluations == {"c0": {"f1": 1}, "c1": {"loss": 2}}
    assert [(alert.client, alert.cause) for alert in report.alerts] == [("c0", "example-count")]
    assert json.dumps(monitor.state_dict(), allow_nan=False)


@pytest.mark.parametrize("trains", [True, False])
def test_a_collapse_is_confirmed_only_in_a_round_that_the_client_trained_in(trains):
    monitor = evaluated(lambda client, number: {"accuracy": 0.9}, rounds=4)
    start, end, clients = one_round(net(), clients=3)
    for number in (5, 6):
        sent = dict(zip("abc" if trains else "bcd", clients.values(), strict=True))
        observe(monitor, start, end, sent, number)
        figures = {name: {"accuracy": 0.1 if name == "a" else 0.9} for name in "abcd"}
        monitor.record_evaluations(number, figures)
    (problem,) = (p for p in monitor.history[-1].problems if p.kind == "client-underserved")
    assert (problem.client, problem.confirmed) == ("a", trains)
