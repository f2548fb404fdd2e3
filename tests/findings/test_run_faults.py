"""Whole apps that go wrong though every client's data is sound."""

import json
from dataclasses import replace

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.validation.apps.app import Client, Variation, run_app
from benchmarks.validation.apps.run_faults import FAULTS, SOUND
from benchmarks.validation.apps.sites import Consortium
from flwr_nmi import DriftMonitor, LegacyNMIStrategy, NMIStrategy, read_log, to_dataframe
from flwr_nmi.backend.running.passes import Embedder
from flwr_nmi.cli import main
from tests.flower.apps import grid_for, legacy_client_fn, message_app, run_workflow
from tests.support import LABELS, PUBLIC, mean, net, observe, one_round, weights

SITES = Consortium("digits", sites=4, alpha=1.0, adam=False, evaluates=False, seed=0)
LABELLED = TensorDataset(PUBLIC, LABELS[:200])


@pytest.mark.parametrize(
    ("name", "rounds"),
    [
        ("the server keeps the old model", 4),
        ("the weights sum to 2", 3),
        ("the update is subtracted", 5),
        ("heavy privacy noise", 4),
        ("statistics summed", 5),
        ("all start anew", 3),
        ("all keep their own model", 5),
        ("only BatchNorm's statistics move", 4),
        ("a rate 100 times too high", 3),
        ("all have the same rows and seed", 3),
        ("public inputs divided by 255", 8),
        ("public labels shifted", 7),
        ("inputs blank everywhere", 10),
    ],
)
def test_the_root_cause_is_named_once_and_no_client_is_blamed(name, rounds):
    result = run_app(SITES, FAULTS[name], rounds)
    (cause,) = FAULTS[name].causes
    last = result.history[-1]
    (alert,) = (alert for alert in result.alerts if alert.cause)
    assert (alert.kind, alert.client, alert.cause) == ("run-fault", None, cause)
    assert 1 <= len(alert.evidence) <= 3
    assert (last.health, list(last.run_faults)) == ("needs-attention", [cause])
    assert "the run is at fault" in last.skew_reason


@pytest.mark.parametrize("name", ["one starts anew", "a count of NaN", "a negative count"])
def test_one_clients_bug_is_that_clients_alone(name):
    result = run_app(SITES, FAULTS[name], 4)
    named = {(alert.client, alert.cause) for alert in result.alerts if alert.client or alert.cause}
    assert named == {(result.culprit, *FAULTS[name].causes)}


def test_one_client_at_its_own_last_model_is_told_so():
    result = run_app(SITES, FAULTS["one keeps its own model"], 6)
    (alert,) = (alert for alert in result.alerts if "own last model" in alert.message)
    assert (alert.client, alert.cause) == (result.culprit, "wrong-start")


@pytest.mark.parametrize("name", ["FedAdam", "Krum", "FedBN", "LoRA", "mild privacy noise"])
def test_a_sound_run_has_no_fault(name):
    assert not any(report.run_faults for report in run_app(SITES, SOUND[name], 9).history)


@pytest.mark.parametrize("seed", range(2))
def test_a_slow_start_under_skew_accuses_nobody(seed):
    consortium = Consortium("digits", 6, 1.0, adam=False, evaluates=True, seed=seed)
    assert not run_app(consortium, Variation(client=Client(pace=0.25, epochs=1)), 8).alerts


def test_clients_that_take_one_step_of_adam_do_not_seem_to_start_elsewhere():
    model = net()
    x = PUBLIC
    y = LABELS[:200]
    monitor = DriftMonitor(model, x, strict=True)
    for number in range(1, 7):
        start = weights(model)
        replies = {}
        for client in range(4):
            model.load_state_dict(start)
            model.zero_grad()
            torch.nn.functional.cross_entropy(model(x[client::4]), y[client::4]).backward()
            torch.optim.Adam(model.parameters(), 0.01).step()
            replies[f"c{client}"] = weights(model)
        model.load_state_dict(mean(replies.values()))
        assert observe(monitor, start, weights(model), replies, number).problems == ()


def test_a_slow_learner_is_neither_healthy_nor_at_fault():
    history = run_app(SITES, Variation(client=Client(pace=0.03)), 10).history
    assert {report.health for report in history} == {"cannot-tell"}
    assert "learned" in history[-1].health_reason


def test_a_run_that_learns_takes_no_further_pass(monkeypatch):
    passes = []
    embed = Embedder.embed
    monkeypatch.setattr(Embedder, "embed", lambda *given: passes.append(1) or embed(*given))
    counts = []
    for rounds in (3, 9):
        passes.clear()
        run_app(replace(SITES, alpha=None), Variation(), rounds)
        counts.append(len(passes))
    assert counts[1] - counts[0] == 6 * (SITES.sites + 1)


