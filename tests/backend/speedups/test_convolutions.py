import copy
import random
from functools import partial

import pytest
import torch
from torch import nn

from flwr_nmi import DriftMonitor
from flwr_nmi.backend.running.passes import tune
from flwr_nmi.backend.speedups import selection
from flwr_nmi.backend.speedups.quick_layers import quick_convolution, quick_pooling
from tests.support import PUBLIC, Custom


def assert_same_when_tuned(layer, images):
    tuned = copy.deepcopy(layer)
    tune(tuned, [quick_convolution, quick_pooling])
    with torch.no_grad():
        torch.testing.assert_close(tuned(images), layer(images), equal_nan=True)


def test_any_kernel_stride_and_padding_gives_the_same_small_map():
    rng = random.Random(0)
    for _ in range(300):
        kernel, stride = ([rng.randint(1, most) for _ in "hw"] for most in (5, 4))
        padding = [rng.randint(0, 3) for _ in "hw"]
        size = [max(k - 2 * p, 1) + rng.randint(0, 2) for k, p in zip(kernel, padding, strict=True)]
        conv = nn.Conv2d(3, 4, kernel, stride, padding, bias=rng.random() < 0.5)
        assert_same_when_tuned(conv, torch.randn(5, 3, *size))


def test_few_channels_give_the_same_map_at_any_size():
    rng = random.Random(0)
    for _ in range(300):
        kernel = [rng.randint(1, 5) for _ in "hw"]
        padding = [rng.randint(0, 3) for _ in "hw"]
        channels = (rng.randint(1, 3), rng.randint(1, 6))
        size = [rng.randint(5, 12) for _ in "hw"]
        conv = nn.Conv2d(*channels, kernel, padding=padding, bias=rng.random() < 0.5)
        assert_same_when_tuned(conv, torch.randn(5, channels[0], *size))


@pytest.mark.parametrize(("stride", "width"), [(1, 7), (2, 5), (4, 4), (4, 7)])
def test_a_narrow_image_of_one_channel_gives_the_same_map(stride, width):
    assert_same_when_tuned(nn.Conv2d(1, 4, 4, (1, stride)), torch.randn(5, 1, 24, width))


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "same"},
        {"padding": 1, "padding_mode": "reflect"},
        {"padding": 1, "groups": 2},
        {"padding": 2, "dilation": 2},
    ],
)
def test_other_convolutions_stay_as_they_are(options):
    assert_same_when_tuned(nn.Conv2d(4, 4, 3, **options), torch.randn(5, 4, 2, 2))


@pytest.mark.parametrize("size", [(2, 2), (4, 6), (5, 7), (3, 4)])
@pytest.mark.parametrize(
    "options", [{}, {"ceil_mode": True}, {"return_indices": True}, {"stride": 1}, {"padding": 1}]
)
def test_pooling_is_the_same_at_any_size_and_lets_nan_through(size, options):
    images = torch.randn(5, 3, *size)
    images[0, 0, 0, 0] = torch.nan
    assert_same_when_tuned(nn.MaxPool2d(2, **options), images)


@pytest.mark.parametrize(("channels", "side"), [(4, 2), (1, 4)])
def test_an_image_without_a_batch_axis_still_runs(channels, side):
    assert_same_when_tuned(nn.Conv2d(channels, 4, 3, padding=1), torch.randn(channels, side, side))


@pytest.mark.parametrize(
    ("flatten", "is_tuned"), [(torch.reshape, True), (torch.Tensor.view, False)]
)
def test_a_model_is_tuned_only_if_it_survives(flatten, is_tuned):
    model = Custom(
        lambda m, x: m.head(
            flatten(m.conv(m.pool(x.reshape(-1, 1, 8, 8).repeat(1, 4, 1, 1))).relu(), (-1, 32))
        ),
        pool=nn.MaxPool2d(2),
        conv=nn.Conv2d(4, 8, 3, 2, 1),
        head=nn.Linear(32, 10),
    )
    tunings = DriftMonitor(model, PUBLIC)._scorer.backend._plan.tunings
    assert (quick_pooling in tunings, quick_convolution in tunings) == (True, is_tuned)
    assert type(model.conv) is nn.Conv2d


@pytest.mark.parametrize("gate", [0.0, 1e-6])
def test_a_wrong_speed_up_is_found_behind_a_layer_that_starts_shut(gate, monkeypatch):
    class Wrong(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).flip(1)

    def forward(model, x):
        return model.head(model.norm(model.conv(x)).flatten(1) + model.skip(x.flatten(1)))

    parts = {"conv": nn.Conv2d(1, 8, 3, padding="valid"), "norm": nn.BatchNorm2d(8)}
    model = Custom(forward, skip=nn.Linear(64, 288), head=nn.Linear(288, 4), **parts)
    nn.init.constant_(model.norm.weight, gate)
    tuning = partial(selection._swap_layers, lambda layer: isinstance(layer, nn.Conv2d) and Wrong)
    monkeypatch.setitem(selection.OF_PASSES, "convolutions", tuning)
    monitor = DriftMonitor(model, PUBLIC.reshape(-1, 1, 8, 8))
    assert "convolutions" not in monitor.describe()["settings"]["speedups"]
