"""Rounds that are scored while the clients work on the next."""

import pickle
import signal
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord
from flwr.clientapp import ClientApp
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp.strategy import FedAvg
from threadpoolctl import threadpool_info

from flwr_nmi import DriftMonitor, LegacyNMIStrategy, NMIStrategy, Quarantine, read_log
from flwr_nmi.backend.running.passes import Embedder
from flwr_nmi.flower.payload import from_record
from tests.flower.apps import grid_for, legacy_client_fn, message_app, run_workflow, seed_all, start
from tests.support import LABELS, PUBLIC, net, random_fingerprint, untimed


def run(api, background):
    """The final weights, the random state, and all that the monitor gave."""
    seed_all()
    model = net(batch_norm=True)
    heard = []

    def callback(report):
        heard.append((report.round, threading.current_thread()))

    options = {"callbacks": callback, "log_dir": f"logs-{background}", "strict": True}
    monitor = DriftMonitor(model, (PUBLIC, LABELS[:200]), **options)
    if api == "legacy":
        strategy = LegacyNMIStrategy(LegacyFedAvg(), monitor, background=background)
        _, weights = run_workflow(strategy, ClientApp(client_fn=legacy_client_fn(model)), 4)
        metrics = None
    else:
        strategy = NMIStrategy(FedAvg(), monitor, background=background)
        result = start(strategy, message_app(model), model.state_dict(), 4)
        weights = [array.data for array in result.arrays.values()]
        metrics = {number: dict(each) for number, each in result.train_metrics_clientapp.items()}
        assert "nmi-mean" in metrics[4]
    assert read_log(monitor.log_path) == monitor.history
    reports = [replace(untimed(r), end=r.end and r.end.state) for r in monitor.history]
    return weights, random_fingerprint(), reports, reports[-1].end, heard, metrics


@pytest.mark.parametrize("api", ["message", "legacy"])
def test_nothing_differs(api):
    assert run(api, background=True) == run(api, background=False)


@pytest.fixture
def held(monkeypatch):
    """Every pass waits until `go` is set, and notes the process's thread limits."""
    model = net()
    strategy = NMIStrategy(FedAvg(), DriftMonitor(model, PUBLIC, strict=True), background=True)
    go = threading.Event()
    began = threading.Event()
    limits = []
    embed = Embedder.embed

    def slow(*given):
        limits.append(blas_threads())
        began.set()
        assert go.wait(30)
        return embed(*given)

    def play(rounds, after_round):
        def evaluate(number, _):
            if number and began.wait(30):
                after_round(number)

        grid = grid_for(message_app(model))
        arrays = ArrayRecord(model.state_dict())
        strategy.start(grid, arrays, rounds, evaluate_fn=evaluate)

    monkeypatch.setattr(Embedder, "embed", slow)
    return SimpleNamespace(play=play, go=go, limits=limits, history=strategy.monitor.history)


def blas_threads():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


def test_the_run_goes_on_and_no_more_than_one_round_waits(held):
    recorded = []

    def after_round(number):
        recorded.append(len(held.history))
        held.go.set()

    held.play(3, after_round)
    assert recorded[0] == 0
    assert all(count >= number for number, count in enumerate(recorded))
    assert [(r.round, len(r.evaluations)) for r in held.history] == [(1, 3), (2, 3), (3, 3)]
    assert all(limits == blas_threads() for limits in held.limits)


def run_until_killed():
    def evaluate(number, _):
        if number == 3:
            signal.raise_signal(signal.SIGKILL)

    strategy = NMIStrategy(FedAvg(), DriftMonitor(net(), PUBLIC, log_dir="logs"), background=True)
    grid = grid_for(message_app(net()))
    arrays = ArrayRecord(net().state_dict())
    strategy.start(grid, arrays, 5, evaluate_fn=evaluate)


def test_a_kill_loses_at_most_the_round_in_hand(run_script):
    script = "from tests.flower.test_background import run_until_killed; run_until_killed()"
    assert run_script(script) == -signal.SIGKILL
    assert [report.round for report in read_log("logs")] in ([1, 2], [1, 2, 3])


