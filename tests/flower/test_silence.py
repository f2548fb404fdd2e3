"""Clients that do not answer, nodes that come back, and rounds that never arrive."""

import pickle
from pathlib import Path

import pytest
from flwr.app import ArrayRecord, ConfigRecord, Error, Message
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import FitIns, ndarrays_to_parameters
from flwr.server import strategy as legacy_strategies
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.server.superlink.linkstate.utils import create_message_error_unavailable_res_message
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.serverapp import strategy as strategies
from flwr.serverapp.strategy import FedAvg

from flwr_nmi import (
    DriftMonitor,
    Health,
    LegacyNMIStrategy,
    NMIStrategy,
    client_name_mod,
    nmi_mod,
    read_log,
)
from flwr_nmi.demo.grid import LocalGrid
from flwr_nmi.flower.client_name import scalars_of
from flwr_nmi.flower.errors import failure, from_exception
from flwr_nmi.rounds.names import Presence, name_nodes
from flwr_nmi.rounds.state import scoring_fingerprint
from tests.flower.apps import legacy_client_fn, message_app, run_workflow, start
from tests.support import IMAGES, PUBLIC, net, untimed_log

pytestmark = pytest.mark.many_rounds


class Unreliable(LocalGrid):
    """`fates` maps nodes to "late", "offline" or an error's text."""

    def __init__(self, app, partitions):
        nodes = {node: {"partition-id": part, "clients": 4} for node, part in partitions.items()}
        super().__init__(app, nodes)
        self.fates = {}

    def send_and_receive(self, messages, *, timeout=None):
        replies = []
        for message in messages:
            message.metadata.__dict__["_message_id"] = f"to {message.metadata.dst_node_id}"
            fate = self.fates.get(message.metadata.dst_node_id)
            if fate == "offline":
                replies += [create_message_error_unavailable_res_message(message.metadata, "node")]
            elif fate is None:
                replies += super().send_and_receive([message])
            elif fate != "late":
                replies += [Message(Error(2, fate), reply_to=message)]
        return replies


def wrapped(api, model, **options):
    monitor = DriftMonitor(model, PUBLIC, strict=True, **options)
    if api == "legacy":
        # Without these, Flower asks a random client for them, which may be the one that fails.
        initial = ndarrays_to_parameters([t.numpy() for t in model.state_dict().values()])
        strategy = LegacyNMIStrategy(
            LegacyFedAvg(fraction_evaluate=0, initial_parameters=initial), monitor
        )
        return strategy, ClientApp(legacy_client_fn(model), [client_name_mod])
    return NMIStrategy(FedAvg(fraction_evaluate=0), monitor), message_app(model, [client_name_mod])


def play(strategy, grid, model, rounds=1):
    if isinstance(strategy, NMIStrategy):
        strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=rounds)
    else:
        arrays = [tensor.numpy() for tensor in model.state_dict().values()]
        strategy.initial_parameters = ndarrays_to_parameters(arrays)
        run_workflow(strategy, None, rounds=rounds, grid=grid)
    return strategy.monitor.history[-1]


FOUR = {10: 0, 11: 1, 12: 2, 13: 3}


@pytest.mark.parametrize("api", ["message", "legacy"])
@pytest.mark.parametrize(("fate", "words"), [("late", "timeout"), ("offline", "navailable")])
def test_a_silent_client_is_failed_under_its_own_name(api, fate, words):
    model = net()
    strategy, app = wrapped(api, model)
    grid = Unreliable(app, FOUR)
    play(strategy, grid, model)
    grid.fates = {10: fate, 12: fate}
    report = play(strategy, grid, model)
    assert (report.counts, report.health) == ({"ok": 2, "failed": 2}, Health.NEEDS_ATTENTION)
    assert all(words in report.clients[f"partition-{part}"].reason for part in (0, 2))


def test_a_legacy_exception_is_not_blamed_on_a_client_that_may_be_late(caplog):
    model = net()
    strategy, app = wrapped("legacy", model)
    grid = Unreliable(app, FOUR)
    grid.fates = {10: "late", 11: "the disk is on fire"}
    clients = play(strategy, grid, model).clients
    assert clients["10"] == clients["11"]
    assert "fire" not in clients["10"].reason
    assert "raised: the disk is on fire" in caplog.text


