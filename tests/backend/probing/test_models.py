"""What is captured from real architectures, checked against the same thing done by hand."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from flwr_nmi import DriftMonitor, Status
from flwr_nmi.backend.probing.planning import ProbeOptions, plan_embedding
from flwr_nmi.backend.public_data.reading import read_public_data
from flwr_nmi.backend.running.passes import Embedder
from tests.support import PUBLIC, Custom, net, observe, one_round

CPU = torch.device("cpu")
PICTURES = PUBLIC.reshape(-1, 1, 8, 8)


def embed(model, data, *layers, batch_size=None):
    options = ProbeOptions(layers, batch_size=batch_size)
    plan = plan_embedding(model, read_public_data(data, None, 0), options, CPU)
    return Embedder(model, plan, CPU).embed({}).layers


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected.detach().float().numpy(), atol=1e-5)


def cnn():
    layers = nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(True), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Dropout(), nn.Linear(54, 10))


def test_default_is_the_input_of_the_last_linear_that_runs():
    head = nn.Linear(24, 10)
    unused = nn.Linear(24, 3)
    body = nn.Linear(64, 24)
    model = Custom(lambda m, x: m.head(input=m.body(x).relu()), head=head, body=body, aux=unused)
    assert DriftMonitor(model, PUBLIC).describe()["settings"]["layers"] == ["input of head"]
    assert_same(embed(model, PUBLIC)[0], body(PUBLIC).relu())


@pytest.mark.parametrize(
    ("model", "shape"),
    [(nn.Linear(64, 10), (64,)), (nn.Sequential(nn.Conv2d(1, 10, 8), nn.Flatten()), (1, 8, 8))],
)
def test_with_no_hidden_linear_the_output_is_watched(model, shape):
    monitor = DriftMonitor(model, PUBLIC.reshape(-1, *shape))
    assert monitor.describe()["settings"]["layers"] == ["output"]
    assert 0 < observe(monitor, *one_round(model, shape)).nmi < 1


def test_several_layers_feature_maps_and_an_in_place_relu_after_them():
    model = cnn()
    maps, flat, output = embed(model, PICTURES, "1", "4", "output")
    model.eval()
    assert_same(maps, model[:2](PICTURES).mean(dim=(2, 3)))
    assert_same(flat, model[:5](PICTURES))
    assert_same(output, model(PICTURES))
    assert maps.min() < 0


def test_with_no_outputs_to_read_a_layer_is_still_scored():
    model = net()
    monitor = DriftMonitor(model, PUBLIC, layer="body", task="embedding")
    assert observe(monitor, *one_round(model)).status is Status.OK


def test_a_model_that_calls_view_keeps_its_memory_format():
    conv = nn.Conv2d(1, 4, 3)
    head = nn.Linear(144, 10)
    model = Custom(lambda m, x: m.head(m.conv(x).view(-1, 144)), conv=conv, head=head)
    assert_same(embed(model, PICTURES)[0], conv(PICTURES).flatten(1))


def test_conv1d_maps_and_time_first_sequences_are_pooled_over_the_right_axis():
    rows = PUBLIC.reshape(-1, 8, 8)
    signal = nn.Sequential(nn.Conv1d(8, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(30, 2))
    assert_same(embed(signal, rows, "1")[0], signal[:2](rows).mean(dim=2))
    text = Custom(lambda m, x: m.rnn(x.transpose(0, 1))[0][-1], rnn=nn.LSTM(8, 5))
    expected = text.rnn(rows.transpose(0, 1))[0].mean(dim=0)
    assert_same(embed(text, rows, "rnn", batch_size=8)[0], expected)


@pytest.mark.parametrize("pack", [lambda y: (y.sum(), y, 0), lambda y: {"aux": -y, "logits": y}])
def test_tuple_and_dict_outputs(pack):
    model = Custom(lambda m, x: pack(m.inner(x)), inner=net())
    assert_same(embed(model, PUBLIC, "output")[0], model.inner(PUBLIC))


def test_hugging_face_tokens_are_pooled_under_the_mask_whatever_the_padding():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    model = BertForSequenceClassification(BertConfig(vocab_size=50, num_hidden_layers=1, **sizes))
    ids = torch.randint(50, (40, 6))
    expected = model.eval().bert(ids).last_hidden_state.mean(dim=1)

    def padded(part, extra):
        tensors = {"input_ids": part, "attention_mask": torch.ones_like(part)}
        batch = {key: nn.functional.pad(value, (0, extra)) for key, value in tensors.items()}
        return batch | {"labels": part[:, 0] % 2}

    tokens, logits = embed(
        model, iter([padded(ids[:20], 2), padded(ids[20:], 5)]), "bert", "output"
    )
    assert_same(tokens, expected)
    assert_same(logits, model(ids).logits)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(dtype):
    model = net()
    played = one_round(model)
    expected = observe(DriftMonitor(model, PUBLIC), *played).clients
    found = observe(DriftMonitor(model.to(dtype), PUBLIC), *played).clients
    assert [c.cka for c in found.values()] == pytest.approx(
        [c.cka for c in expected.values()], abs=0.01
    )


@pytest.mark.parametrize(
    "forward",
    [lambda m, x: m.inner(x.mul_(2)), lambda m, x: m.inner(nn.functional.dropout(x, 0.5))],
    ids=["changes its input", "is random in eval mode"],
)
def test_an_unruly_model_still_scores_one_against_itself(forward):
    model = Custom(forward, inner=net())
    state = model.state_dict()
    report = DriftMonitor(model, PUBLIC).observe(1, state, dict.fromkeys("abc", state))
    assert (report.nmi_min, report.clients["c"].cka) == (1, pytest.approx(1))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, lambda m: torch.compile(m, backend="eager"), torch.jit.script]
)
def test_wrapped_models(wrap):
    model = net()
    played = one_round(model)
    expected = observe(DriftMonitor(model, PUBLIC, layer="output"), *played).clients
    monitor = DriftMonitor(wrap(copy.deepcopy(model)), PUBLIC, layer="output")
    found = observe(monitor, *played).clients
    if wrap is torch.jit.script:  # its layers take no hooks
        expected = {name: replace(score, input_novelty=None) for name, score in expected.items()}
    assert found == expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_keeps_model_and_data_on_the_gpu_and_agrees_with_the_cpu():
    model = cnn()
    devices = set()
    played = one_round(model, (1, 8, 8))
    expected = observe(DriftMonitor(model, PICTURES), *played)
    model[0].register_forward_hook(lambda m, x, _: devices.update({x[0].device, m.weight.device}))
    monitor = DriftMonitor(model, PICTURES, device="cuda")
    generator = torch.cuda.get_rng_state()
    assert observe(monitor, *played).nmi == pytest.approx(expected.nmi, abs=0.01)
    assert {device.type for device in devices} == {"cuda"}
    assert torch.equal(torch.cuda.get_rng_state(), generator)


def test_a_masked_logit_is_no_fault():
    model = Custom(
        lambda m, x: m.inner(x).index_fill(1, torch.tensor([0]), -torch.inf), inner=net()
    )
    state = model.state_dict()
    client = observe(DriftMonitor(model, PUBLIC), state, state, {"c": state}).clients["c"]
    assert (client.nmi, client.output_shift) == (1, None)


@pytest.mark.parametrize("part", ["", "body"])
def test_a_compiled_forward_runs_the_copy(part):
    model = net(batch_norm=True)
    played = one_round(model)
    expected = observe(DriftMonitor(model, PUBLIC), *played).clients
    module = model.get_submodule(part)
    module.forward = torch.compile(module.forward, backend="eager")
    assert observe(DriftMonitor(model, PUBLIC), *played).clients == expected
    assert model.body[1].num_batches_tracked == 0


def test_a_forward_that_holds_the_callers_model_is_refused():
    model = net()
    model.forward = lambda x: model.head(model.body(x))
    with pytest.raises(ValueError, match="function that holds the original"):
        DriftMonitor(model, PUBLIC)
