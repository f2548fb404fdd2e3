"""No meaning rests on a part of a name, or on the order in which layers are declared."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from flwr_nmi import DriftMonitor
from tests.backend.cases import by_hand, chosen, masked_mean, nudged, scored, sharp, texts
from tests.support import PUBLIC, Custom

SERIES = PUBLIC.view(-1, 8, 8) + 0.1
LENGTHS = 1 + torch.arange(200) % 7
REAL = torch.arange(8) < LENGTHS[:, None]


def series_model():
    layers = {"steps": nn.Linear(8, 16), "head": nn.Linear(16, 3)}
    return Custom(lambda m, x: m.head(m.steps(x).tanh().mean(dim=1)), **layers)


@pytest.mark.parametrize("name", ["valence", "sepal_length", "length_of_stay", "lens_type"])
def test_a_feature_is_not_taken_for_lengths(name):
    model = series_model()
    client = nudged(model)
    expected = by_hand(lambda m: m.steps(SERIES).mean(dim=1), model, client)
    assert scored(model, client, {"x": SERIES, name: LENGTHS}, layer="steps").cka == expected


@pytest.mark.parametrize(
    "data",
    [
        {"x": SERIES, "seq_lens": LENGTHS},
        {"x": SERIES.masked_fill(~REAL[..., None], -1), "visits": LENGTHS},
    ],
    ids=["by its whole name", "by the padding after it"],
)
def test_lengths_are_found(data):
    model = series_model()
    client = nudged(model)
    expected = by_hand(lambda m: masked_mean(m.steps(SERIES), REAL), model, client)
    assert scored(model, client, data, layer="steps").cka == expected


class Packing(nn.Module):
    def __init__(self, is_sorted=False):
        super().__init__()
        self.rnn = nn.GRU(8, 16)
        self.head = nn.Linear(16, 3)
        self.is_sorted = is_sorted

    def forward(self, x, lengths=None):
        steps = x.transpose(0, 1)
        if lengths is not None:
            steps = pack_padded_sequence(steps, lengths, enforce_sorted=self.is_sorted)
        return self.head(self.rnn(steps)[1][0])


def test_optional_lengths_are_passed_or_refused_and_labels_are_no_lengths():
    assert "batch[1]" in chosen(Packing(), (SERIES, LENGTHS, LENGTHS % 3))["call"]
    assert 'batch["lens"]' in chosen(Packing(), {"x": SERIES, "lens": LENGTHS})["call"]
    assert chosen(Packing(), (SERIES, LENGTHS % 3))["call"] == "model(batch[0])"
    with pytest.raises(ValueError, match=r'cannot be given them as "lengths".*sorted'):
        DriftMonitor(Packing(is_sorted=True), (SERIES, LENGTHS))


def test_the_first_layer_is_the_first_to_run():
    layers = {"a": nn.Linear(64, 16), "b": nn.Linear(16, 16), "c": nn.Linear(16, 10)}
    client = nudged(Custom(None, **layers))
    moved = {name: (getattr(client, name).weight - layers[name].weight).norm() for name in "ac"}
    for order in ("abc", "cab", "bca"):
        declared = {name: layers[name] for name in order}
        model = Custom(lambda m, x: m.c(m.b(m.a(x).relu()).relu()), **declared)
        share = scored(model, client, PUBLIC).first_layer_share
        assert share == pytest.approx((moved["a"] / sum(moved.values())).item(), abs=1e-4)


def test_a_head_is_found_whatever_its_name_holds():
    model = Custom(lambda m, x: m.flora_head(m.body(x)), body=sharp(), flora_head=nn.Linear(4, 3))
    assert chosen(model, PUBLIC[:, :8])["layers"] == ["input of flora_head"]
    twins = Custom(lambda m, x: {"auxin": m.a(x), "yield": m.b(x)}, a=sharp(), b=sharp())
    with pytest.raises(ValueError, match="may each be its predictions"):
        DriftMonitor(twins, PUBLIC[:, :8])


@pytest.mark.parametrize(
    ("layer", "side"), [("encoder_attn.k_proj", "input"), ("encoder_attn.q_proj", "decoder")]
)
def test_a_layer_is_pooled_over_the_positions_that_it_really_has(layer, side):
    from transformers import BartConfig, BartForConditionalGeneration

    sizes = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.3}
    config = BartConfig(vocab_size=50, d_model=8, encoder_layers=1, decoder_layers=1, **sizes)
    model = BartForConditionalGeneration(config)
    (ids, mask) = texts()
    (words, real) = texts()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": words.masked_fill(real == 0, -100)}
    client = nudged(model)
    name = f"model.decoder.layers.0.{layer}"

    def hidden(m):
        seen = []
        with m.get_submodule(name).register_forward_hook(lambda *given: seen.append(given[2])):
            m(**batch)
        return masked_mean(seen[0], mask if side == "input" else real)

    assert scored(model, client, batch, layer=name).cka == by_hand(hidden, model, client)
