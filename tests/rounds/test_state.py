"""A monitor that was saved and restored goes on as one that never stopped."""

import json
import pickle
import re
from dataclasses import asdict, replace

import pytest
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.validation.faults import REPORTED
from benchmarks.validation.federation import Setup
from flwr_nmi import Calibration, DriftMonitor, Status
from tests.support import (
    IMAGES,
    PUBLIC,
    SAMPLES,
    Federation,
    digits,
    is_within,
    net,
    observe,
    one_round,
    untimed,
)


@pytest.fixture(scope="module")
def run():
    federation = Federation(Setup("digits", "mlp", 1.0, True, 6, 5, seed=0))
    steps = []
    for number in range(1, 12):
        start = steps[-1].end if steps else federation.initial
        faults = {"c1": REPORTED["label flip"]} if 6 <= number <= 8 else {}
        steps.append(federation.play(number, start, faults))
    return federation, steps


@pytest.mark.parametrize(
    "case", ["plain", "calibrated", "rotating", "previous", "withheld", "no start", "kmeans"]
)
def test_restored_before_every_round(run, case):
    federation, steps = run
    calibration = Calibration(federation.train_fn, federation.calibration_data, 2, 2, 4)
    options = {
        "calibrated": {"calibration": calibration},
        "rotating": {"max_clients": 3},
        "previous": {"reference": "previous"},
        "withheld": {"per_client": False},
        "kmeans": {"clustering_method": "kmeans", "n_clusters": 3},
    }.get(case, {})

    def new_monitor():
        return DriftMonitor(federation.model, federation.public, strict=True, **options)

    def play(monitor, step):
        start = None if case in ("no start", "kmeans") else step.start
        sizes = federation.sizes
        return observe(monitor, start, step.end, step.updates, step.number, num_examples=sizes)

    unbroken = new_monitor()
    saved = json.dumps(new_monitor().state_dict())
    for step in steps:
        restored = new_monitor()
        restored.load_state_dict(json.loads(saved))
        assert untimed(play(restored, step)) == untimed(play(unbroken, step))
        saved = json.dumps(restored.state_dict(), allow_nan=False)
    assert restored.state_dict() == unbroken.state_dict() == json.loads(saved)
    assert all(report.global_nmi is not None for report in unbroken.history[1:])
    assert case != "plain" or any(report.alerts for report in unbroken.history)


def test_the_state_holds_no_weights_and_shares_nothing_with_the_monitor():
    model = nn.Sequential(nn.Linear(64, 2_000), nn.ReLU(), nn.Linear(2_000, 10))
    monitor = DriftMonitor(model, PUBLIC)
    observe(monitor, *one_round(model))
    text = json.dumps(monitor.state_dict())
    monitor.state_dict()["state"]["behaviour"]["baselines"].clear()
    assert json.dumps(monitor.state_dict()) == text
    assert len(text) < model[0].weight.nbytes / 20


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": nn.Linear(64, 10)}, r"another model \(Sequential, not Linear\)"),
        ({"model": net(batch_norm=True)}, "other layers or shapes"),
        ({"data": IMAGES[200:400]}, "other public data"),
        ({"n_clusters": 5}, "n_clusters was 10 and is 5"),
        ({"layer": "output"}, "layers was"),
        ({"reference": "previous"}, "reference was 'aggregated'"),
    ],
)
def test_another_set_up_is_refused_with_the_cause(change, cause):
    saved = DriftMonitor(net(), PUBLIC).state_dict()
    with pytest.raises(ValueError, match=cause):
        DriftMonitor(**{"model": net(), "data": PUBLIC} | change).load_state_dict(saved)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda saved: net().state_dict(), "not a monitor's state"),
        (lambda saved: saved | {"version": 99}, "version 99"),
        (lambda saved: saved | {"settings": 1}, "damaged"),
        (lambda saved: saved | {"state": {}}, "missing required field `roster`"),
        (lambda s: s | {"state": s["state"] | {"turns": {"a": "x"}}}, "Expected `int`.*turns"),
    ],
)
def test_a_damaged_state_is_refused_and_costs_nothing(spoil, cause):
    monitor = DriftMonitor(net(), PUBLIC, every=2, sensitivity=2)
    monitor.load_state_dict(DriftMonitor(net(), PUBLIC).state_dict())
    observe(monitor, *one_round(net()))
    saved = monitor.state_dict()
    with pytest.raises(ValueError, match=cause):
        monitor.load_state_dict(spoil(saved))
    assert monitor.state_dict() == saved


