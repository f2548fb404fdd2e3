import runpy
from statistics import fmean

import pytest
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow

from flwr_nmi import DriftMonitor, LegacyNMIStrategy, Status, client_name_mod, nmi_mod, read_log
from tests.flower.apps import legacy_client_fn, run_workflow
from tests.support import PUBLIC, ROOT, net, recipe, signals


@pytest.fixture
def model():
    return net()


def run_securely(model, app):
    strategy = recipe("Legacy API", model=model)["strategy"]
    workflow = SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2, max_weight=200)
    history, _ = run_workflow(strategy, app, rounds=1, fit_workflow=workflow)
    assert read_log("runs/nmi") == strategy.monitor.history
    return history.metrics_distributed_fit, strategy.monitor.history[0]


def test_the_example_runs_in_flowers_legacy_server():
    runpy.run_path(str(ROOT / "examples" / "legacy.py"), run_name="__main__")
    assert [report.counts for report in read_log("runs/legacy")] == [{"ok": 4}] * 3


def test_history_gains_the_scores_and_the_app_never_sees_the_mods_keys(model):
    def average_everything(replies):
        return {key: fmean(metrics[key] for _, metrics in replies) for key in replies[0][1]}

    inner = FedAvg(fit_metrics_aggregation_fn=average_everything)
    strategy = LegacyNMIStrategy(inner, DriftMonitor(model, PUBLIC))
    mods = [client_name_mod, nmi_mod(DriftMonitor(model, PUBLIC))]
    history, _ = run_workflow(strategy, ClientApp(legacy_client_fn(model), mods))
    reports = strategy.monitor.history
    assert history.metrics_distributed_fit["nmi-mean"] == [(r.round, r.nmi) for r in reports]
    assert history.metrics_distributed_fit["loss"] == [(1, 1.0), (2, 1.0)]
    assert list(reports[0].clients) == ["partition-0", "partition-1", "partition-2"]


def test_an_anonymous_exception_is_put_down_to_the_missing_client(model):
    strategy = LegacyNMIStrategy(FedAvg(), DriftMonitor(model, PUBLIC))
    run_workflow(strategy, ClientApp(legacy_client_fn(model, fails={1})), rounds=1)
    report = strategy.monitor.history[0]
    assert report.counts == {"ok": 2, "failed": 1}
    assert report.clients[str(2**63 + 1)].reason == "it raised RuntimeError"


def test_under_secure_aggregation_the_server_says_that_it_is_blind(model):
    metrics, report = run_securely(model, ClientApp(legacy_client_fn(model), [secaggplus_mod]))
    assert (report.status, report.nmi) == (Status.NOT_MEASURABLE, None)
    assert "nmi_mod" in report.reason
    assert not metrics


def test_with_the_mod_the_scores_are_those_of_the_plain_weights(model):
    client_fn = legacy_client_fn(model)
    app = recipe("Secure aggregation", model=model, client_fn=client_fn)["app"]
    metrics, report = run_securely(model, app)
    plain = LegacyNMIStrategy(FedAvg(), DriftMonitor(model, PUBLIC, reference="previous"))
    run_workflow(plain, ClientApp(client_fn, [client_name_mod]), rounds=1)
    assert signals(report.clients) == signals(plain.monitor.history[0].clients)
    assert (report.reference, metrics["nmi-mean"]) == ("previous", [(1, report.nmi)])


def test_the_mod_in_the_wrong_place_says_so(model):
    mods = [nmi_mod(DriftMonitor(model, PUBLIC)), secaggplus_mod]
    _, report = run_securely(model, ClientApp(legacy_client_fn(model), mods))
    assert report.nmi is None
    assert "after secaggplus_mod" in report.reason
