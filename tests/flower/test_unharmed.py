"""With the monitor on and off, every built-in strategy must train to the same bytes."""

import copy
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import threadpoolctl
import torch
from flwr.client.mod import adaptiveclipping_mod as legacy_adaptive_mod
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import adaptiveclipping_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as current
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from flwr_nmi import Calibration, DriftMonitor, LegacyNMIStrategy, NMIStrategy, nmi_mod
from tests.flower.apps import legacy_client_fn, message_app, run_workflow, seed_all, start
from tests.support import LABELS, PUBLIC, fit, net, observe, one_round, random_fingerprint, weights

CLIENTS = 4
LABELLED = TensorDataset(PUBLIC, LABELS[:200])


def built_in(package):
    """Found by looking, so that a strategy which Flower adds is tested too."""
    names = (name for name in package.__all__ if name not in ("Strategy", "Result"))
    return [name for name in names if "Xgb" not in name]  # trees are not model weights


def build(package, name, model):
    options = {
        "strategy": package.FedAvg(),
        "noise_multiplier": 0.01,
        "clipping_norm": 0.1,
        "clip_norm": 0.1,
        "clipped_count_stddev": 1.0,
        "num_sampled_clients": CLIENTS,
        "client_learning_rate": 0.2,
        "proximal_mu": 0.1,
        "server_momentum": 0.5,
        "initial_parameters": ndarrays_to_parameters([t.numpy() for t in weights(model).values()]),
        "evaluate_fn": lambda *_: (1.0, {}),
    }
    kind = getattr(package, name)
    accepted = inspect.signature(kind).parameters
    extra = {"to_keep": 0} if kind is legacy.Bulyan else {}  # passed on to its Krum
    return kind(**{key: value for key, value in options.items() if key in accepted}, **extra)


def speak_android(message, context, call_next):
    """Android clients send bare float32 bytes."""
    android = legacy.FedAvgAndroid()
    record = "fitres.parameters"
    for array in message.content.array_records.get("fitins.parameters", {}).values():
        if array.stype == "numpy.nda":
            array.data = ndarrays_to_parameters([android.bytes_to_ndarray(array.data)]).tensors[0]
    reply = call_next(message, context)
    for array in reply.content.array_records.get(record, {}).values():
        array.data = array.numpy().tobytes()
    return reply


def monitor_for(model):
    return DriftMonitor(model, DataLoader(LABELLED, 64, shuffle=True), log_dir="logs", strict=True)


def assert_scored_as_sent(monitor, name):
    assert [report.counts for report in monitor.history] == [{"ok": CLIENTS}] * 2
    if "ClientSide" not in name:  # a norm above the clipping norm was taken before clipping
        assert min(client.update_norm for client in monitor.history[0].clients.values()) > 0.2


@pytest.mark.parametrize("name", built_in(current))
def test_message_api(name):
    model = net()
    outcomes = []
    app = message_app(model, [adaptiveclipping_mod] if "ClientSideAdaptive" in name else [])
    for monitored in (False, True):
        seed_all()
        strategy = build(current, name, model)
        if monitored:
            strategy = NMIStrategy(strategy, monitor_for(model))
        result = start(strategy, app, model.state_dict(), clients=CLIENTS)
        arrays = {key: array.data for key, array in result.arrays.items()}
        outcomes.append((arrays, result.evaluate_metrics_clientapp, random_fingerprint()))
    assert outcomes[0] == outcomes[1]
    assert_scored_as_sent(strategy.monitor, name)


@pytest.mark.parametrize("name", built_in(legacy))
def test_legacy_api(name):
    model = net()
    outcomes = []
    mods = {"ClientSideAdaptive": legacy_adaptive_mod, "Android": speak_android}
    app = ClientApp(legacy_client_fn(model), [mod for part, mod in mods.items() if part in name])
    for monitored in (False, True):
        seed_all()
        strategy = build(legacy, name, model)
        if monitored:
            strategy = LegacyNMIStrategy(strategy, monitor_for(model))
        history, arrays = run_workflow(strategy, app, clients=CLIENTS)
        outcomes.append((arrays, history.losses_distributed, random_fingerprint()))
    assert outcomes[0] == outcomes[1]
    assert_scored_as_sent(strategy.monitor, name)


def test_calibration_and_the_client_mod_draw_nothing():
    model = net(batch_norm=True)
    outcomes = []

    def train_fn(model, dataset):
        fit(model, *next(iter(DataLoader(dataset, 100, shuffle=True))))

    for monitored in (False, True):
        seed_all()
        strategy = current.FedAvg(fraction_train=0.7)
        mods = []
        if monitored:
            options = {"calibration": Calibration(train_fn, LABELLED), "strict": True}
            monitor = DriftMonitor(model, PUBLIC, **options)
            strategy = NMIStrategy(strategy, monitor)
            mods = [nmi_mod(DriftMonitor(model, PUBLIC))]
        result = start(strategy, message_app(model, mods), model.state_dict())
        outcomes.append(([array.data for array in result.arrays.values()], random_fingerprint()))
    assert outcomes[0] == outcomes[1]
    assert all(report.calibration_seconds for report in monitor.history)


@pytest.mark.parametrize("threads", [1, 3])
def test_the_callers_model_weights_and_threads_are_left_alone(threads):
    model = net(batch_norm=True)
    usual = torch.get_num_threads()
    played = one_round(model)
    before = copy.deepcopy((model.state_dict(), played))
    torch.set_num_threads(threads)
    try:
        pools = threadpoolctl.threadpool_info()
        observe(DriftMonitor(model, PUBLIC, clustering_method="kmeans"), *played)
        assert (torch.get_num_threads(), threadpoolctl.threadpool_info()) == (threads, pools)
    finally:
        torch.set_num_threads(usual)
    torch.testing.assert_close((model.state_dict(), played), before, rtol=0, atol=0)
    assert all(module.training and not module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("threads", [1, 3])
def test_a_thread_that_has_not_used_torch_gets_the_apps_count(threads):
    """In a simulation, the ServerApp runs on a thread of its own."""
    wide = nn.Sequential(nn.Linear(PUBLIC.shape[1], 9_000), nn.Tanh(), nn.Linear(9_000, 10))
    played = one_round(wide)
    monitor = DriftMonitor(wide, PUBLIC, strict=True)
    torch.set_num_threads(threads)
    with ThreadPoolExecutor(1) as server:
        server.submit(observe, monitor, *played).result()
        assert server.submit(torch.get_num_threads).result() == threads
