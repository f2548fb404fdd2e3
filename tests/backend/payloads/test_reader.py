"""Each kind of payload must score exactly as the full state dict that it stands for."""

import pytest
import torch
from flwr.app import ArrayRecord
from torch import nn

from flwr_nmi import DriftMonitor, Status
from flwr_nmi.backend.payloads.reader import WeightReader
from flwr_nmi.records.statuses import UnscorableError
from tests.support import PUBLIC, net, observe, one_round, recipe, signals, weights

KEYS = list(net(batch_norm=True).state_dict())
PARTS = {
    "everything": KEYS,
    "parameters": [key for key in KEYS if key.endswith(("weight", "bias"))],
    "no counters": [key for key in KEYS if "num_batches" not in key],
    "FedBN": [key for key in KEYS if not key.startswith("body.1.")],
    "body": [key for key in KEYS if key.startswith("body.")],
    "head": ["head.weight", "head.bias"],
}
FORMS = {
    "dict": lambda sent: sent,
    "reversed": lambda sent: dict(reversed(sent.items())),
    "list": lambda sent: [tensor.numpy() for tensor in sent.values()],
    "numbered": lambda sent: {str(i): tensor for i, tensor in enumerate(sent.values())},
    "ArrayRecord": ArrayRecord,
    "float64": lambda sent: {key: tensor.double() for key, tensor in sent.items()},
    "prefixed": lambda sent: {f"module._orig_mod.{key}": tensor for key, tensor in sent.items()},
    "relative": lambda sent: {key.removeprefix("head."): tensor for key, tensor in sent.items()},
}


def scores(model, start, end, clients, **options):
    report = observe(DriftMonitor(model, PUBLIC, layer="output", **options), start, end, clients)
    assert report.counts == {"ok": len(clients)}, report
    return report.clients


@pytest.mark.parametrize(
    ("part", "form"),
    [(part, form) for part in PARTS for form in ("dict", "list")]
    + [
        ("everything", form)
        for form in ("reversed", "numbered", "ArrayRecord", "float64", "prefixed")
    ]
    + [("head", "relative")],
)
def test_what_was_not_sent_comes_from_the_starting_model(part, form):
    start, end, clients = one_round(net(batch_norm=True))
    partial = {key: clients["c1"][key] for key in PARTS[part]}
    other_model = net(batch_norm=True)
    expected = scores(other_model, start, end, clients | {"c1": start | partial})["c1"]
    sent = clients | {"c1": FORMS[form](partial)}
    assert scores(other_model, start, end, sent)["c1"] == expected


def test_a_list_of_the_trainable_parameters():
    model = net()
    model.body[0].weight.requires_grad_(False)
    start, end, clients = one_round(model)
    sent = {name: list(state.values())[1:] for name, state in clients.items()}
    assert scores(model, start, end, sent) == scores(model, start, end, clients)


def test_a_body_sent_only_once_is_remembered():
    start, end, clients = one_round(net())
    head = lambda state: {key: state[key] for key in PARTS["head"]}  # noqa: E731
    sent = {name: head(state) for name, state in clients.items()}
    monitor = DriftMonitor(net(), PUBLIC, layer="output")
    first = observe(monitor, start, head(end), sent)
    second = observe(monitor, head(start), head(end), sent, number=2)
    assert signals(second.clients) == signals(first.clients)


@pytest.mark.parametrize("control_variates", [False, True])
@pytest.mark.parametrize("returns_mean_delta", [False, True])
def test_deltas(control_variates, returns_mean_delta):
    model = net()
    start, end, clients = one_round(model)

    def delta(state):
        extras = [torch.ones_like(tensor) for tensor in start.values() if control_variates]
        return [state[key] - start[key] for key in start] + extras

    monitor = recipe("Deltas", model=model)["monitor"]
    sent = {name: delta(state) for name, state in clients.items()}
    found = observe(monitor, start, delta(end) if returns_mean_delta else end, sent).clients
    for name, expected in observe(DriftMonitor(model, PUBLIC), start, end, clients).clients.items():
        assert found[name].nmi == pytest.approx(expected.nmi, abs=0.01)
        assert found[name].update_norm == pytest.approx(expected.update_norm, rel=1e-4)


def test_deltas_need_a_starting_model_and_are_not_mistaken_for_weights():
    model = net()
    start, end, clients = one_round(model)
    sent = {
        n: {key: (state[key] - start[key]) / 9 for key in start} for n, state in clients.items()
    }
    assert (
        "previous_weights"
        in DriftMonitor(model, PUBLIC, updates="delta").observe(1, end, sent).reason
    )
    report = observe(DriftMonitor(model, PUBLIC), start, end, sent)
    assert report.status is Status.INCOMPATIBLE
    assert 'updates="delta"' in report.reason


