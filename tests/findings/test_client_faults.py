"""A few unequal clients, of which one may be wrong from its first round."""

import copy
import json

import pytest
import torch
from torch import nn

from benchmarks.validation.apps.app import Client, Variation, run_app
from benchmarks.validation.apps.run_faults import FAULTS
from benchmarks.validation.apps.site_faults import APPS, SITE_FAULTS
from benchmarks.validation.apps.sites import Consortium
from flwr_nmi import DriftMonitor, Quarantine
from tests.support import LABELS, PUBLIC, fit, mean, net, observe, weights


def run(fault, app="plain", clients=4, rounds=5, quarantine=None, alpha=None):
    variation = SITE_FAULTS[fault].within(APPS[app]) if fault else app
    consortium = Consortium("digits", clients, alpha, adam=True, evaluates=False, seed=0)
    return run_app(consortium, variation, rounds, quarantine)


@pytest.mark.parametrize(
    ("fault", "cause", "clients"),
    [
        ("labels shifted by one", None, 2),
        ("labels shifted by one", None, 5),
        ("its two commonest classes swapped", "relabelled", 5),
    ],
)
def test_wrong_labels_are_caught_with_no_past(fault, cause, clients):
    result = run(fault, clients=clients, rounds=4)
    (alert,) = (alert for alert in result.alerts if alert.client)
    assert (alert.client, alert.kind) == (result.culprit, "client-outlier")
    auc = alert.evidence[-1]
    assert (auc.is_limit, auc.value < auc.expected) == (False, True)
    assert (alert.cause, set(alert.classes)) == (cause, result.relabelled if cause else set())


def test_a_swap_that_the_model_has_taken_on_is_suspected_and_our_labels_are_not_blamed():
    result = run("its two commonest classes swapped", clients=2)
    assert (result.is_suspected, result.history[-1].run_faults) == (True, {})


def test_quarantine_acts_from_the_first_round_and_the_run_is_not_blamed():
    result = run("labels shifted by one", rounds=8, quarantine=Quarantine())
    assert {report.quarantined for report in result.history} == {(result.culprit,)}
    assert not any(report.run_faults for report in result.history)
    assert result.accuracy > 0.85


def test_no_client_is_blamed_for_two_classes_that_our_own_labels_swap():
    result = run(None, FAULTS["two public classes swapped"], clients=6, rounds=8)
    assert [(alert.client, alert.cause) for alert in result.alerts] == [(None, "public-data")]


@pytest.mark.parametrize("fault", ["labels shifted by one", "labels shuffled"])
def test_what_is_no_swap_names_no_pair(fault):
    alerts = run(fault, "pretrained, frozen", rounds=4).alerts
    assert {(alert.cause, alert.classes) for alert in alerts if alert.client} == {(None, ())}


@pytest.mark.parametrize(
    "name", ["FedAdam at a rate of 1", "a huge weight decay", "weights rounded to a tenth"]
)
def test_the_effects_of_a_bug_in_the_run_are_not_told_as_causes(name):
    consortium = Consortium("digits", 7, 0.3, adam=False, evaluates=False, seed=1)
    causes = {alert.cause for alert in run_app(consortium, FAULTS[name], 6).alerts}
    assert causes <= {None, *FAULTS[name].causes}


def test_batch_norm_statistics_show_inputs_on_another_scale():
    result = run("inputs times 255", "BatchNorm", quarantine=Quarantine())
    (alert,) = result.alerts
    assert (alert.client, alert.cause) == (result.culprit, "inputs")
    assert alert.evidence[0].value > 1_000 * alert.evidence[0].expected
    assert {report.quarantined for report in result.history} == {(result.culprit,)}
    assert result.accuracy > 0.85


def test_a_client_that_ruins_the_model_costs_most_of_its_accuracy():
    (alert, *_) = run("inputs times 255", "BatchNorm", rounds=1).alerts
    assert alert.cost > 0.5
    assert f"costs about {round(100 * alert.cost)} points" in alert.message


@pytest.mark.parametrize(
    "app",
    [Variation(specialist_joins=6), Variation(client=Client(has_small_last_batch=True))],
    ids=["a late specialist", "small last batches"],
)
def test_sound_clients_are_not_left_out(app):
    result = run(None, app, clients=6, rounds=12, quarantine=Quarantine())
    assert not any(report.quarantined for report in result.history)


@pytest.fixture(scope="module")
def one_is_wrong():
    """A trained model, its public data, and four replies."""
    torch.manual_seed(0)
    y = LABELS[:200]
    model = fit(net(), PUBLIC, y, steps=150, lr=0.5)
    labels = {"a": y, "b": y, "c": y, "wrong": 9 - y}
    clients = {
        name: weights(fit(copy.deepcopy(model), PUBLIC[i::2], each[i::2], steps=100))
        for i, (name, each) in enumerate(labels.items())
    }
    return model, y, clients


@pytest.mark.parametrize("was_ruined", [False, True])
def test_a_ruined_model_gives_no_cost(one_is_wrong, was_ruined):
    model, y, clients = one_is_wrong
    monitor = DriftMonitor(model, (PUBLIC, y))
    start = weights(model)
    ruined = clients["wrong"]
    observe(monitor, start, ruined if was_ruined else start, {})
    sizes = dict.fromkeys(clients, 1) | {"wrong": 1_000}
    report = observe(monitor, start, ruined, clients, 2, num_examples=sizes)
    (alert,) = (alert for alert in report.alerts if alert.client)
    assert "public-data" not in report.run_faults
    assert alert.cost is None if was_ruined else alert.cost > 0.5


def test_a_reply_that_the_strategy_dropped_has_no_cost(one_is_wrong):
    model, y, clients = one_is_wrong

    def cost(kept):
        end = mean(clients[name] for name in kept)
        (alert,) = observe(DriftMonitor(model, (PUBLIC, y)), weights(model), end, clients).alerts
        return alert.cost

    assert cost(clients) is not None
    assert cost("abc") is None


def test_the_state_does_not_grow_with_the_square_of_the_classes():
    model = nn.Sequential(nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 256))
    start = weights(model)
    monitor = DriftMonitor(model, PUBLIC, strict=True)

    def size(count):
        clients = {
            f"c{number}": {name: t + 0.05 * torch.randn_like(t) for name, t in start.items()}
            for number in range(count)
        }
        observe(monitor, start, mean(clients.values()), clients)
        return len(json.dumps(monitor.state_dict()))

    few = size(5)
    assert (size(25) - few) / 20 < 15_000
