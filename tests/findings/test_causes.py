"""Real faults in real training, from the first alert to the last."""

import copy

import pytest
import torch

from benchmarks.models import average
from benchmarks.validation.faults import REPORTED, Fault
from flwr_nmi import DriftMonitor, Health, read_log
from tests.support import Federation, digits, federate

NAMES = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
SWAP = Fault("relabelled", lambda x, y, _: (x, torch.where(y == 3, 7, torch.where(y == 7, 3, y))))


def spoiled(fault, first=7, last=1_000):
    return lambda number: {"c1": fault} if first <= number <= last else {}


def alerts_of(monitor):
    return [alert for report in monitor.history for alert in report.alerts]


@pytest.mark.parametrize("fault", ["label flip", "label noise"])
@pytest.mark.parametrize("clients", [2, 6])
def test_real_faults_reach_the_callback_and_the_log(fault, clients):
    seen = []
    options = {"log_dir": "l", "callbacks": seen.append}
    monitor = federate(digits(clients=clients), 8, spoiled(REPORTED[fault]), **options)
    found = [alert for alert in alerts_of(monitor) if alert.kind == "client-changed"]
    assert {alert.client for alert in found} == {"c1"}
    assert found[0].message.startswith("c1 changed in round 7: ")
    assert read_log("l") == seen


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("blank inputs", "inputs"), ("stall", "stalled"), ("label flip", None), ("label noise", None)],
)
def test_a_cause_is_named_only_where_a_measurement_singles_it_out(fault, cause):
    monitor = federate(digits(), 9, spoiled(REPORTED[fault]))
    assert (alerts_of(monitor)[-1].client, alerts_of(monitor)[-1].cause) == ("c1", cause)


def test_a_flip_too_small_to_do_harm_is_only_suspected():
    last = federate(digits(clients=6), 8, spoiled(REPORTED["scaled label flip"])).history[-1]
    assert [(p.client, p.confirmed) for p in last.problems] == [("c1", False)]


def test_a_swap_is_told_with_its_classes_and_its_cost():
    monitor = federate(digits(clients=3), 8, spoiled(SWAP), labelled=True, class_names=NAMES)
    (alert,) = (alert for alert in alerts_of(monitor) if alert.client)
    assert set(alert.classes) == {(3, 7), (7, 3)}
    assert "Its model mixes up" in alert.message
    assert '"three"' in alert.message
    assert alert.message.endswith(("of accuracy.", "to speak of."))


def test_the_cost_is_the_accuracy_without_the_client_minus_that_with_it():
    setup = digits(1.0, clients=4)
    faults = spoiled(REPORTED["label flip"])
    federation = Federation(setup)
    state = federation.initial
    for number in range(1, 8):
        step = federation.play(number, state, faults(number))
        state = step.end

    def accuracy(names):
        sizes = [federation.sizes[name] for name in names]
        federation.model.load_state_dict(average([step.updates[name] for name in names], sizes))
        return (
            (federation.model(federation.public).argmax(1) == federation.public_labels)
            .float()
            .mean()
        )

    report = federate(setup, 7, faults, labelled=True).history[-1]
    (alert,) = report.alerts
    assert report.accuracy == pytest.approx(accuracy(step.updates).item())
    assert alert.cost == pytest.approx(
        accuracy({"c0", "c2", "c3"}).item() - report.accuracy, abs=1e-6
    )
    assert alerts_of(federate(setup, 7, faults))[0].cost is None


def test_a_repaired_client_is_cleared():
    history = federate(digits(), 13, spoiled(REPORTED["label flip"], last=9)).history
    assert [report.recovered for report in history if report.recovered] == [("c1",)]
    assert (history[8].open_alerts, history[-1].open_alerts) == (1, 0)
    assert history[-1].health is Health.HEALTHY


@pytest.mark.parametrize(("fault", "stays"), [("more epochs", False), ("label flip", True)])
def test_only_a_harmful_change_needs_attention(fault, stays):
    history = federate(digits(), 16, spoiled(REPORTED[fault])).history
    assert all(("c1" in report.ongoing) is stays for report in history[7:])


def test_without_labels_a_lasting_swap_is_never_called_harmless():
    history = federate(digits(), 20, spoiled(SWAP)).history
    assert all([p.client for p in report.problems] == ["c1"] for report in history[8:])


def test_a_client_is_judged_on_its_first_turn():
    flips = spoiled(REPORTED["label flip"], first=5)
    monitor = federate(digits(), 6, flips, name=lambda client, number: f"{client}@{number}")
    found = [(alert.client, alert.kind) for alert in alerts_of(monitor)]
    assert found == [(f"c1@{number}", "client-outlier") for number in (5, 6)]


def test_a_client_that_sent_nan_once_and_left_is_forgotten():
    federation = Federation(digits())
    monitor = DriftMonitor(federation.model, federation.public)
    state = federation.initial
    broken = {key: value * torch.nan for key, value in copy.deepcopy(state).items()}
    for number in range(1, 11):
        step = federation.play(number, state, {})
        sent = step.updates | ({"visitor": broken} if number == 3 else {})
        monitor.observe(number, step.end, sent, previous_weights=state)
        state = step.end
    troubled = [r.round for r in monitor.history if r.health is Health.NEEDS_ATTENTION]
    assert troubled == [3, 4, 5, 6, 7]


@pytest.mark.parametrize("names", ["abc", {"a", "b"}, {1: "one"}, NAMES[:9]])
def test_wrong_class_names_are_refused(names):
    federation = Federation(digits())
    with pytest.raises((TypeError, ValueError), match="class_names"):
        DriftMonitor(federation.model, federation.public, class_names=names)
