"""One federation, as a torch module, as a Keras model and as a function of shuffled arrays."""

import os

os.environ.setdefault("KERAS_BACKEND", "jax")

import copy

import keras
import numpy as np
import pytest
import torch
from torch import nn

from flwr_nmi import DriftMonitor, FunctionModel
from tests.support import IMAGES, LABELS, fit, mean, random_fingerprint, weights

layers = keras.layers


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden = layers.Dense(32)
        self.norm = layers.BatchNormalization(epsilon=1e-5)
        self.head = layers.Dense(10)

    def call(self, x):
        return self.head(keras.ops.relu(self.norm(self.hidden(x))))


def classifier(is_subclassed=False):
    module = nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))
    model = Subclassed()
    if not is_subclassed:
        body = [model.hidden, model.norm, layers.ReLU(), layers.Dropout(0.1), model.head]
        model = keras.Sequential(body)
    model(IMAGES[:2].numpy())
    return module, model, IMAGES, LABELS


def segmenter():
    module = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 1))
    hidden = layers.Conv2D(8, 3, padding="same", activation="relu")
    model = keras.Sequential([keras.Input((8, 8, 1)), hidden, layers.Conv2D(3, 1)])
    pictures = IMAGES[:800].reshape(-1, 1, 8, 8)
    return module, model, pictures, (2.9 * pictures[:, 0]).long()


def for_keras(state):
    """Keras has its outputs last, and no counter."""
    tensors = (tensor for tensor in state.values() if tensor.ndim)
    orders = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}
    return [tensor.permute(orders[tensor.ndim]).numpy() for tensor in tensors]


def play(module, x, y, fault):
    """Yield each round. Client c1 goes wrong in round 5."""
    start = weights(module)
    for number in range(1, 8):
        sent = {}
        for client in range(4):
            rows = slice(300 + client, None, 4)
            inputs = x[rows]
            labels = y[rows]
            rate = 0.3
            if client == 1 and number >= 5:
                inputs = 0 * inputs if fault == "blank" else inputs
                labels = labels.max() - labels if fault == "flip" else labels
                rate = 0 if fault == "stall" else rate
            module.load_state_dict(start)
            sent[f"c{client}"] = weights(fit(module, inputs, labels, steps=12, lr=rate))
        end = mean(sent.values())
        yield number, start, end, sent
        start = end


@pytest.mark.parametrize(
    ("build", "fault"),
    [
        (classifier, "flip"),
        (classifier, "stall"),
        (classifier, "blank"),
        (lambda: classifier(is_subclassed=True), "flip"),
        (segmenter, "flip"),
    ],
)
def test_the_accuracy_the_band_and_the_problems_are_the_same(build, fault):
    module, model, x, y = build()
    last = x.movedim(1, -1).numpy()[:300], y.numpy()[:300]
    names = list(module.state_dict())
    shuffled = [names[place] for place in np.random.default_rng(0).permutation(len(names))]
    own = copy.deepcopy(module).eval()

    def for_function(state):
        return [state[name].numpy() for name in shuffled]

    @torch.no_grad()
    def predict(arrays, inputs):
        own.load_state_dict(dict(zip(shuffled, map(torch.tensor, arrays), strict=True)))
        return own(torch.tensor(inputs).movedim(-1, 1)).movedim(1, -1).numpy()

    function = FunctionModel(predict, for_function(weights(module)))
    kept = model.get_weights()
    generators = random_fingerprint()
    monitors = {
        DriftMonitor(module, (x[:300], y[:300]), strict=True): dict,
        DriftMonitor(model, last, strict=True): for_keras,
        DriftMonitor(function, last, strict=True): for_function,
    }
    assert random_fingerprint() == generators
    for number, start, end, sent in play(module, x, y, fault):
        for monitor, convert in monitors.items():
            replies = {name: convert(state) for name, state in sent.items()}
            monitor.observe(number, convert(end), replies, previous_weights=convert(start))

    expected, *others = (monitor.history[-1] for monitor in monitors)
    assert "c1" in expected.ongoing
    for report in others:
        assert report.accuracy == pytest.approx(expected.accuracy, abs=0.004)
        assert report.figures == pytest.approx(expected.figures, abs=0.004)
        assert report.band == expected.band
        assert causes(report) == causes(expected)
    assert others[0].nmi == pytest.approx(expected.nmi, abs=0.02)
    assert all(map(np.array_equal, model.get_weights(), kept))


def causes(report):
    return {(problem.client, problem.cause) for problem in report.problems if problem.confirmed}


def test_a_model_that_is_not_built_is_refused():
    with pytest.raises(ValueError, match="no weights yet"):
        DriftMonitor(Subclassed(), IMAGES[:50])
