import random

import pytest
import torch
from torch import nn

from flwr_nmi import DriftMonitor
from flwr_nmi.backend.speedups.quick_layers import linear
from tests.support import PUBLIC, Custom, observe, one_round

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def wide():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))


def in_use(monitor):
    return "linear layers" in monitor.describe()["settings"]["speedups"]


def test_any_shape_and_layout_gives_the_same_product():
    rng = random.Random(0)
    for _ in range(200):
        inputs, outputs = rng.choice([(1, 9000), (9000, 1), (97, 131), (256, 64)])
        rows = rng.choice([(), (0,), (1,), (130,), (3, 50), (2, 5, 14)])
        every = rng.choice([1, 2])
        x = torch.randn(*rows, inputs * every)[..., ::every]
        weight = rng.choice([torch.randn(outputs, inputs), torch.randn(inputs, outputs).T]) / inputs
        bias = rng.choice([None, torch.randn(outputs)])
        torch.testing.assert_close(linear(x, weight, bias), nn.functional.linear(x, weight, bias))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_the_precision_is_kept_and_nan_gets_through(dtype):
    x, weight = torch.ones(128, 128, dtype=dtype), torch.ones(128, 128, dtype=dtype)
    x[0, 0] = torch.nan
    torch.testing.assert_close(linear(x, weight, None), x @ weight, equal_nan=True)


def test_wide_layers_go_to_onednn_with_avx512_and_give_the_same_scores(monkeypatch):
    model, plain_linear, nmi = wide(), nn.functional.linear, {}
    trained = one_round(model)
    for speedups in (True, False):
        monitor, inputs = DriftMonitor(model, PUBLIC, speedups=speedups), []

        def spy(x, *rest, inputs=inputs):
            inputs.append(x)
            return plain_linear(x, *rest)

        monkeypatch.setattr(nn.functional, "linear", spy)
        nmi[speedups] = [score.nmi for score in observe(monitor, *trained).clients.values()]
        assert any(x.is_mkldnn for x in inputs) == in_use(monitor) == (speedups and HAS_AVX512)
    assert nmi[True] == pytest.approx(nmi[False], abs=1e-6)
    assert type(model[0]) is nn.Linear


def test_a_model_that_lowers_its_own_precision_is_scored_as_it_runs():
    def forward(m, x):
        with torch.autocast("cpu"):
            return m.layers(x).float()

    model = Custom(forward, layers=wide())
    trained = one_round(model)
    quick, plain = (
        observe(DriftMonitor(model, PUBLIC, speedups=s), *trained) for s in (True, False)
    )
    assert all(score.nmi is not None for score in plain.clients.values())
    assert quick.clients == plain.clients
