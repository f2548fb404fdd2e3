"""Each task's right values, its recipe, and a faulty client named in a real federation."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from flwr_nmi import DriftMonitor, Health
from tests.backend.cases import by_hand, chosen, gpt, nudged, scored, sharp, variation
from tests.support import IMAGES, LABELS, PUBLIC, mean, net, recipe, weights

pytestmark = pytest.mark.many_rounds

X = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))
PICTURES = IMAGES.reshape(-1, 1, 8, 8)


def segmenter(classes=3):
    return nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, classes, 1))


@pytest.mark.parametrize(
    ("model", "data", "task", "is_assumed"),
    [
        (sharp(), X, "classification", True),
        (sharp(), (X, torch.arange(200) * 3 % 4), "classification", False),
        (sharp(), (X, torch.eye(4).repeat(50, 1)), "classification", False),
        (sharp(1), (X, (X[:, 0] > 0).float()), "classification", False),
        (sharp(), (X, (X[:, :4] > 0).float()), "multilabel", False),
        (sharp(1), (X, X[:, 0]), "regression", False),
        (sharp(), {"x": X, "y": X[:, :4]}, "regression", False),
        (nn.Sequential(nn.Linear(64, 8), nn.Linear(8, 64)), PUBLIC, "regression", True),
        (segmenter(), PICTURES[:50], "segmentation", True),
        (segmenter(1), (PICTURES[:50], PICTURES[:50] > 0.5), "segmentation", False),
    ],
)
def test_the_task_is_inferred_and_a_mere_assumption_is_marked(model, data, task, is_assumed):
    settings = chosen(model, data)
    assert (settings["task"], settings["task_is_assumed"]) == (task, is_assumed)


def test_regression_counts_in_each_outputs_own_spread():
    model = sharp(2)
    model[2].weight.data[1] *= 1_000
    client = copy.deepcopy(model)
    client[2].bias.data += 3 * model(X).std(dim=0, correction=0)
    monitor = recipe("Other tasks", model=model, public_data=X, task="regression")["monitor"]
    assert monitor.score(weights(client), weights(model)).output_shift == pytest.approx(3 / (1 + 3))


def test_multilabel_sees_what_a_softmax_would_not():
    model = sharp()
    client = copy.deepcopy(model)
    client[2].bias.data += 2
    expected = (client(X).sigmoid() - model(X).sigmoid()).mean().item()
    assert scored(model, client, X, task="multilabel").output_shift == pytest.approx(expected)


@pytest.mark.parametrize(("rows", "tolerance"), [(100, 1e-5), (1_000, 0.005)])
def test_segmentation_compares_a_fixed_sample_of_pixels(rows, tolerance):
    model = segmenter()
    images = PICTURES[:rows]
    model[2].weight.data *= 20
    client = nudged(model)
    given = {"model": model, "public_data": images, "task": "segmentation"}
    monitor = recipe("Other tasks", **given)["monitor"]
    first, again = (monitor.score(weights(client), weights(model)) for _ in range(2))
    expected = variation(lambda m: m(images).movedim(1, -1).softmax(-1), model, client, tolerance)
    assert first.output_shift == again.output_shift == expected


class Graphs:
    def __init__(self, graphs):
        self.x = torch.cat(graphs)
        self.sizes = [len(graph) for graph in graphs]


class GraphNet(nn.Sequential):
    def pooled(self, x, sizes):
        return torch.stack([nodes.mean(dim=0) for nodes in self[1](self[0](x)).split(sizes)])

    def forward(self, x, sizes):
        return self[2](self.pooled(x, sizes))


def test_the_recipe_for_graphs():
    model = GraphNet(*sharp())
    graphs = [torch.randn(2 + i % 5, 8) for i in range(90)]
    client = nudged(model)
    whole = Graphs(graphs)
    loader = DataLoader(graphs, 16, collate_fn=Graphs)
    monitor = recipe("Graphs", model=model, public_loader=loader)["monitor"]
    score = monitor.score(weights(client), weights(model))
    assert score.cka == by_hand(lambda m: m.pooled(whole.x, whole.sizes), model, client)
    assert score.output_shift == variation(
        lambda m: m(whole.x, whole.sizes).softmax(1), model, client
    )


def test_the_recipe_for_sub_models():
    model = sharp()
    model[2].weight.data[:, 3:] *= 3  # the part left out dwarfs the part that is sent
    narrow = nn.Sequential(nn.Linear(8, 3), nn.ReLU(), nn.Linear(3, 4))
    for part, full in zip(narrow.parameters(), model.parameters(), strict=True):
        part.data = 1.05 * full.data[tuple(map(slice, part.shape))]
    monitor = recipe("Sub-models of several widths", model=model, public_data=X)["monitor"]
    expected = variation(lambda m: m(X).softmax(1), model, narrow)
    assert monitor.score(weights(narrow), weights(model)).output_shift == expected


def classes(output, y):
    return functional.cross_entropy(output, y)


def next_token(output, y):
    return classes(output.logits[:, :-1].mT, y[:, 1:])


def counting():
    """Texts that count upward, with tokens from 1 to 49."""
    ids = (torch.randint(49, (len(IMAGES), 1)) + torch.arange(8)) % 49 + 1
    return ids, ids


def lora_gpt():
    import peft

    model = gpt()
    (ids, _) = counting()
    train(model, ids, ids, next_token, steps=40)
    options = {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=4, **options))


def head_only():
    model = net()
    train(model, IMAGES[:200], LABELS[:200], classes, steps=20)
    model.body.requires_grad_(False)
    return model


def train(model, x, y, loss, steps=8):
    optimizer = torch.optim.Adam([p for p in model.train().parameters() if p.requires_grad], 0.01)
    for _ in range(steps):
        rows = torch.randint(len(x), (64,))
        optimizer.zero_grad()
        loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return weights(model)


BITS = (LABELS[:, None] >> torch.arange(4) & 1).float()
FEDERATIONS = {  # the model, its samples, its loss, the fault, and the monitor's options
    "classification": (net, lambda: (IMAGES, LABELS), classes, lambda y: 9 - y, {}),
    "head only": (head_only, lambda: (IMAGES, LABELS), classes, lambda y: 9 - y, {}),
    "no public data": (net, lambda: (IMAGES, LABELS), classes, lambda y: 9 - y, "No public data"),
    "multilabel": (
        lambda: nn.Sequential(nn.Linear(64, 24), nn.ReLU(), nn.Linear(24, 4)),
        lambda: (IMAGES, BITS),
        functional.binary_cross_entropy_with_logits,
        lambda y: 1 - y,
        {"task": "multilabel"},
    ),
    "regression": (
        lambda: nn.Sequential(nn.Linear(64, 24), nn.ReLU(), nn.Linear(24, 1)),
        lambda: (IMAGES, IMAGES[:, :32].sum(1, True) - IMAGES[:, 32:].sum(1, True)),
        functional.mse_loss,
        lambda y: y + 5,
        {"task": "regression"},
    ),
    "segmentation": (
        segmenter,
        lambda: (PICTURES, (2.9 * PICTURES[:, 0]).long()),
        classes,
        lambda y: y.roll(2, dims=-1),
        {},
    ),
    "language": (lora_gpt, counting, next_token, lambda y: 50 - y, {}),
}


CONFIRMED_BY_LABELS = ["classification", "multilabel", "regression", "segmentation"]


@pytest.mark.parametrize(
    ("name", "labelled"),
    [*((name, False) for name in FEDERATIONS), *((name, True) for name in CONFIRMED_BY_LABELS)],
)
def test_a_faulty_client_is_suspected_and_labels_confirm_it(name, labelled):
    build, samples, loss, spoil, options = FEDERATIONS[name]
    model = build()
    (x, y) = samples()
    if isinstance(options, str):
        monitor = recipe(options, model=model, public_data=x[:200], shape=(64,))["monitor"]
    else:
        monitor = DriftMonitor(model, (x[:200], y[:200]) if labelled else x[:200], **options)
    for number in range(1, 10):
        start = weights(model)
        sent = {}
        for client in range(5):
            rows = slice(200 + client, None, 5)
            labels = spoil(y[rows]) if client == 2 and number >= 8 else y[rows]
            sent[f"c{client}"] = train(copy.deepcopy(model), x[rows], labels, loss)
        model.load_state_dict(mean(sent.values()))
        monitor.observe(number, weights(model), sent, previous_weights=start)
    misses_a_class = any(weak.is_missed for weak in monitor.history[6].weak_classes)
    assert monitor.history[6].health is (Health.CANNOT_TELL if misses_a_class else Health.HEALTHY)
    assert all(score.output_shift > 0 for score in monitor.history[-1].clients.values())
    assert {problem.client for report in monitor.history for problem in report.problems} == {"c2"}
    assert not labelled or "c2" in monitor.history[-1].ongoing
