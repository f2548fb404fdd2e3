import copy
import dataclasses
import gc
import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from flwr_nmi import DriftMonitor, NMIRepresentations, Status, cka, read_log
from tests.support import PUBLIC, net, observe, one_round, recipe


@pytest.fixture
def model():
    return net()


@pytest.fixture
def played(model):
    return one_round(model)


@pytest.mark.parametrize("reference", ["aggregated", "previous"])
@pytest.mark.parametrize("method", ["anchored", "kmeans"])
def test_scores_equal_the_metrics_applied_by_hand(model, played, reference, method):
    start, end, clients = played
    monitor = DriftMonitor(model, PUBLIC, reference=reference, clustering_method=method)
    report = observe(monitor, *played, num_examples={"c0": 1, "c1": 2, "c2": np.int64(7)})

    def embedding(state):
        model.load_state_dict(state)
        return model.body(PUBLIC)

    measure = NMIRepresentations(clustering_method=method)
    against = embedding(end if reference == "aggregated" else start)
    values = [measure.compute(against, embedding(state)) for state in clients.values()]
    assert [client.nmi for client in report.clients.values()] == pytest.approx(values)
    assert report.clients["c1"].cka == pytest.approx(
        cka(against, embedding(clients["c1"]), debiased=True), abs=1e-5
    )
    assert report.nmi == pytest.approx(np.mean(values))
    assert report.nmi_std == pytest.approx(np.std(values))
    assert report.nmi_weighted == pytest.approx(np.average(values, weights=[1, 2, 7]))
    other = embedding(start if reference == "aggregated" else end)
    assert report.global_nmi == pytest.approx(measure.compute(against, other))
    assert report.seconds > 0
    assert monitor.history == [report]


def measured(report):
    """Without the band and the skew, which set a client against the others."""
    return {name: replace(score, band=None, skew=None) for name, score in report.clients.items()}


def test_a_score_depends_on_neither_order_name_company_nor_earlier_rounds(model, played):
    start, end, clients = played
    monitor = DriftMonitor(model, PUBLIC)
    together = observe(monitor, *played)
    backwards = observe(monitor, start, end, dict(reversed(clients.items())), number=2)
    assert (measured(backwards), backwards.nmi) == (measured(together), together.nmi)
    alone = observe(DriftMonitor(model, PUBLIC), start, end, {"renamed": clients["c1"]})
    assert measured(alone)["renamed"] == measured(together)["c1"]


def test_what_needs_the_starting_model_is_none_without_it(model, played):
    report = DriftMonitor(model, PUBLIC).observe(1, *played[1:])
    assert report.global_nmi is report.nmi_weighted is report.clients["c0"].update_norm is None
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.nmi = 1


def test_a_caller_may_train_on_in_place(model, played):
    start, end, clients = played
    monitor = DriftMonitor(model, PUBLIC)
    monitor.observe(1, model.state_dict(), clients)
    model.load_state_dict(clients["c0"])
    expected = observe(DriftMonitor(model, PUBLIC), clients["c0"], end, {"c": start}).clients
    assert observe(monitor, model.state_dict(), end, {"c": start}, number=2).clients == expected


def test_recipes_for_layers_embed_fn_and_custom_loops(model, played):
    start, end, clients = played
    plain = observe(DriftMonitor(model, PUBLIC), *played)
    layered = observe(recipe("Several layers", model=model)["monitor"], *played)
    output = observe(DriftMonitor(model, PUBLIC, layer="output"), *played)
    assert layered.layers == {"body": plain.nmi, "output": output.nmi}
    assert observe(recipe("Your own embedding", model=model)["monitor"], *played).nmi == plain.nmi
    names = {"global_weights": end, "client_weights": clients["c0"], "start": start}
    assert recipe("Without Flower", model=model, **names)["report"].nmi == plain.clients["c0"].nmi


