import copy
import logging
from functools import cache

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import strategy as legacy
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.serverapp import strategy as strategies

from benchmarks import models
from benchmarks.validation.faults import REPORTED
from flwr_nmi import (
    ClientScore,
    DriftMonitor,
    LegacyNMIStrategy,
    NMIStrategy,
    Quarantine,
    Status,
    client_name_mod,
    read_log,
)
from flwr_nmi.backend.running.passes import Embedder
from flwr_nmi.findings import judging
from flwr_nmi.flower.limits import fewest_replies
from flwr_nmi.flower.payload import Payload
from flwr_nmi.records.reports import WITHHELD
from flwr_nmi.rounds.quarantine import select_left_out
from tests.flower.apps import grid_for, legacy_client_fn, run_workflow, seed_all
from tests.support import PUBLIC, Federation, digits, mean, net, one_round, recipe

CLIENTS = 8
FEDERATION = Federation(digits(clients=CLIENTS))
BAD = "partition-1"


def flips(first=5, last=1_000, clients=(1,)):
    return lambda client, number: "flip" if client in clients and first <= number <= last else None


@cache
def trained(client, number, start, is_flipped, epochs):
    """Most tests share their first rounds, which are so trained once."""
    model = copy.deepcopy(FEDERATION.model)
    (x, y) = FEDERATION.data[f"c{client}"]
    model.load_state_dict(Payload(dict(start)), strict=False)
    torch.manual_seed(100 * number + client)
    models.train(model, x, 9 - y if is_flipped else y, epochs, 16)
    return model.state_dict()


def app_with(fault):
    app = ClientApp(mods=[client_name_mod])

    @app.train()
    def train(message, context):
        client = context.node_config["partition-id"]
        number = message.content["config"]["server-round"]
        what = fault(client, number)
        arrays = message.content["arrays"]
        start = tuple((key, array.data) for key, array in arrays.items())
        state = trained(client, number, start, what == "flip", 8 if what == "epochs" else 2)
        state = {k: v * (torch.nan if what == "nan" else 1) for k, v in state.items()}
        state = {"other": torch.ones(3)} if what == "other" else state
        state |= {"control": torch.zeros(5)} if what == "more" else {}
        metrics = MetricRecord(
            {"num-examples": 0 if what == "empty" else FEDERATION.sizes[f"c{client}"]}
        )
        records = {"arrays": ArrayRecord(state), "metrics": metrics}
        return Message(RecordDict(records), reply_to=message)

    return app


class Listing(strategies.FedAvg):
    """Notes whose replies it is given."""

    def __init__(self):
        super().__init__(fraction_evaluate=0)
        self.missing = []

    def aggregate_train(self, server_round, replies):
        given = {reply.metadata.src_node_id - 2**63 for reply in replies}
        self.missing.append(sorted(set(range(CLIENTS)) - given))
        return super().aggregate_train(server_round, replies)


def run(fault, rounds, inner=None, share=0.5, start=None, **options):
    monitor = DriftMonitor(FEDERATION.model, FEDERATION.public, **{"strict": True} | options)
    strategy = NMIStrategy(inner or Listing(), monitor, quarantine=Quarantine(share))
    seed_all()
    arrays = start or ArrayRecord(FEDERATION.initial)
    return strategy, strategy.start(grid_for(app_with(fault), CLIENTS), arrays, num_rounds=rounds)


def plain(fault, rounds):
    seed_all()
    grid = grid_for(app_with(fault), CLIENTS)
    arrays = ArrayRecord(FEDERATION.initial)
    return Listing().start(grid, arrays, num_rounds=rounds)


def as_bytes(result):
    return [array.data for array in result.arrays.values()]


