"""Scoring must not write to a global generator, even for a moment."""

import random
import threading
import time

import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.pipeline import make_pipeline
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from flwr_nmi import Calibration, DriftMonitor
from flwr_nmi.runtime.random_state import PrivateGenerator
from tests.support import LABELS, PUBLIC, Custom, fit, net, observe, one_round, random_fingerprint

DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "randn": lambda x: torch.randn(x.shape),
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randint": lambda x: torch.randint(9, x.shape) + torch.randint(2, 9, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 9) + torch.randint_like(x, 2, 9),
    "randperm": lambda x: torch.randperm(len(x)),
    "dropout": nn.functional.dropout,
    "fused dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "bernoulli": torch.bernoulli,
    "poisson": torch.poisson,
    "multinomial": lambda x: torch.multinomial(x, 2),
    "gumbel": nn.functional.gumbel_softmax,
    "normal": lambda x: torch.distributions.Normal(x, 1).sample(),
    "beta": lambda x: torch.distributions.Beta(x + 1, x + 1).sample(),
    "gamma": lambda x: torch.distributions.Gamma(x + 1, 1).sample(),
    "rrelu": lambda x: nn.functional.rrelu(-x, training=True),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_every_kind_of_draw_comes_from_the_private_generator(draw):
    before = random_fingerprint()
    results = []
    for seed in (1, 1, 2):
        with PrivateGenerator(seed):
            results.append(draw(PUBLIC))
    assert random_fingerprint() == before
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


def build_and_load(model, weights):
    net()  # initialising a layer draws
    model.load_state_dict(weights)


@pytest.mark.parametrize(
    ("noisy", "options"),
    [
        (False, {}),
        (True, {}),
        (False, {"load_fn": build_and_load}),
        (False, {"clustering_method": make_pipeline(KMeans(10, n_init=1))}),
    ],
    ids=["plain", "draws in eval mode", "load_fn", "pipeline"],
)
def test_another_thread_never_repeats_a_number(noisy, options):
    model = Custom(lambda m, x: m.inner(nn.functional.dropout(x, 0.1, noisy)), inner=net())
    played = one_round(model)
    drawn = []
    stop = threading.Event()
    data = DataLoader(TensorDataset(PUBLIC), 32, shuffle=True)

    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def keep_drawing():
        while not stop.is_set():
            drawn.append(draw())
            time.sleep(0.0005)

    def seed():
        random.seed(7), np.random.seed(7), torch.manual_seed(7)

    seed()
    thread = threading.Thread(target=keep_drawing)
    thread.start()
    try:
        monitor = DriftMonitor(model, data, strict=True, **options)
        assert all(observe(monitor, *played, number).nmi for number in range(1, 5))
        assert monitor.score(played[1], played[0]).nmi
    finally:
        stop.set()
        thread.join()
    seed()
    assert drawn == [draw() for _ in drawn]


@pytest.mark.parametrize("draw", [lambda: np.random.rand(), lambda: random.gauss(0, 1)])
def test_a_model_that_cannot_be_made_repeatable_is_refused(draw):
    model = Custom(lambda m, x: m.inner(x + 0.01 * draw()), inner=net())
    with pytest.raises(ValueError, match=r"other outputs each time.*draw with torch"):
        DriftMonitor(model, PUBLIC)


def test_a_model_whose_draws_change_nothing_is_named(caplog):
    DriftMonitor(Custom(lambda m, x: m.inner(x + 0 * random.random()), inner=net()), PUBLIC)
    assert "seems to draw from a global random generator" in caplog.text


def test_no_generator_is_written_to_whenever_another_thread_draws():
    """The other thread draws just while the model, the data set or a callback runs."""
    drawn = []

    def draw_on_another_thread(*_):
        thread = threading.Thread(target=lambda: drawn.append((random.random(), np.random.rand())))
        thread.start()
        thread.join()

    class Rows(TensorDataset):
        def __getitem__(self, row):
            draw_on_another_thread()
            return super().__getitem__(row)

    def load(model, weights):
        draw_on_another_thread()
        model.load_state_dict(weights)

    model = Custom(lambda m, x: draw_on_another_thread() or m.inner(x), inner=net())
    played = one_round(model)
    options = {"callbacks": draw_on_another_thread, "load_fn": load}
    monitor = DriftMonitor(model, Rows(PUBLIC), strict=True, **options)
    assert all(observe(monitor, *played, number).nmi for number in (1, 2))
    assert len({number for pair in drawn for number in pair}) == 2 * len(drawn)


@pytest.mark.parametrize("misdeed", [np.random.rand, random.random])
def test_a_train_fn_that_would_change_the_apps_numbers_is_refused(misdeed):
    def train_fn(model, dataset):
        misdeed()
        fit(model, *dataset[:])

    calibration = Calibration(train_fn, TensorDataset(PUBLIC, LABELS[:200]))
    with pytest.raises(ValueError, match="would change the app's own random numbers"):
        DriftMonitor(net(), PUBLIC, calibration=calibration)


def test_what_a_data_sets_transform_draws_is_undone():
    class Augmented(TensorDataset):
        def __getitem__(self, row):
            return PUBLIC[row] * random.random() * np.random.rand() + torch.rand(64)

    model = net()
    before = random_fingerprint()
    DriftMonitor(model, Augmented(PUBLIC))
    assert random_fingerprint() == before