def test_a_body_that_was_sent_only_before_the_restart_is_not_made_up():
    trained = net()
    start, end, clients = one_round(trained)
    head = lambda state: {k: v for k, v in state.items() if "head" in k}  # noqa: E731
    later = head(start), head(end), {name: head(state) for name, state in clients.items()}
    first = DriftMonitor(net(), PUBLIC, layer="output")
    observe(first, start, *later[1:])
    holding, lacking = (DriftMonitor(m, PUBLIC, layer="output") for m in (trained, net()))
    for monitor in (holding, lacking):
        monitor.load_state_dict(first.state_dict())
    assert observe(holding, *later, 2).clients == observe(first, *later, 2).clients
    report = observe(lacking, *later, 2)
    assert (report.status, report.nmi) == (Status.NOT_MEASURABLE, None)
    assert "before the monitor was restored" in report.reason


def test_score_leaves_no_trace():
    model = net()
    start, end, clients = one_round(model)
    reports = []
    for scores_in_between in (False, True):
        monitor = DriftMonitor(model, PUBLIC)
        monitor.observe(1, start, clients)
        saved = monitor.state_dict()
        if scores_in_between:
            assert monitor.score(clients["c0"], clients["c1"]).nmi < 1
        assert monitor.state_dict() == saved
        reports.append(untimed(monitor.observe(2, end, clients)))
    assert reports[0] == reports[1]
    assert 0 < reports[0].global_nmi < monitor.observe(3, end, clients).global_nmi == 1


def test_records_pickle_and_pass_through_asdict_to_json():
    report = observe(DriftMonitor(net(), PUBLIC, layer=["body", "output"]), *one_round(net()))
    assert pickle.loads(pickle.dumps(report)) == replace(report)
    assert json.loads(json.dumps(asdict(report)))["clients"]["c0"]["status"] == "ok"


@pytest.mark.parametrize(
    ("version", "problems"),
    [
        (1, {"c1"}),
        (2, {"c1", "c2", "c3"}),
        (3, {"c1", "c2", "c3"}),
        (4, {"c1"}),
        (5, {"c1"}),
        (6, {"c1"}),
    ],
)
def test_a_state_of_every_format_opens_whole(version, problems):
    federation = Federation(digits(clients=4))
    public = TensorDataset(federation.public[:100], federation.public_labels[:100])
    saved = json.loads((SAMPLES / f"state-{version}.json").read_text())
    monitor = DriftMonitor(federation.model, public)
    monitor.load_state_dict(saved)
    then = saved["state"]
    now = monitor.state_dict()["state"]
    assert is_within({part: then[part] for part in ("roster", "quarantined", "groups")}, now)
    old_peak = then["quality"]["peak"]["grade"]
    skill = old_peak["fair_skill" if version < 6 else "bias_corrected_skill"]
    assert now["quality"]["peak"]["grade"]["bias_corrected_skill"] == skill
    pooled = now["heterogeneity"]["evidence"]
    kept = then["skew"] if version < 4 else then["heterogeneity"]["evidence"]
    assert is_within(
        {"rounds": kept["rounds"], "clients": kept["clients"] | {"columns": {}}}, pooled
    )
    assert "offsets" in pooled["clients"]["columns"]
    assert now["quarantined"]
    before = monitor.record_missed(9, Status.NOT_MEASURABLE, "nothing came")
    assert {problem.client for problem in before.problems} == problems
    step = federation.play(10, federation.initial, {"c1": REPORTED["label flip"]})
    report = observe(monitor, step.start, step.end, step.updates, 10)
    assert report.ongoing["c1"] == before.ongoing["c1"] < 9
    assert (report.unjudged, report.skew_band is None) == (None, False)
    assert "c1" not in [alert.client for alert in report.alerts]


def test_a_state_survives_another_json_writer():
    monitor = DriftMonitor(net(), PUBLIC)
    observe(monitor, *one_round(net()))
    text = json.dumps(monitor.state_dict() | {"the app's own": 1}, sort_keys=True, indent=1)
    restored = DriftMonitor(net(), PUBLIC)
    restored.load_state_dict(json.loads(re.sub(r"(\d)\.0\b", r"\1", text)))
    assert restored.state_dict() == monitor.state_dict()