def play(monitor, rounds, aggregate, model, targets, loss):
    """Three clients that take real steps. `aggregate(round, start, mean)` is the server."""
    state = weights(model)
    for number in rounds:
        replies = {}
        for client, rows in enumerate(torch.randperm(200).chunk(3)):
            model.load_state_dict(state)
            optimizer = torch.optim.SGD(model.parameters(), 0.3)
            for _ in range(10):
                optimizer.zero_grad()
                loss(model(PUBLIC[rows]), targets[rows]).backward()
                optimizer.step()
            replies[f"c{client}"] = weights(model)
        start = state
        state = aggregate(number, state, mean(replies.values()))
        monitor.observe(number, state, replies, previous_weights=start)
    return monitor.history


def test_a_regression_model_is_checked_too_and_a_mended_fault_ends():
    model = net()
    targets = PUBLIC[:, 20:30]
    monitor = DriftMonitor(model, TensorDataset(PUBLIC, targets), strict=True)
    history = play(
        monitor,
        range(1, 12),
        lambda n, old, new: old if n < 6 else new,
        model,
        targets,
        nn.MSELoss(),
    )
    assert [r.round for r in history if r.run_faults == {"aggregation": 1}] == [3, 4, 5, 6]
    assert history[-1].health == "healthy"
    assert "no alerts" not in history[-1].health_reason


def test_an_aggregate_that_is_never_sent_out():
    model = net()
    monitor = DriftMonitor(model, PUBLIC, strict=True)
    first = weights(model)
    for number in range(1, 5):
        model.load_state_dict(first)
        play(monitor, [number], lambda n, old, new: new, model, LABELS, nn.CrossEntropyLoss())
    assert monitor.history[-1].run_faults == {"aggregation": 2}


@pytest.mark.parametrize("per_client", [True, False])
def test_the_fault_reaches_the_log_the_views_and_a_restored_monitor(per_client, capsys):
    model = net()
    options = {"per_client": per_client, "strict": True}
    monitor = DriftMonitor(model, LABELLED, log_dir="logs", **options)
    given = lambda n, old, new: old, model, LABELS, nn.CrossEntropyLoss()
    assert play(monitor, range(1, 5), *given) == read_log("logs")
    main(["show", "logs"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "Cause: aggregation, since round 1" in shown
    assert "Try plain FedAvg" in shown
    assert ("server step / mean update: 0 (a sound run has 1)" in shown) is per_client
    assert main(["check", "logs", "--json"]) == 3
    assert json.loads(capsys.readouterr().out)["run_faults"] == {"aggregation": 1}
    assert to_dataframe("logs")["run_faults"].iloc[-1] == "aggregation"
    restored = DriftMonitor(model, LABELLED, **options)
    restored.load_state_dict(json.loads(json.dumps(monitor.state_dict())))
    (report,) = play(restored, [5], *given)
    assert (report.run_faults, report.alerts) == ({"aggregation": 1}, ())


@pytest.mark.parametrize(("loss", "health"), [(2.3, "needs-attention"), (0.4, "healthy")])
def test_without_labels_the_clients_word_counts(loss, health):
    def report_loss(message, context, call_next):
        reply = call_next(message, context)
        reply.content["metrics"]["train_loss"] = loss
        return reply

    model = net()
    strategy = NMIStrategy(
        FedAvg(fraction_evaluate=0), DriftMonitor(model, PUBLIC, sensitivity=0.3)
    )
    strategy.start(grid_for(message_app(model, [report_loss])), ArrayRecord(model.state_dict()), 8)
    last = strategy.monitor.history[-1]
    assert (last.health, "not-learning" in last.run_faults) == (health, loss > 1)


def test_secure_aggregation_says_what_cannot_be_checked():
    model = net()
    strategy = LegacyNMIStrategy(LegacyFedAvg(fraction_evaluate=0), DriftMonitor(model, LABELLED))
    app = ClientApp(client_fn=legacy_client_fn(model), mods=[secaggplus_mod])
    run_workflow(strategy, app, fit_workflow=SecAggPlusWorkflow(3, 2))
    assert "wrong-start" in strategy.monitor.history[-1].unchecked


@pytest.mark.parametrize("labelled", [True, False])
def test_what_a_model_is_set_against_was_measured(labelled):
    targets = PUBLIC[:, 20:30] * 3
    start, end, clients = one_round(net())
    monitor = DriftMonitor(net(), (PUBLIC, targets) if labelled else PUBLIC, strict=True)
    for number in range(1, 5):
        metrics = {"c0": {"loss": 3 + number / 10}}
        report = monitor.observe(number, end, clients, previous_weights=start, metrics=metrics)
    of_the_mean = nn.functional.mse_loss(targets.mean(dim=0).expand_as(targets), targets)
    words = f"predicting the mean gives {of_the_mean:.3g}" if labelled else "at first it was 3.1"
    assert report.unjudged.endswith(words)
