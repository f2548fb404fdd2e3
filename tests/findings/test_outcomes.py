"""Rare classes, a model that we hold only a part of, and checkpoints without clients."""

import copy

import pytest
import torch

from flwr_nmi import DriftMonitor, Health
from flwr_nmi.cli import main
from flwr_nmi.views.console import round_lines
from tests.support import LABELS, PUBLIC, fit, net, observe, one_round, recipe, weights

pytestmark = pytest.mark.many_rounds

Y = LABELS[: len(PUBLIC)]


def trained(labels=Y, batch_norm=False):
    return fit(net(batch_norm), PUBLIC, labels, steps=150, lr=0.5).eval()


def steady(model, data, send=lambda state: state, metrics=None, **options):
    """Five rounds in which the clients barely change a model."""
    monitor = DriftMonitor(model, data, strict=True, **options)
    start = weights(model)
    for number in range(1, 6):
        local = (fit(copy.deepcopy(model), PUBLIC[i::3], Y[i::3], 2, 0.05) for i in range(3))
        clients = dict(zip("abc", (send(weights(each)) for each in local), strict=True))
        observe(monitor, send(start), clients["a"], clients, number, metrics=metrics)
        start |= clients["a"]
        model.load_state_dict(start)
    return monitor.history[-1]


def test_a_class_that_is_never_found_is_named_with_what_it_is_taken_for(capsys):
    model = trained(torch.where(Y == 8, 3, Y))
    report = steady(model, (PUBLIC, Y), class_names=list("abcdefghij"), log_dir="logs")
    assert (report.accuracy > 0.85, report.health) == (True, Health.CANNOT_TELL)
    words = '"i" (0% of its 19 public samples found, mostly taken for "d")'
    assert words in report.health_reason
    main(["check", "logs"])
    assert f"Weakest classes: {words}" in capsys.readouterr().out


def test_a_class_with_few_public_samples_proves_nothing():
    rows = torch.cat([(Y != 8).nonzero(), (Y == 8).nonzero()[:4]]).flatten()
    report = steady(trained(torch.where(Y == 8, 3, Y)), (PUBLIC[rows], Y[rows]))
    assert (report.recall[8], report.health) == (0, Health.HEALTHY)


def test_views_lead_with_balanced_accuracy_where_classes_are_unbalanced(capsys):
    labels = (Y == 8).long()
    report = steady(trained(labels), (PUBLIC, labels), log_dir="logs")
    assert "Balanced accuracy" in round_lines(report)[0]
    main(["show", "logs"])
    assert "Model: public balanced accuracy" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kept", "layer"),
    [
        ("body.1.", "body.1"),
        ("running_", "body.1"),
        ("head.", "head"),
        ("body.", "body.0"),
        ("body.", None),
    ],
    ids=["FedBN", "parameters only", "FedPer", "LG-FedAvg", "a frozen body"],
)
def test_a_model_that_we_hold_a_part_of_is_not_judged_by_our_accuracy(kept, layer, capsys):
    def send(state):
        return {name: tensor for name, tensor in state.items() if kept not in name}

    model = trained(9 - Y if layer else Y, batch_norm=True)
    model.body.requires_grad_(layer is not None)
    metrics = {name: {"accuracy": 0.66} for name in "abc"}
    report = steady(model, (PUBLIC, Y), send, metrics, log_dir="logs")
    assert (report.damage, report.health) == (None, Health.HEALTHY)
    main(["check", "logs"])
    text = capsys.readouterr().out
    assert (text.index("Clients: accuracy 0.66") < text.index("Model:")) is bool(layer)
    assert (f'but the clients keep "{layer}" to themselves' in text) is bool(layer)
    assert ("not the clients' model" in round_lines(report)[0]) is bool(layer)


@pytest.mark.parametrize(("data", "health"), [((PUBLIC, Y), "healthy"), (PUBLIC, "cannot-tell")])
def test_checkpoints_without_clients_are_no_failed_rounds(data, health):
    model = trained()
    given = {"public_data": data, "checkpoints": [weights(fit(model, PUBLIC, Y)) for _ in range(4)]}
    report = recipe("Checkpoints alone", model=model, **given)["report"]
    assert (report.health, report.status.is_fault, report.alerts) == (health, False, ())
    assert 0 < report.global_nmi <= 1


@pytest.mark.parametrize("per_client", [True, False])
@pytest.mark.parametrize("trouble", ["damage", "broken client", "no aggregate"])
def test_whatever_needs_attention_raises_one_alert(trouble, per_client):
    model = trained()
    seen = []
    start, end, clients = one_round(model)
    monitor = DriftMonitor(model, (PUBLIC, Y), callbacks=seen.append, per_client=per_client)
    for number in range(1, 9):
        if number == 5 and trouble == "broken client":
            clients = clients | {"c3": {"other": torch.ones(1)}}
        elif number == 5:
            end = weights(trained(9 - Y)) if trouble == "damage" else None
        observe(monitor, start, end, clients, number)
    assert [report.scalars()["nmi-health"] for report in seen] == [1, 1, 0, 0, 2, 2, 2, 2]
    kind = "client-failed" if trouble == "broken client" else "run-fault"
    first, *explained = ((r.round, a.kind, a.cause) for r in seen for a in r.alerts)
    assert first == (5, kind, None)
    assert [cause for *_, cause in explained] == ["aggregation"] * (trouble == "damage")