@pytest.mark.parametrize(
    ("text", "words", "logged"),
    [
        ("<class 'OSError'>:<'No space left\n'>", "OSError: No space left", "it raised OSError"),
        ("ValueError('row 7: Ann')", "ValueError('row 7: Ann')", "it raised ValueError"),
        ("Ann: born 1970", "Ann: born 1970", "an error reply"),
        (
            "<class 'a.b.Oops'>:<'Out of memory.\nTry less.\n\n'>",
            "Oops: Out of memory. Try less.",
            "it raised Oops",
        ),
        ("<class 'KeyError'>:<''>", "KeyError", "it raised KeyError"),
        (
            "<class 'R'>:<'Traceback (most recent call last):\n  f()\nOSError: a\nb\n'>",
            "OSError: a b",
            "it raised OSError",
        ),
        (" \n", "it gave no reason", "an error reply"),
    ],
)
def test_an_errors_words_are_for_the_console_and_its_type_for_the_log(text, words, logged):
    assert (failure(text).words, failure(text).score.reason) == (words, logged)


@pytest.mark.parametrize("api", ["message", "legacy"])
@pytest.mark.parametrize("per_client", [True, False])
def test_a_clients_words_reach_no_file(api, per_client, caplog):
    model = net()
    strategy, app = wrapped(api, model, log_dir="logs", resume=True, per_client=per_client)
    grid = Unreliable(app, FOUR)
    grid.fates = {11: "<class 'ValueError'>:<'bad row: Ann Other, 1970'>"}
    play(strategy, grid, model)
    files = "".join(path.read_text() for path in Path("logs").iterdir())
    assert "Ann Other" not in files
    assert ("it raised ValueError" in strategy.monitor.log_path.read_text()) is per_client
    ours = [record.getMessage() for record in caplog.records if record.name == "flwr.nmi"]
    assert any("ValueError: bad row: Ann Other" in line for line in ours) is per_client


@pytest.mark.parametrize("api", ["message", "legacy"])
@pytest.mark.parametrize("old_node", ["gone", "offline", "late"])
def test_a_restarted_node_is_the_same_client(api, old_node):
    model = net()
    strategy, app = wrapped(api, model)
    before = play(strategy, Unreliable(app, FOUR), model)
    nodes = {node: part for node, part in FOUR.items() if node != 10 or old_node != "gone"}
    grid = Unreliable(app, nodes | {99: 0})
    grid.fates = {10: old_node}
    for _ in range(2):
        report = play(strategy, grid, model)
        assert (list(report.clients), report.counts) == (list(before.clients), {"ok": 4})


def test_a_name_waits_for_a_holder_that_was_not_sampled_but_not_for_one_that_answers():
    roster = name_nodes({}, {"1": "a"}, Presence()).roster
    waiting = name_nodes(roster, {"2": "a"}, Presence({"1", "2"}))
    assert waiting.names == {"2": "a (2)"}
    assert name_nodes(waiting.roster, {"2": "a"}, Presence({"2"})).names == {"2": "a"}
    apart = name_nodes(waiting.roster, {"1": "a"}, Presence({"1", "2"})).roster
    assert name_nodes(apart, {"2": "a"}, Presence({"2"})).names == {"2": "a (2)"}


def test_a_secagg_round_that_halts_is_logged():
    model = net()
    strategy, _ = wrapped("legacy", model)
    app = ClientApp(legacy_client_fn(model, fails={0, 1}), [secaggplus_mod])
    run_workflow(strategy, app, rounds=2, fit_workflow=SecAggPlusWorkflow(3, 2, max_weight=200))
    reports = strategy.monitor.history
    assert [(r.round, r.status, len(r.clients)) for r in reports] == [
        (1, "failed", 3),
        (2, "failed", 3),
    ]
    assert "never reached aggregation" in reports[0].reason


