"""One rule for labels and axes, whatever the framework."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from flwr_nmi import DriftMonitor, FunctionModel
from tests.support import LABELS, PUBLIC, fit, net

Y = LABELS[: len(PUBLIC)]
MAPS = torch.randn(40, 3, 6, 6, generator=torch.Generator().manual_seed(0))
EYE = [np.eye(3, dtype="f4")]
NAMES = np.array(list("abcdefghij"))


def scored(model, data, sent=None, **options):
    sent = sent or model.state_dict()
    return DriftMonitor(model, data, strict=True, **options).observe(1, sent, {"a": sent})


def copying(channels):
    """A segmenter whose logits are its first input channels."""
    model = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.Conv2d(3, channels, 1, bias=False))
    for layer in model:
        layer.weight.data = torch.eye(3)[: layer.out_channels, :, None, None].clone()
    return model


@pytest.mark.parametrize(
    "data",
    [
        (PUBLIC, Y + 1),
        (PUBLIC, 10.0 * Y - 40),
        (PUBLIC, NAMES[Y]),
        list(zip(PUBLIC, NAMES[Y].tolist(), strict=True)),
        pd.DataFrame(PUBLIC.numpy()).assign(label=NAMES[Y]),
    ],
    ids=["from 1", "floats", "strings", "a dataset of strings", "a table of strings"],
)
def test_any_labels_match_the_outputs_in_sorted_order(data):
    model = fit(net(), PUBLIC, Y, steps=20)
    assert scored(model, data).recall == scored(model, (PUBLIC, Y)).recall


def test_strings_name_the_classes():
    monitor = DriftMonitor(net(), (PUBLIC, NAMES[Y]))
    assert monitor.describe()["settings"]["class_names"] == list(NAMES)


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (2 * Y.clamp(max=7), r"take 8 values \(0, 2, .* 14\), and the model has 10 classes"),
        (NAMES[Y.clamp(max=7)], "number the labels from 0 to 9"),
        (torch.ones(len(Y), 3), "have 3 values a sample, but the model gives 1 x 10"),
    ],
)
def test_labels_that_fit_no_reading_are_refused(labels, words):
    with pytest.raises(ValueError, match=words):
        DriftMonitor(net(), (PUBLIC, labels))


def test_no_accuracy_is_never_silent(caplog):
    assert scored(net(), (PUBLIC, 0 * Y)).accuracy is None
    assert "there is no accuracy" in caplog.text


@pytest.mark.parametrize(
    ("channels", "mask"),
    [
        (1, 255 * (MAPS[:, :1] > 0)),
        (1, (MAPS[:, :1] > 0).long().index_fill(2, torch.tensor([0]), 255)),
        (3, MAPS.argmax(1).index_fill(1, torch.tensor([0]), 255)),
        (3, 127 * MAPS.argmax(1)),
        (3, (MAPS > 0).float()),
    ],
    ids=["255 marks it", "255 is ignored", "among classes", "grey levels", "regions overlap"],
)
def test_a_perfect_segmenter_has_a_dice_of_one(channels, mask):
    assert scored(copying(channels), (MAPS, mask)).figures["dice"] == 1


def test_dice_leaves_the_background_out_behind_sigmoids_too():
    model = nn.Sequential(copying(2), nn.Sigmoid())
    mask = (MAPS[:, 1] > 0).long()  # the first channel, the background's, is only noise
    assert scored(model, (MAPS, mask)).figures["dice"] == 1


@pytest.mark.parametrize("axis", [1, -1])
def test_a_functions_class_axis_is_the_one_that_the_labels_lack(axis):
    x = MAPS.movedim(1, axis).numpy()
    model = FunctionModel(lambda w, x: np.moveaxis(np.moveaxis(x, axis, -1) @ w[0], -1, axis), EYE)
    assert scored(model, (x, x.argmax(axis)), EYE).figures["dice"] == 1


def test_where_either_axis_fits_it_must_be_named():
    x = MAPS[:, :, :3, :3].numpy()
    data = x, x.argmax(-1)
    with pytest.raises(ValueError, match="class_axis"):
        DriftMonitor(FunctionModel(lambda w, x: x @ w[0], EYE), data)
    model = FunctionModel(lambda w, x: x @ w[0], EYE, class_axis=-1)
    assert scored(model, data, EYE).figures["dice"] == 1