def test_every_and_max_clients_rotate_fairly(model, played):
    start, end, clients = played
    monitor = recipe("Very many clients", model=model)["monitor"]
    five = {f"site-{i}": clients["c0"] for i in range(5)}
    reports = [observe(monitor, start, end, five, number) for number in range(1, 11)]
    assert [report.round for report in monitor.history] == [1, 3, 5, 7, 9]
    assert (reports[1].status, reports[1].nmi) == (Status.SKIPPED, None)
    assert Counter(name for report in reports for name in report.clients) == dict.fromkeys(five, 2)


def test_only_a_few_payloads_are_alive_at_once_and_none_afterwards(model, played):
    start, end, clients = played
    alive = weakref.WeakSet()
    most = []

    class Lazy(Mapping):
        def __getitem__(self, name):
            state = copy.deepcopy(clients["c0"])
            alive.add(state["head.weight"].untyped_storage())
            most.append(len(alive))
            return state

        def __iter__(self):
            return (f"site-{i}" for i in range(60))

        def __len__(self):
            return 60

    assert observe(DriftMonitor(model, PUBLIC), start, end, Lazy()).counts == {"ok": 60}
    gc.collect()
    assert len(most) == 60
    assert max(most) <= 8
    assert not alive


@pytest.mark.parametrize(
    ("scored", "hidden"), [(3, set()), (2, {"nmi-std"}), (1, {"nmi-std", "nmi-mean"})]
)
def test_per_client_false_leaves_nothing_to_read_a_client_from(model, played, scored, hidden):
    start, end, clients = played
    sent = {f"secret-{name}": clients[name] for name in list(clients)[:scored]}
    sent["secret-broken"] = {"secret-key": torch.zeros(1)}
    values = [
        c.nmi for c in observe(DriftMonitor(model, PUBLIC), start, end, sent).clients.values()
    ]
    monitor = DriftMonitor(model, PUBLIC, per_client=False, log_dir="logs")
    report = observe(monitor, start, end, sent)
    observe(monitor, start, end, {"secret-broken": sent["secret-broken"]}, number=2)
    text = monitor.log_path.read_text() + repr(monitor.history) + repr(report.scalars())
    assert "secret" not in text
    assert not any(repr(value) in text for value in values if value)
    assert {"nmi-mean", "nmi-std", "nmi-min", "nmi-max"} & set(report.scalars()) == {
        "nmi-mean",
        "nmi-std",
    } - hidden
    assert read_log(monitor.log_path) == monitor.history


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "haed"}, 'layer "haed" is not a module of Sequential; closest: .*head'),
        ({"layer": 3}, "layer must be a module's name"),
        ({"layer": "body", "embed_fn": print}, "not both"),
        ({"embed_fn": lambda model, x: x.sum()}, "one row a sample"),
        ({"data": PUBLIC[:, :60]}, r"cannot take a batch.*float32\[2, 60\].*embed_fn"),
        ({"data": PUBLIC[:0]}, "data is empty"),
        ({"data": []}, "data is empty"),
        ({"data": PUBLIC[:9]}, "9 samples are too few for n_clusters=10"),
        ({"data": PUBLIC * torch.nan}, "data contains NaN"),
        ({"data": "images/"}, "cannot read data of type str"),
        ({"data": [object()] * 50}, "cannot read data"),
        ({"max_samples": 5}, "raise max_samples"),
        ({"model": net}, "torch.nn.Module instance"),
        ({"log_dir": "a-file/logs"}, "cannot write a log.*writable folder"),
        ({"n_clusters": 1}, "n_clusters must be"),
        ({"clustering_method": "dbscan"}, "clustering_method must be"),
        ({"updates": "deltas"}, "'weights' or 'delta'; got 'deltas'"),
        ({"thresholds": (0.2, 0.4, 0.6, 0.8)}, "four falling numbers"),
        ({"every": 0}, "every must be"),
        ({"sensitivity": -1}, "sensitivity must be"),
        ({"device": "cuda:99"}, "not available"),
        ({"callbacks": ["print"]}, "callbacks must be a function"),
        ({"calibration": print}, "Calibration"),
    ],
)
def test_a_wrong_set_up_fails_at_construction(model, options, message):
    Path("a-file").touch()
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        DriftMonitor(**{"model": model, "data": PUBLIC, "log_dir": "logs"} | options)
    assert not Path("logs").exists()