def test_a_harmful_client_is_left_out_from_the_round_it_is_caught_until_it_recovers(caplog):
    seen = []
    logging.getLogger("flwr").propagate = True
    strategy, result = run(flips(5, 7), 10, log_dir="logs", callbacks=seen.append)
    assert strategy.missing == [[]] * 4 + [[1]] * 4 + [[]] * 2
    assert [r.round for r in seen if r.quarantined == (BAD,)] == [5, 6, 7, 8]
    assert [(r.round, r.returned, r.recovered) for r in seen if r.returned] == [(9, (BAD,), (BAD,))]
    assert read_log("logs") == seen
    assert [m["nmi-quarantined"] for m in result.train_metrics_clientapp.values()][3:5] == [0, 1]
    assert f"left out of the aggregate: {BAD}" in caplog.text
    assert f"back in it: {BAD}" in caplog.text


@pytest.mark.parametrize("what", [None, "epochs"])
def test_with_nobody_harmful_the_weights_are_the_strategys_own(what):
    def fault(client, number):
        return what if client == 1 and number > 4 else None

    assert as_bytes(run(fault, 7)[1]) == as_bytes(plain(fault, 7))


@pytest.mark.parametrize("what", ["nan", "other"])
@pytest.mark.parametrize("options", [{}, {"every": 5}, {"max_clients": 1}, {"sensitivity": 0}])
def test_broken_weights_are_left_out_even_where_nothing_would_be_scored(what, options):
    strategy, result = run(lambda c, n: what if (c, n) == (2, 2) else None, 3, **options)
    assert strategy.missing == [[], [2], []]
    assert strategy.monitor.history[1].quarantined == ("partition-2",)
    assert all(np.isfinite(array).all() for array in result.arrays.to_numpy_ndarrays())


@pytest.mark.parametrize("options", [{"every": 3}, {"max_clients": 4}, {"per_client": False}])
def test_nobody_gets_back_in_unseen(options):
    strategy, _ = run(flips(7), 13, **options)
    first = strategy.missing.index([1])
    assert first < 10
    assert strategy.missing[first:] == [[1]] * (13 - first)
    named = options.get("per_client", True)
    assert strategy.monitor.history[-1].quarantined == (BAD if named else WITHHELD,)


def test_no_model_is_run_twice(monkeypatch):
    passes = []
    embed = Embedder.embed
    monitor = DriftMonitor(FEDERATION.model, FEDERATION.public)
    monkeypatch.setattr(Embedder, "embed", lambda *given: passes.append(1) or embed(*given))
    strategy = NMIStrategy(Listing(), monitor, Quarantine())
    strategy.start(grid_for(app_with(flips(5)), CLIENTS), ArrayRecord(FEDERATION.initial), 6)
    assert len(passes) == 1 + 6 * (CLIENTS + 1)


def test_the_worst_go_first_and_the_limit_is_told():
    choice = select_left_out({"a": 2.0, "b": 9.0, "c": 5.0}, list("abcdefghij"), 0.2, fewest=1)
    assert choice.left_out == ("b", "c")
    assert "1 harmful client stayed in" in choice.reason
    assert "max_share=0.2" in choice.reason
    assert select_left_out({"a": 1.0}, ["a"], 1.0, fewest=1).left_out == ()


def test_the_strategy_keeps_the_replies_that_it_needs():
    bulyan = strategies.Bulyan(fraction_evaluate=0, num_malicious_nodes=1)
    report = run(flips(5, clients=(1, 2)), 6, bulyan)[0].monitor.history[-1]
    assert (len(report.quarantined), report.status) == (1, "ok")
    assert "the strategy needs 7" in report.quarantine_reason


def test_a_strategy_that_gives_up_gets_every_reply():
    class Insisting(Listing):
        def aggregate_train(self, server_round, replies):
            return (
                super().aggregate_train(server_round, replies)
                if len(replies) == CLIENTS
                else (None, None)
            )

    strategy, result = run(flips(5), 5, Insisting())
    assert as_bytes(result) == as_bytes(plain(flips(5), 5))
    assert strategy.monitor.history[-1].quarantined == ()
    assert "could not aggregate" in strategy.monitor.history[-1].quarantine_reason


