"""Faults that the replies or the model show outright, each named as what it is."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

from benchmarks.validation.apps.app import Client, Variation, run_app
from benchmarks.validation.apps.run_faults import FAULTS
from benchmarks.validation.apps.sites import Consortium
from flwr_nmi import DriftMonitor, FunctionModel
from flwr_nmi.findings.decline import Achievements, find_decline
from flwr_nmi.metrics.outputs import Grade
from flwr_nmi.tracker import Tracker
from tests.support import IMAGES, LABELS, PUBLIC, mean, net, observe, one_round, weights

SITES = Consortium("digits", sites=5, alpha=None, adam=False, evaluates=False, seed=0)
ZEROS = [np.zeros((10, 64)), np.zeros(10)]


def causes(history):
    return {(alert.client, alert.cause) for r in history for alert in r.alerts if alert.cause}


def linear_monitor():
    model = FunctionModel(lambda arrays, x: x @ arrays[0].T + arrays[1], ZEROS)
    return DriftMonitor(model, (PUBLIC.numpy(), LABELS[:200].numpy()), strict=True)


def test_a_client_that_starts_three_rounds_behind():
    result = run_app(SITES, FAULTS["one is three rounds behind"], 6)
    assert causes(result.history) == {(result.culprit, "wrong-start")}


def test_a_count_that_hands_one_client_the_aggregate():
    app = Variation(client=Client(count=lambda _: 10**9), at_one_site=True)
    result = run_app(SITES, app, 1)
    assert causes(result.history) == {(result.culprit, "example-count")}


def test_public_data_on_another_scale_while_its_loss_still_falls():
    clients = Client(data=lambda x, y, _: (255 * x, y), pace=0.01)
    result = run_app(SITES, Variation(client=clients), 8)
    assert causes(result.history) == {(None, "public-data")}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("warm_start", "found"), [(True, set()), (False, {(None, "wrong-start")})])
def test_a_fit_that_converges_is_sound_unless_it_throws_the_global_weights_away(warm_start, found):
    def fit(start, rows):
        model = LogisticRegression(warm_start=warm_start)
        model.coef_, model.intercept_ = (array.copy() for array in start)
        model.fit(IMAGES[rows].double().numpy(), LABELS[rows].numpy())
        return [model.coef_, model.intercept_]

    monitor = linear_monitor()
    start = ZEROS
    for number in range(1, 6):
        sent = {f"c{i}": fit(start, slice(200 + i, None, 4)) for i in range(4)}
        end = [np.mean(arrays, axis=0) for arrays in zip(*sent.values(), strict=True)]
        observe(monitor, start, end, sent, number)
        start = end
    assert causes(monitor.history) == found


def test_a_regression_that_slowly_blows_up_has_diverged():
    model = nn.Linear(64, 1)
    targets = LABELS.float()[:, None]
    monitor = DriftMonitor(model, (PUBLIC, targets[:200]), strict=True)

    def fit(start, rows):
        model.load_state_dict(start)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(IMAGES[rows]), targets[rows]).backward()
            optimizer.step()
        return weights(model)

    start = weights(model)
    for number in range(1, 8):
        sent = {f"c{i}": fit(start, slice(200 + i, None, 3)) for i in range(3)}
        observe(monitor, start, start := mean(sent.values()), sent, number)
    assert causes(monitor.history) == {(None, "diverged")}


def test_a_mismatch_that_all_clients_share_is_one_problem():
    sent = [np.ones((10, 64)), np.ones(7)]
    report = observe(linear_monitor(), ZEROS, sent, dict.fromkeys("abc", sent))
    (problem,) = report.problems
    assert problem.client is None
    assert '"1" has shape (7,), but the model has (10,)' in problem.message


@pytest.mark.parametrize(("later", "is_told"), [([0.8] * 5, True), ([0.8] * 4 + [0.97], False)])
def test_a_model_that_has_got_worse_and_stayed_so(later, is_told):
    memory = Achievements()
    tracker = Tracker()
    for number, r2 in enumerate([0.99] * 3 + later, start=1):
        found = find_decline(memory, Grade(None, 1 - r2, r2, r2), None, (), tracker, number)
        memory = found.memory
        tracker, _ = tracker.update(number, found.observations)
    said = "The model has been worse since round 4: its loss is 0.2, against 0.01 in round 1."
    assert [problem.message for problem in tracker.problems] == ([said] if is_told else [])


def test_no_client_is_failed_by_a_model_that_works_nowhere():
    model = net()
    monitor = DriftMonitor(model, PUBLIC)
    played = one_round(model)
    for number in range(1, 5):
        observe(monitor, *played, number)
        figures = {"c0": 0.01, "c1": 0.07, "c2": 0.08}
        monitor.record_evaluations(number, {n: {"accuracy": v} for n, v in figures.items()})
    assert not any(p.check == "evaluation" for r in monitor.history for p in r.problems)