def test_a_server_that_aggregates_by_itself_is_told_in_the_first_round(caplog):
    class Own(FedAvg):
        def start(self, grid, arrays, config):
            replies = grid.send_and_receive(self.configure_train(1, arrays, config, grid))
            arrays, _ = FedAvg.aggregate_train(self, 1, replies)
            self.configure_evaluate(1, arrays, config, grid)
            return caplog.text

    model = net()
    strategy = NMIStrategy(Own(), DriftMonitor(model, PUBLIC))
    said = strategy.start(
        Unreliable(message_app(model), FOUR), ArrayRecord(model.state_dict()), ConfigRecord()
    )
    assert "call monitor.observe where the app aggregates" in said
    assert strategy.monitor.history[0].health is Health.CANNOT_TELL


@pytest.mark.parametrize("api", ["message", "legacy"])
def test_a_wrapped_strategy_survives_pickling(api):
    model = net()
    strategy, app = wrapped(api, model, log_dir="logs")
    play(strategy, Unreliable(app, FOUR), model)
    copy = pickle.loads(pickle.dumps(strategy))
    expected = play(strategy, Unreliable(app, FOUR), model)
    assert play(copy, Unreliable(app, FOUR), model).nmi == pytest.approx(expected.nmi, abs=0.02)
    assert copy.monitor.log_path == strategy.monitor.log_path
    assert len(read_log(copy.monitor.log_path)) == 3


def run_with_one_self_scorer(model, its_monitor):
    scoring = nmi_mod(its_monitor)

    def on_one(message, context, call_next):
        is_it = context.node_config["partition-id"] == 0
        return scoring(message, context, call_next) if is_it else call_next(message, context)

    strategy, _ = wrapped("message", model)
    start(strategy, message_app(model, [client_name_mod, on_one]), model.state_dict(), 1)
    return strategy.monitor.history[0]


def test_one_self_scored_client_is_kept_apart():
    model = net()
    report = run_with_one_self_scorer(model, DriftMonitor(model, PUBLIC))
    assert (report.reference, report.self_scored) == ("aggregated", ("partition-0",))
    others = [report.clients[f"partition-{part}"].nmi for part in (1, 2)]
    assert report.nmi == pytest.approx(sum(others) / 2)


@pytest.mark.parametrize(
    "change", [{"data": IMAGES[200:400]}, {"n_clusters": 4}, {"layer": "body"}]
)
def test_a_score_from_another_set_up_is_incompatible(change):
    model = net()
    report = run_with_one_self_scorer(model, DriftMonitor(model, **{"data": PUBLIC} | change))
    assert report.clients["partition-0"].status == "incompatible"


def test_a_flood_of_layer_names_does_not_reach_the_log():
    model = net()
    config = {f"flwr-nmi.layer.{index}": 0.5 for index in range(5_000)}
    strategy, _ = wrapped("message", model, log_dir="logs")
    config["flwr-nmi.setup"] = scoring_fingerprint(strategy.monitor.describe())
    app = message_app(model, config=config | {"flwr-nmi.status": "ok", "flwr-nmi.nmi": 0.5})
    start(strategy, app, model.state_dict(), 1)
    assert strategy.monitor.history[0].counts == {"incompatible": 3}
    assert '"4999"' not in untimed_log(strategy.monitor)
    assert strategy.monitor.log_path.stat().st_size < 8_000


@pytest.mark.parametrize("api", ["message", "legacy"])
def test_one_offline_node_is_silence_in_both_apis(api):
    model = net()
    strategy, app = wrapped(api, model)
    grid = Unreliable(app, FOUR)
    grid.fates = {10: "offline"}
    report = play(strategy, grid, model)
    assert report.clients["10"].is_silent
    assert report.health is not Health.NEEDS_ATTENTION


def test_an_offline_node_is_told_through_the_older_servers_proxy_too():
    grid = Unreliable(None, FOUR)
    grid.fates = {10: "offline"}
    proxy = GridClientProxy(10, grid, 1)
    with pytest.raises(ValueError, match="contains an Error") as raised:
        proxy.fit(FitIns(ndarrays_to_parameters([]), {}), None, 1)
    assert from_exception(raised.value).score.is_silent


