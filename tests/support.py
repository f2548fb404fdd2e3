"""Small real models, data and training for the tests."""

import copy
import hashlib
import pickle
import random
import re
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

from benchmarks.validation import federation as study
from benchmarks.validation.federation import Setup
from flwr_nmi import DriftMonitor
from flwr_nmi.log.upgrade import with_listed_problems, with_missing_verdict
from flwr_nmi.records.reports import RunEnd, utc_now
from flwr_nmi.records.statuses import RunState
from flwr_nmi.records.verdict import RunTotals

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "tests" / "samples"
SAMPLE_LOG = SAMPLES / "format-1.jsonl"
FINISHED = RunEnd(RunState.FINISHED, utc_now())
IMAGES, LABELS = (torch.tensor(array) for array in load_digits(return_X_y=True))
IMAGES = IMAGES.float() / 16
PUBLIC = IMAGES[:200]


def net(batch_norm=False):
    middle = [nn.BatchNorm1d(24), nn.Dropout(0.1)] if batch_norm else []
    body = nn.Sequential(nn.Linear(64, 24), *middle, nn.ReLU())
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(24, 10)))


class Custom(nn.Module):
    def __init__(self, forward, **modules):
        super().__init__()
        self._forward = forward
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self._forward(self, x)


def shard(client, clients=3):
    """A few classes for each client."""
    rows = 200 + LABELS[200:500].argsort(stable=True).chunk(clients)[client]
    return IMAGES[rows], LABELS[rows]


def fit(model, x, y, steps=4, lr=0.2):
    optimizer = torch.optim.SGD([p for p in model.train().parameters() if p.requires_grad], lr)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def weights(model):
    return copy.deepcopy(model.state_dict())


def mean(states):
    states = list(states)
    return {key: sum(state[key] for state in states) / len(states) for key in states[0]}


def one_round(model, shape=(64,), clients=3):
    """The starting, the averaged and the clients' state dicts."""
    shards = {f"c{i}": shard(i, clients) for i in range(clients)}
    trained = {
        name: weights(fit(copy.deepcopy(model), x.reshape(-1, *shape), y))
        for name, (x, y) in shards.items()
    }
    return weights(model), mean(trained.values()), trained


def observe(monitor, start, end, clients, number=1, **options):
    return monitor.observe(number, end, clients, previous_weights=start, **options)


def random_fingerprint():
    """Bytes that change whenever a global generator is drawn from."""
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    of_torch = [state.numpy().tobytes() for state in (torch.get_rng_state(), *cuda)]
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False), of_torch))


def untimed(report):
    return replace(report, seconds=0.0, calibration_seconds=None)


def untimed_log(monitor):
    """The log's text without its timings, whose digits can match any figure that a test seeks."""
    return re.sub(r'(?<=seconds":)[\d.e+-]+', "0", monitor.log_path.read_text())


def snippet(page, heading):
    """The first Python block under a heading in the docs."""
    text = (ROOT / page).read_text().split(f"# {heading}\n")[1]
    return re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]


def recipe(heading, page="docs/recipes.md", **names):
    """Run a snippet from the docs, and return the names that it defined."""
    names.setdefault("public_data", PUBLIC)
    exec(snippet(page, heading), names)
    return names


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).digest()


class Federation(study.Federation):
    """Many tests share their first rounds, so a client's training is done once, then replayed."""

    _trained: ClassVar = {}

    def train(self, name, number, start, fault):
        key = self.setup, name, number, fault, digest([*start.values(), *self.data[name]])
        if key not in self._trained:
            self._trained[key] = super().train(name, number, start, fault)
        return {name: tensor.clone() for name, tensor in self._trained[key].items()}


def federate(
    setup, rounds, faults=lambda _: {}, labelled=False, name=lambda client, _: client, **options
):
    """Monitor one of the validation study's federations, as `Federation.run` does."""
    federation = Federation(setup)
    public = federation.public
    data = (public, federation.public_labels) if labelled else public
    monitor = DriftMonitor(federation.model, data, strict=True, **options)
    federation.run(monitor, rounds, faults, name)
    return monitor


def digits(alpha=None, trained=True, clients=8, sampled=None, **options):
    return Setup("digits", "mlp", alpha, trained, clients, sampled or clients, seed=0, **options)


def as_from_an_old_log(reports, alerts_on=True):
    """With the problems that their other fields list, and the verdict that follows from those."""
    rounds = []
    totals = RunTotals()
    for report in reports:
        report = with_listed_problems(report, rounds)
        rounds.append(report if report.health else with_missing_verdict(report, totals, alerts_on))
        totals = totals.after(report)
    return rounds


def is_within(old, new):
    """Whether all that `old` holds is in `new`, which may have gained fields."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def signals(scores):
    """Each client's own figures, without the band and the skew, which rest on its peers too."""
    return {name: replace(score, band=None, skew=None) for name, score in scores.items()}


def without_labels(score):
    """Its figures without those that the public labels change."""
    return replace(score, harm=None, band=None, skew=None)
