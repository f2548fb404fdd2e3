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

from flwr_nmi import DriftMonitor
from flwr_nmi.runtime.random_state import PrivateGenerator
from tests.support import PUBLIC, Custom, net, observe, one_round, random_fingerprint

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
    before, results = random_fingerprint(), []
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
    played, drawn, stop = one_round(model), [], threading.Event()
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
def test_a_model_that_draws_from_numpy_or_python_is_undone_with_a_warning(draw, caplog):
    model = Custom(lambda m, x: m.inner(x + 0.01 * draw()), inner=net())
    state, before = model.state_dict(), random_fingerprint()
    report = DriftMonitor(model, PUBLIC).observe(1, state, {"same": state})
    assert (report.nmi, random_fingerprint()) == (1, before)
    assert "other threads may repeat their numbers" in caplog.text