def test_when_the_monitor_fails_nobody_is_left_out(monkeypatch):
    judge = judging.judge_behaviour
    monkeypatch.setattr(
        judging,
        "judge_behaviour",
        lambda past, r, *a: 1 / 0 if r.round == 7 else judge(past, r, *a),
    )
    strategy, _ = run(flips(5), 8, strict=False)
    assert strategy.missing[4:] == [[1], [1], [], [1]]
    assert "monitor failed" in strategy.monitor.history[6].quarantine_reason


@pytest.mark.parametrize("keeps_state", [True, False])
def test_it_survives_a_restart(keeps_state):
    first, result = run(flips(5), 6, log_dir="logs", resume=True)
    path = first.monitor.log_path
    del first
    for state in path.parent.glob(".*state*") if not keeps_state else ():
        state.unlink()
    second, _ = run(flips(1), 2, start=result.arrays, log_dir="logs", resume=True)
    assert second.monitor.log_path == path
    assert second.missing == [[1], [1]]


@pytest.mark.parametrize(
    ("wrap", "inner"),
    [
        (NMIStrategy, strategies.DifferentialPrivacyServerSideFixedClipping(Listing(), 1, 1, 3)),
        (NMIStrategy, strategies.DifferentialPrivacyClientSideFixedClipping(Listing(), 1, 1, 3)),
        (
            LegacyNMIStrategy,
            legacy.DifferentialPrivacyServerSideFixedClipping(legacy.FedAvg(), 1, 1, 3),
        ),
    ],
)
def test_differential_privacy_is_refused(wrap, inner):
    with pytest.raises(ValueError, match="void its differential privacy"):
        wrap(inner, DriftMonitor(net(), PUBLIC), quarantine=Quarantine())


def legacy_run(model, app, **options):
    initial = ndarrays_to_parameters([t.numpy() for t in model.state_dict().values()])
    inner = legacy.FedAvg(fraction_evaluate=0, initial_parameters=initial)
    monitor = DriftMonitor(model, PUBLIC, strict=True)
    run_workflow(LegacyNMIStrategy(inner, monitor, Quarantine()), app, **options)
    return monitor.history


def test_secure_aggregation_is_refused_and_the_run_goes_on():
    model = net()
    app = ClientApp(client_fn=legacy_client_fn(model), mods=[secaggplus_mod])
    history = legacy_run(model, app, fit_workflow=SecAggPlusWorkflow(3, 2))
    assert ["secure aggregation" in report.quarantine_reason for report in history] == [True] * 2


def test_the_legacy_wrapper_leaves_a_client_out_too():
    def client_fn(context):
        local = copy.deepcopy(model)
        if context.node_config["partition-id"] == 1:
            local.register_forward_hook(lambda module, given, output: output * torch.nan)
        return legacy_client_fn(local)(context)

    model = net()
    history = legacy_run(model, ClientApp(client_fn=client_fn, mods=[client_name_mod]))
    assert [(report.status, report.quarantined) for report in history] == [("ok", (BAD,))] * 2


@pytest.mark.parametrize("share", [0, 1.5, "half", True, float("nan")])
def test_a_wrong_share_is_refused(share):
    with pytest.raises(ValueError, match="max_share"):
        Quarantine(share)


def test_the_only_holder_of_a_class_gets_back_in_once_it_is_repaired():
    federation = Federation(digits(trained=False, training="SGD, 3 epochs"))
    held = federation.data.items()
    nines = torch.cat([x[y == 9] for _, (x, y) in held])
    federation.data = {name: (x[y != 9], y[y != 9]) for name, (x, y) in held}
    x, y = federation.data["c1"]
    federation.data["c1"] = torch.cat([x, nines]), torch.cat([y, torch.full([len(nines)], 9)])
    sizes = {name: len(y) for name, (_, y) in federation.data.items()}
    monitor = DriftMonitor(federation.model, federation.public)
    state = federation.initial
    for number in range(1, 26):
        step = federation.play(
            number, state, {"c1": REPORTED["label flip"]} if 8 <= number <= 15 else {}
        )
        known = {"previous_weights": state, "num_examples": sizes}
        left_out, screening = monitor.screen(number, step.updates, Quarantine(), **known)
        kept = [name for name in step.updates if name not in left_out]
        state = models.average(
            [step.updates[name] for name in kept], [sizes[name] for name in kept]
        )
        monitor.observe(number, state, step.updates, screening=screening, **known)
    is_out = ["c1" in report.quarantined for report in monitor.history]
    assert all(is_out[7:15])
    assert not any(is_out[20:])


