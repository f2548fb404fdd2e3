"""Finding the predictions, and the layer that feeds them."""

import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from flwr_nmi import DriftMonitor
from flwr_nmi.views.console import settings_lines
from tests.backend.cases import by_hand, chosen, nudged, scored, sharp, variation
from tests.support import Custom

X = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))


@dataclass
class Result:
    hidden: torch.Tensor
    scores: torch.Tensor


def branching(pack):
    """`pack(model, early, late, logits)` makes what the model returns."""

    def forward(model, x):
        early = model.first(x).relu()
        late = model.second(early).relu()
        return pack(model, early, late, 9 * model.head(late))

    layers = {"first": nn.Linear(8, 16), "second": nn.Linear(16, 16), "head": nn.Linear(16, 4)}
    return Custom(forward, **layers, side=nn.Linear(16, 4), project=nn.Linear(16, 12))


def late(model):
    return model.second(model.first(X).relu()).relu()


def shares(model):
    return (9 * model.head(late(model))).softmax(1)


PACKS = {
    "features first": lambda m, e, h, y: (h, y),
    "normalised features last": lambda m, e, h, y: [y, nn.functional.normalize(h)],
    "unusual keys": lambda m, e, h, y: {"z": h, "cls": y, "loss": y.sum()},
    "nested": lambda m, e, h, y: ([e, h], {"inner": y}),
    "dataclass": lambda m, e, h, y: Result(h, y),
    "an earlier head, run last": lambda m, e, h, y: (m.side(e), y),
    "an unused head, run last": lambda m, e, h, y: (m.side(h), y)[1],
    "with its softmax": lambda m, e, h, y: (y.softmax(1), y),
    "softmax": lambda m, e, h, y: y.softmax(1),
    "log-softmax": lambda m, e, h, y: y.log_softmax(1),
    "softmax by hand": lambda m, e, h, y: (z := (y - y.amax(1, True)).exp()) / z.sum(1, True),
    "classes first": lambda m, e, h, y: y.T,
    "as a 1 x 1 map": lambda m, e, h, y: y[..., None, None],
}


@pytest.mark.parametrize("pack", PACKS.values(), ids=PACKS)
def test_the_predictions_are_found_and_read_rightly(pack):
    model = branching(pack)
    client = nudged(model)
    score = scored(model, client, X)
    assert score.output_shift == variation(shares, model, client)
    assert score.cka == by_hand(late, model, client)


def test_two_heads_are_told_apart_by_the_labels_or_by_output_fn_and_never_by_a_guess():
    model = branching(lambda m, e, h, y: (m.project(h), y))
    client = nudged(model)
    labels = torch.arange(200) * 7 % 4
    with pytest.raises(ValueError, match=r"output\[0\] and output\[1\].*pass output_fn"):
        DriftMonitor(model, X)
    expected = variation(shares, model, client)
    assert scored(model, client, (X, labels)).output_shift == expected
    assert scored(model, client, X, output_fn=lambda m, x: m(x)[1]).output_shift == expected


@pytest.mark.parametrize("outputs", [1, 5])
def test_sigmoids_are_compared_label_by_label(outputs):
    model = nn.Sequential(*sharp(outputs), nn.Sigmoid())
    client = nudged(model)
    expected = (model(X) - client(X)).abs().mean().item()
    assert scored(model, client, X).output_shift == pytest.approx(expected, abs=1e-4)


def test_a_logit_that_happens_to_lie_between_zero_and_one_is_no_probability():
    model = sharp(1)
    model[2].weight.data /= 100
    model[2].bias.data[:] = 0.5
    assert "raw values" in chosen(model, X)["output"]


@pytest.mark.parametrize(
    "options",
    [
        {"layer": "0"},
        {"embed_fn": lambda model, x: model[:2](x)},
        {"embed_fn": lambda model, x: model(x).tanh()},
        {"embed_fn": lambda model, x: model[0](2 * x), "output_fn": lambda m, x: m(x).numpy()},
    ],
)
def test_choosing_the_embedding_keeps_the_output_signals(options):
    model = sharp()
    client = nudged(model)
    expected = variation(lambda m: m(X).softmax(1), model, client)
    assert scored(model, client, X, **options).output_shift == expected


def test_outputs_are_not_guessed_at_when_embed_fn_prepares_the_batch(caplog):
    model = sharp()
    score = scored(model, nudged(model), 255 * X, embed_fn=lambda m, x: m[:2](x / 255))
    assert (score.status, score.output_shift) == ("ok", None)
    assert "pass output_fn" in caplog.text


def test_a_gate_that_runs_last_is_not_the_head():
    def forward(model, x):
        hidden = model.body(x)
        return model.head.forward(hidden) * model.gate(model.squeeze(hidden)).sigmoid()

    layers = {"body": nn.Linear(8, 16), "squeeze": nn.Linear(16, 2), "gate": nn.Linear(2, 1)}
    assert chosen(Custom(forward, head=nn.Linear(16, 4), **layers), X)["layers"] == [
        "input of head"
    ]


def test_a_linear_shortcut_from_the_raw_input_is_not_watched():
    model = Custom(lambda m, x: m.deep(x) + m.wide(x), deep=sharp(), wide=nn.Linear(8, 4))
    assert chosen(model, X)["layers"] == ["input of deep.2"]


@pytest.mark.parametrize(
    "sample",
    [
        lambda mean: mean + torch.randn_like(mean),
        lambda mean: torch.distributions.Normal(mean, 1).rsample(),
        lambda mean: torch.normal(mean, 1),
        lambda mean: mean + torch.randint(9, mean.shape),
    ],
)
def test_a_model_that_samples_is_scored_without_its_noise(sample):
    layers = {"body": nn.Linear(8, 16), "mean": nn.Linear(16, 4), "decoder": nn.Linear(4, 8)}
    model = Custom(lambda m, x: m.decoder(sample(m.mean(m.body(x)))), **layers)
    client = nudged(model, 2)
    watched = chosen(model, X)["layers"]
    hidden = (lambda m: m.body(X)) if watched == ["input of mean"] else lambda m: m.mean(m.body(X))
    assert scored(model, client, X).cka == by_hand(hidden, model, client)


def test_plans_that_would_mislead_are_refused():
    mixing = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8), nn.Flatten(), nn.Linear(32, 3))
    with pytest.raises(ValueError, match=r"other samples in its batch.*batch_first.*batch_size=1"):
        DriftMonitor(mixing, X.reshape(50, 4, 8))
    model = nn.Sequential(nn.Flatten(), *sharp())
    with pytest.raises(ValueError, match="does not change with the model's weights"):
        DriftMonitor(model, X, layer="0")
    with pytest.raises(ValueError, match="uses the model which it is given"):
        DriftMonitor(model, X, embed_fn=lambda _, x: model(x))
    with pytest.raises(ValueError, match=r"task must be 'classification' or"):
        DriftMonitor(model, X, task="vision")


def test_batch_statistics_are_allowed_with_a_warning(caplog):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, track_running_stats=False), *sharp())
    assert scored(model, copy.deepcopy(model), X).nmi == 1
    assert "scores depend on batch_size" in caplog.text


def test_the_start_up_lines_say_what_was_chosen():
    model = branching(lambda m, e, h, y: {"z": h, "p": y.softmax(1)})
    text = "\n".join(settings_lines(DriftMonitor(model, {"image": X}).describe(), None))
    assert "watching: input of head" in text
    assert 'call: model(batch["image"])' in text
    assert 'predictions: output["p"], 4 softmax probabilities for each sample' in text
    assert "task: classification\n" in text