@pytest.mark.parametrize(("error", "rounds"), [(RuntimeError, [1]), (KeyboardInterrupt, [])])
def test_an_error_waits_for_the_round_and_ctrl_c_does_not(held, error, rounds):
    def after_round(number):
        threading.Timer(0.2, held.go.set).start()
        raise error

    with pytest.raises(error):
        held.play(3, after_round)
    assert [report.round for report in held.history] == rounds
    assert all(report.has_died for report in held.history)


def test_what_needs_the_whole_process_stays_in_the_foreground(caplog):
    monitor = DriftMonitor(net(), PUBLIC, load_fn=lambda model, sent: model.load_state_dict(sent))
    strategy = NMIStrategy(FedAvg(), monitor, background=True)
    seen = []
    grid = grid_for(message_app(net()))
    arrays = ArrayRecord(net().state_dict())
    strategy.start(grid, arrays, 2, evaluate_fn=lambda *_: seen.append(len(monitor.history)))
    assert seen == [0, 1, 2]
    assert caplog.text.count("scored in the foreground, as load_fn") == 1


def test_quarantine_is_refused():
    with pytest.raises(ValueError, match="cannot be used with quarantine"):
        NMIStrategy(FedAvg(), DriftMonitor(net(), PUBLIC), Quarantine(), background=True)


def test_a_wrapper_pickles_with_a_round_in_hand():
    strategy = NMIStrategy(FedAvg(), DriftMonitor(net(), PUBLIC), background=True)
    rounds = []

    def checkpoint(*_):
        rounds.append(len(pickle.loads(pickle.dumps(strategy)).monitor.history))

    grid = grid_for(message_app(net()))
    arrays = ArrayRecord(net().state_dict())
    strategy.start(grid, arrays, 1, evaluate_fn=checkpoint)
    assert rounds == [0, 1]


@pytest.mark.parametrize("api", ["legacy", "a loop of the app's own"])
def test_where_nothing_would_wait_for_the_last_round_it_is_scored_at_once(api, caplog):
    model = net()
    heard = []
    monitor = DriftMonitor(model, PUBLIC, log_dir="logs", callbacks=heard.append)
    if api == "legacy":
        strategy = LegacyNMIStrategy(LegacyFedAvg(fraction_evaluate=0), monitor, background=True)
        run_workflow(strategy, ClientApp(client_fn=legacy_client_fn(model)), 1)
    else:
        strategy = NMIStrategy(FedAvg(), monitor, background=True)
        grid = grid_for(message_app(model))
        arrays = ArrayRecord(model.state_dict())
        messages = strategy.configure_train(1, arrays, ConfigRecord(), grid)
        strategy.aggregate_train(1, grid.send_and_receive(messages))
    assert (len(heard), len(read_log("logs"))) == (1, 1)
    assert not any("flwr-nmi" in thread.name for thread in threading.enumerate())
    assert caplog.text.count("scored in the foreground") == 1


def test_ctrl_c_while_waiting_leaves_no_round_running(held, request):
    # A shell ignores Ctrl-C for what it starts in the background.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def after_round(number):
        main = threading.main_thread().ident
        threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGINT)).start()
        threading.Timer(0.6, held.go.set).start()

    with pytest.raises(KeyboardInterrupt):
        held.play(1, after_round)
    assert (held.go.is_set(), held.history) == (True, [])


@pytest.mark.parametrize(
    "array",
    [np.arange(6.0).reshape(2, 3).T, np.array(7), np.zeros((0, 4), np.float16), np.ones(3, bool)],
)
def test_arrays_are_decoded_as_numpy_does_but_without_ast(array, monkeypatch):
    payload = from_record(ArrayRecord([array]))
    with monkeypatch.context() as patch:
        patch.delattr("ast.literal_eval")
        (decoded,) = payload.values()
    np.testing.assert_array_equal(decoded, array, strict=True)
