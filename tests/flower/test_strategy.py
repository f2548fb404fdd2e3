import copy
import logging
import pickle

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp.strategy import FedAvg, FedMedian, Krum

from flwr_nmi import DriftMonitor, LegacyNMIStrategy, NMIStrategy, Status, client_name_mod, read_log
from tests.flower.apps import grid_for, message_app, start
from tests.support import PUBLIC, net, recipe

OF_THE_FEDERATION = {
    f"nmi-{key}" for key in ("band", "predictions", "mean", "std", "skew", "skew-band")
}


class Checkpointing(FedAvg):
    label = "mine"

    def start(self, grid, arrays, *, rounds):
        result = super().start(grid, arrays, rounds)
        self.checkpoint = pickle.dumps(self)
        return result, self.label

    def shout(self):
        return self.label.upper()


@pytest.fixture
def model():
    return net()


def test_scores_reach_the_result_the_console_and_the_log(model, caplog):
    names = recipe("Any strategy", model=model)
    monitor = names["monitor"]
    app = message_app(model, recipe("Client names")["app"]._mods)
    with caplog.at_level(logging.INFO, "flwr"):
        metrics = start(names["strategy"], app, model.state_dict()).train_metrics_clientapp[2]
    report = monitor.history[1]
    assert list(report.clients) == ["partition-0", "partition-1", "partition-2"]
    assert set(metrics) == OF_THE_FEDERATION | {"train_loss", "nmi-min", "nmi-max"}
    assert (metrics["nmi-mean"], metrics["nmi-band"]) == (report.nmi, report.band.level)
    assert report.clients["partition-0"].num_examples == 100
    for text in (
        "input of head",
        str(monitor.log_path),
        f"NMI round 2: heterogeneity {report.band}",
    ):
        assert text in caplog.text
    assert read_log("runs/nmi") == monitor.history


def test_per_client_false_shows_no_client(model, caplog):
    strategy = NMIStrategy(FedAvg(), DriftMonitor(model, PUBLIC, per_client=False))
    with caplog.at_level(logging.INFO, "flwr"):
        result = start(strategy, message_app(model, [client_name_mod]), model.state_dict())
    assert set(result.train_metrics_clientapp[1]) == OF_THE_FEDERATION | {"train_loss"}
    assert "partition" not in caplog.text
    assert "NMI round 2" in caplog.text


def test_a_subclass_keeps_its_start_attributes_and_methods(model):
    inner = Checkpointing()
    strategy = NMIStrategy(inner, DriftMonitor(model, PUBLIC, callbacks=lambda report: None))
    strategy.label = "changed"
    before = set(vars(inner))
    grid = grid_for(message_app(model))
    arrays = ArrayRecord(model.state_dict())
    result, label = strategy.start(grid, arrays, rounds=2)
    assert (label, strategy.shout()) == ("changed", "CHANGED")
    assert "nmi-mean" in result.train_metrics_clientapp[2]
    assert len(strategy.monitor.history) == 2
    assert set(vars(inner)) == before | {"label", "checkpoint"}
    assert b"flwr_nmi" not in inner.checkpoint
    assert pickle.loads(inner.checkpoint).aggregate_train(1, []) == (None, None)


def test_a_hand_written_loop_with_replies_from_a_generator(model):
    strategy = NMIStrategy(FedAvg(), DriftMonitor(model, PUBLIC))
    grid = grid_for(message_app(model))
    messages = strategy.configure_train(1, ArrayRecord(model.state_dict()), ConfigRecord(), grid)
    replies = grid.send_and_receive(messages)
    before = copy.deepcopy([reply.content for reply in replies])
    strategy.aggregate_train(1, iter(replies))
    assert [reply.content for reply in replies] == before
    assert set(strategy.monitor.history[0].clients) == {str(node) for node in grid.get_node_ids()}
    assert strategy.aggregate_train(2, [])[0] is None
    assert strategy.monitor.history[1].status is Status.FAILED


def test_the_inner_strategys_exception_passes_through(model):
    error = KeyError("mine")

    class Raising(FedAvg):
        def aggregate_train(self, server_round, replies):
            raise error

    inner = Raising()
    with pytest.raises(KeyError) as caught:
        start(
            NMIStrategy(inner, DriftMonitor(model, PUBLIC)), message_app(model), model.state_dict()
        )
    assert caught.value is error
    assert "aggregate_train" not in vars(inner)


def test_an_error_reply_keeps_the_clients_name(model):
    turns = []

    def send(state, client):
        turns.append(client)
        assert (client, turns.count(client)) != (1, 2), "the disk is on fire"
        return state

    strategy = NMIStrategy(FedMedian(), DriftMonitor(model, PUBLIC))
    start(strategy, message_app(model, [client_name_mod], send), model.state_dict())
    report = strategy.monitor.history[1]
    assert report.counts == {"ok": 2, "failed": 1}
    assert report.clients["partition-1"].reason == "it raised AssertionError"


def test_a_nan_client_poisons_fedavg_and_is_named(model):
    def send(state, client):
        return state | {"head.bias": torch.full([10], torch.nan)} if client == 2 else state

    strategy = NMIStrategy(FedAvg(), DriftMonitor(model, PUBLIC))
    result = start(strategy, message_app(model, [client_name_mod], send), model.state_dict(), 1)
    report = strategy.monitor.history[0]
    assert report.status is report.clients["partition-2"].status is Status.NON_FINITE
    assert set(result.train_metrics_clientapp[1]) == {"train_loss"}


def test_krums_chosen_client_scores_one(model):
    strategy = NMIStrategy(Krum(), DriftMonitor(model, PUBLIC))
    start(strategy, message_app(model), model.state_dict(), 1)
    assert strategy.monitor.history[0].nmi_min < strategy.monitor.history[0].nmi_max == 1


@pytest.mark.parametrize("name", ["clinic", "x" * 5_000, str(2**63 + 1)])
def test_clients_that_claim_one_name_stay_apart(model, name):
    strategy = NMIStrategy(FedAvg(), DriftMonitor(model, PUBLIC))
    start(strategy, message_app(model, config={"client-name": name}), model.state_dict())
    first, second = (list(report.clients) for report in strategy.monitor.history)
    assert first == second
    assert len(first) == 3
    assert all(found.startswith(name[:20]) and len(found) <= 64 for found in first)


def test_the_differential_privacy_recipe(model):
    names = recipe("Differential privacy", model=model)
    start(names["strategy"], message_app(model), model.state_dict())
    assert names["monitor"].history[1].counts == {"ok": 3}


@pytest.mark.parametrize(
    ("wrapper", "strategy", "message"),
    [
        (NMIStrategy, LegacyFedAvg(), "wrap it in LegacyNMIStrategy"),
        (LegacyNMIStrategy, FedAvg(), "wrap it in NMIStrategy"),
        (NMIStrategy, FedAvg, "instance"),
    ],
)
def test_the_wrong_kind_of_strategy(model, wrapper, strategy, message):
    with pytest.raises(TypeError, match=message):
        wrapper(strategy, DriftMonitor(model, PUBLIC))