def test_tied_weights_count_once_under_either_name():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.Linear(64, 10))
    model[2].weight = model[0].weight
    start, end, clients = one_round(model)
    expected = scores(model, start, end, clients)
    for dropped in ("0.weight", "2.weight"):
        sent = {n: {k: v for k, v in state.items() if k != dropped} for n, state in clients.items()}
        assert scores(model, start, end, sent) == expected
    change = [(clients["c0"][key] - start[key]).flatten() for key, _ in model.named_parameters()]
    assert expected["c0"].update_norm == pytest.approx(float(torch.cat(change).norm()), rel=1e-5)


def test_load_fn_may_consume_its_payload_and_adopt_its_tensors():
    def set_weights(model, arrays):
        for parameter in model.parameters():
            parameter.data = torch.from_numpy(arrays.pop(0))

    model = net()
    start, end, clients = one_round(model)
    sent = {name: FORMS["list"](state) for name, state in clients.items()}
    found = scores(model, FORMS["list"](start), FORMS["list"](end), sent, load_fn=set_weights)
    assert found == scores(model, start, end, clients)
    assert len(sent["c0"]) == 4


def test_a_load_fn_that_loads_nothing_does_not_score_a_perfect_one():
    model = net()
    monitor = DriftMonitor(model, PUBLIC, load_fn=lambda m, _: m.load_state_dict({}, strict=False))
    report = observe(monitor, *one_round(model))
    assert (report.status, report.nmi) == (Status.INCOMPATIBLE, None)
    assert "loaded nothing" in report.reason


def test_an_ambiguous_payload_is_not_guessed_at():
    model = nn.Sequential(nn.Linear(64, 10), nn.Linear(10, 10), nn.Linear(10, 10))
    report = DriftMonitor(model, PUBLIC).observe(
        1, model.state_dict(), {"c": model[2].state_dict()}
    )
    assert 'both "1.weight" and "2.weight"' in report.clients["c"].reason


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.bool])
@pytest.mark.parametrize("updates", ["weights", "delta"])
def test_integer_codes_are_not_weights(dtype, updates):
    model = net()
    codes = {key: (99 * tensor).to(dtype) for key, tensor in model.state_dict().items()}
    score = DriftMonitor(model, PUBLIC, updates=updates).score(codes, model.state_dict())
    assert score.status is Status.INCOMPATIBLE
    assert "load_fn(model, weights) that decodes" in score.reason


@pytest.mark.parametrize(("part", "warnings"), [("parameters", 1), ("everything", 0)])
def test_statistics_that_are_never_sent_are_mentioned_once(part, warnings, caplog):
    model = net(batch_norm=True)
    start, end, clients = one_round(model)
    monitor = DriftMonitor(model, PUBLIC)

    def keep(state):
        return [state[name] for name in PARTS[part]]

    for number in (1, 2):
        observe(monitor, keep(start), keep(end), {"c": keep(clients["c0"])}, number)
    assert caplog.text.count("statistics are never sent") == warnings


def test_a_batch_norm_swapped_for_a_group_norm_is_named():
    model = net(batch_norm=True)
    private = net(batch_norm=True)
    private.body[1] = nn.GroupNorm(4, 24)
    as_opacus_sends = {f"_module.{key}": value for key, value in private.state_dict().items()}
    monitor = DriftMonitor(model, PUBLIC)
    for payload in (private.state_dict(), as_opacus_sends):
        assert "swapped it for a GroupNorm" in monitor.score(payload, model.state_dict()).reason
    other_way = DriftMonitor(private, PUBLIC).score(model.state_dict(), private.state_dict())
    assert "GroupNorm" in other_way.reason


def test_a_tensor_that_is_sent_unchanged_is_shared_and_still_counts_as_sent():
    model = net()
    reader = WeightReader(model, None, reads_deltas=False)
    payload = weights(model)
    payload["head.bias"] += 1
    base = reader.template
    kept = reader.read(payload, base).copy(base)
    assert kept.sent == payload.keys()
    assert [name for name, t in kept.tensors.items() if t is not base.tensors[name]] == [
        "head.bias"
    ]

    for tensor in payload.values():  # the app trains on in place
        tensor.zero_()
    assert torch.equal(kept.tensors["head.bias"], model.head.bias + 1)
    assert torch.equal(kept.tensors["head.weight"], model.head.weight)


def test_an_infinite_parameter_is_a_fault_even_if_the_monitors_own_model_holds_it():
    model = net()
    nn.init.constant_(model.head.bias, torch.inf)
    reader = WeightReader(model, None, reads_deltas=False)
    with pytest.raises(UnscorableError, match="holds NaN or infinity"):
        reader.read(weights(model), reader.template)