class UnreliableAtStages(Unreliable):
    """`stages` maps a stage of SecAgg+ to the fates that begin there."""

    def send_and_receive(self, messages, *, timeout=None):
        messages = list(messages)
        stage = scalars_of(messages[0].content).get("stage") if messages else None
        self.fates |= self.stages.get(stage, {})
        return super().send_and_receive(messages)


TRAINING = "collect_masked_vectors"
UNMASKING = "unmask"


@pytest.mark.parametrize(
    ("stages", "failed"),
    [
        ({TRAINING: {10: "fire"}}, {"10": "an error"}),
        ({TRAINING: {10: "fire", 11: "late"}}, {"10": "no reply", "11": "no reply"}),
        ({UNMASKING: {10: "offline"}}, {}),
        ({UNMASKING: {10: "fire"}}, {}),
        ({TRAINING: {11: "late"}, UNMASKING: {10: "fire"}}, {"11": "no reply"}),
    ],
)
def test_under_secure_aggregation_no_client_is_made_up_or_given_anothers_error(stages, failed):
    model = net()
    strategy, _ = wrapped("legacy", model)
    grid = UnreliableAtStages(ClientApp(legacy_client_fn(model), [secaggplus_mod]), FOUR | {14: 0})
    grid.stages = stages
    workflow = SecAggPlusWorkflow(5, 3, max_weight=200)
    run_workflow(strategy, None, rounds=1, fit_workflow=workflow, grid=grid)
    clients = strategy.monitor.history[0].clients
    assert list(clients) == ["10", "11", "12", "13", "14"]
    reasons = {name: score.reason for name, score in clients.items() if score.status == "failed"}
    assert {name: reason[:8] for name, reason in reasons.items()} == failed


@pytest.mark.parametrize("api", ["message", "legacy"])
def test_an_interrupted_round_is_not_said_to_have_bypassed_the_monitor(api, caplog):
    class Interrupted(Unreliable):
        def send_and_receive(self, messages, *, timeout=None):
            if strategy.monitor.history:
                raise KeyboardInterrupt
            return super().send_and_receive(messages)

    model = net()
    strategy, app = wrapped(api, model)
    with pytest.raises(KeyboardInterrupt):
        play(strategy, Interrupted(app, FOUR), model, rounds=2)
    play(strategy, Unreliable(app, FOUR), model)
    assert [report.status for report in strategy.monitor.history] == ["ok", "ok"]
    assert "without the monitor" not in caplog.text


@pytest.mark.parametrize("api", ["message", "legacy"])
def test_a_round_that_differential_privacy_skips_is_no_fault_of_the_run(api):
    model = net()
    plain, app = wrapped(api, model)
    package = legacy_strategies if api == "legacy" else strategies
    private = package.DifferentialPrivacyServerSideFixedClipping(plain.strategy, 0.01, 1.0, 4)
    strategy = type(plain)(private, plain.monitor)
    grid = Unreliable(app, FOUR)
    grid.fates = {10: "the disk is on fire"}
    report = play(strategy, grid, model)
    assert (report.status, report.counts) == ("not-measurable", {"ok": 3, "failed": 1})
    assert "differential privacy skips a round in which a client fails" in report.reason
    assert [(alert.kind, alert.client) for alert in report.alerts] == [("client-failed", "10")]


def test_an_unfinished_upload_is_silence_in_the_legacy_api():
    model = net()
    strategy, app = wrapped("legacy", model)
    grid = Unreliable(app, FOUR)
    grid.fates = {10: "Reply message objects are unavailable. The sender may not have completed"}
    assert play(strategy, grid, model).clients["10"].is_silent


def test_the_exception_in_which_flower_relays_an_error_is_not_taken_for_the_clients():
    relayed = ValueError(
        "Message contains an Error (reason: <class 'OSError'>:<'disk (full)'>). "
        "It originated during client-side execution of a message."
    )
    found = from_exception(relayed)
    assert (found.score.reason, found.words) == ("it raised OSError", "OSError: disk (full)")