def test_the_docs_snippets():
    start, _, replies = one_round(model := net())
    names = recipe("Quarantine", "docs/quarantine.md", model=model, strategy=Listing())
    assert isinstance(names["strategy"], NMIStrategy)
    replies["c1"] = {key: value * torch.nan for key, value in start.items()}
    given = {"model": model, "start": start, "replies": replies, "average": mean}
    report = recipe("Without Flower", "docs/quarantine.md", **given)["report"]
    assert (report.status, report.quarantined) == ("ok", ("c1",))


@pytest.mark.parametrize("value", [lambda inner: inner, lambda _: "median"])
def test_an_attribute_named_strategy_need_not_be_a_wrapped_one(value):
    inner = Listing()
    inner.strategy = value(inner)
    strategy, _ = run(flips(5, 7), 5, inner)
    assert strategy.missing[-1] == [1]
    assert not hasattr(strategy, "no_such_option")


@pytest.mark.parametrize("what", ["more", "nan"])
@pytest.mark.parametrize("options", [{}, {"max_clients": 2}])
def test_nobody_is_left_out_when_no_reply_reads_as_sound(what, options):
    strategy, _ = run(lambda client, number: what, 2, **options)
    assert strategy.missing == [[], []]
    assert "no reply reads as sound" in strategy.monitor.history[0].quarantine_reason


def test_what_the_monitor_cannot_judge_stays_in():
    start, _, clients = one_round(model := net())
    unread = {name: state | {"control": torch.ones(1)} for name, state in clients.items()}
    monitor = DriftMonitor(model, PUBLIC)
    mostly_unread = unread | {"c0": clients["c0"]}
    assert monitor.screen(1, mostly_unread, Quarantine(), previous_weights=start)[0] == []
    other_setup = {"c3": ClientScore(Status.INCOMPATIBLE, "it has other public data")}
    known = {"previous_weights": start, "reported": other_setup}
    assert monitor.screen(1, clients, Quarantine(), **known)[0] == []


def test_a_reply_with_examples_is_always_kept():
    def fault(client, number):
        return None if number < 6 else "flip" if client == 1 else "empty"

    strategy, _ = run(fault, 6)
    assert strategy.missing == [[]] * 6
    assert "the others have no examples" in strategy.monitor.history[-1].quarantine_reason


def test_a_strategy_that_raises_without_a_client_gets_every_reply_whole():
    class Counting(strategies.FedMedian):  # it empties the replies that it is given
        def aggregate_train(self, server_round, replies):
            result = super().aggregate_train(server_round, replies)
            assert len(replies) == CLIENTS
            return result

    strategy, result = run(flips(5), 5, Counting(fraction_evaluate=0))
    assert "could not aggregate" in strategy.monitor.history[-1].quarantine_reason
    assert list(result.arrays) == list(FEDERATION.initial)


def test_nan_is_kept_from_multikrum_however_many_it_selects():
    krum = strategies.MultiKrum(fraction_evaluate=0, num_malicious_nodes=2, num_nodes_to_select=7)
    strategy, result = run(lambda client, number: "nan" if client < 2 else None, 1, krum)
    assert strategy.monitor.history[0].quarantined == ("partition-0", "partition-1")
    assert all(np.isfinite(array).all() for array in result.arrays.to_numpy_ndarrays())


@pytest.mark.parametrize(
    ("rate", "failures", "fewest"),
    [(0.8, 1, 4), (0.9, 1, 9), (0.5, 3, 3), (0.7, 2, 5), (0.5, 0, 1)],
)
def test_a_completion_rate_needs_just_as_many_as_flower_asks(rate, failures, fewest):
    strategy = legacy.FaultTolerantFedAvg(min_completion_rate_fit=rate)
    assert fewest_replies(strategy, failures) == fewest
