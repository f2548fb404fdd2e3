"""Every input reaches the model, and padding reaches no vector."""

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from flwr_nmi import DriftMonitor
from tests.backend.cases import (
    BERT,
    by_hand,
    chosen,
    gpt,
    masked_mean,
    nudged,
    scored,
    sharp,
    texts,
    variation,
)
from tests.support import Custom, without_labels

X, SIDE = torch.randn(2, 100, 8, generator=torch.Generator().manual_seed(0))
Y = torch.arange(100) * 7 % 4


@pytest.mark.parametrize(
    "pack",
    [
        lambda ids, mask, y: (ids, mask),
        lambda ids, mask, y: (ids, mask, y),
        lambda ids, mask, y: TensorDataset(ids, 0 * ids, mask, y),
        lambda ids, mask, y: ((ids, mask), y),
        lambda ids, mask, y: {"ids": ids, "mask": mask, "targets": y},
        lambda ids, mask, y: {"masks": mask.bool(), "input_ids": ids, "row": torch.arange(60)},
    ],
)
def test_a_mask_reaches_the_model_wherever_it_is(pack):
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(num_hidden_layers=1, initializer_range=0.3, **BERT)
    model = BertForSequenceClassification(config)
    (ids, mask) = texts()
    client = nudged(model)
    expected = by_hand(lambda m: m.bert(ids, mask).pooler_output, model, client)
    assert scored(model, client, pack(ids, mask, Y[:60] % 2)).cka == expected


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("pack", [lambda i, m: (i, m, i), lambda i, m: {"x": i, "mask": m}])
def test_a_language_model_is_compared_at_its_real_tokens(pack, side):
    model = gpt()
    (ids, mask) = texts()
    if side == "left":
        ids = ids.flip(1)
        mask = mask.flip(1)
    client = nudged(model)
    score = scored(model, client, pack(ids, mask))

    def hidden(m):
        return masked_mean(m.transformer(ids, attention_mask=mask).last_hidden_state, mask)

    def shares(m):
        return m(ids, attention_mask=mask).logits[mask.bool()].softmax(-1)

    assert score.cka == by_hand(hidden, model, client)
    assert score.output_shift == variation(shares, model, client)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 8)
        self.head = nn.Linear(8, 5)

    def forward(self, ids, lengths=None, padding_mask=None):
        return self.head(self.words(ids)).transpose(1, 2)


@pytest.mark.parametrize(
    "pack",
    [
        lambda ids, mask: ids,
        lambda ids, mask: (ids + 7 * (1 - mask) * torch.randint(5, ids.shape), mask.sum(1)),
        lambda ids, mask: {
            "ids": ids + (1 - mask) * torch.randint(9, ids.shape),
            "pad_mask": mask == 0,
        },
    ],
    ids=["a pad token", "lengths", "a mask of the padding"],
)
def test_padding_is_left_out_however_the_batch_shows_it(pack):
    model = Tagger()
    (ids, mask) = texts()
    client = nudged(model)
    score = scored(model, client, pack(ids, mask))
    assert score.cka == by_hand(lambda m: masked_mean(m.words(ids), mask), model, client)
    assert score.output_shift == variation(lambda m: m(ids).mT[mask == 1].softmax(1), model, client)


def test_a_layer_whose_padding_is_unknown_is_refused():
    layers = {"words": nn.Embedding(50, 8), "conv": nn.Conv1d(8, 6, 3)}
    model = Custom(lambda m, x: m.conv(m.words(x).mT).amax(dim=2), **layers)
    with pytest.raises(ValueError, match=r"10 positions where the padded input has 12.*embed_fn"):
        DriftMonitor(model, texts()[0], layer="conv")


@pytest.mark.parametrize("as_dict", [True, False])
def test_an_encoder_decoder_model_gets_its_labels(as_dict):
    from transformers import BartConfig, BartForConditionalGeneration

    sizes = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.3}
    config = BartConfig(vocab_size=50, d_model=8, encoder_layers=1, decoder_layers=1, **sizes)
    model = BartForConditionalGeneration(config)
    (ids, mask) = texts()
    (words, real) = texts()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": words.masked_fill(real == 0, -100)}
    client = nudged(model)
    expected = variation(lambda m: m(**batch).logits[real == 1].softmax(1), model, client)
    assert scored(model, client, batch if as_dict else (*batch.values(),)).output_shift == expected


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = sharp()
        self.other = nn.Linear(8, 8)

    def forward(self, x, side=None):
        return self.inner(x if side is None else x + self.other(side))


@pytest.mark.parametrize(
    "data",
    [(X, SIDE), (X, SIDE, Y), {"side": SIDE, "x": X}, {"signal": X, "extra": SIDE, "label": Y}],
)
def test_an_optional_input_is_passed(data):
    model = TwoInputs()
    client = nudged(model)
    expected = variation(lambda m: m(X, SIDE).softmax(1), model, client)
    assert scored(model, client, data).output_shift == expected


class Tempered(nn.Sequential):
    def forward(self, x, offset=None):
        return super().forward(x) + (0 if offset is None else offset.reshape(len(x), -1))


def test_labels_are_not_passed_as_an_optional_input_and_a_doubt_is_refused():
    model = Tempered(*sharp())
    assert chosen(model, (X, Y))["call"] == chosen(model, (X, Y, torch.arange(100)))["call"]
    assert chosen(model, (X, Y))["call"] == "model(batch[0])"
    with pytest.raises(ValueError, match=r'labels or the input "offset".*output_fn'):
        DriftMonitor(model, (X, SIDE[:, :4]))


class Marked(torch.Tensor):
    """Like MONAI's MetaTensor, it goes along with every operation, and breaks some."""

    def numpy(self):
        raise RuntimeError("not a plain tensor")


def test_tables_and_tensor_subclasses():
    model = sharp()
    frame = pd.DataFrame(X.double().numpy())
    client = nudged(model)
    forms = [
        frame,
        frame.astype("Float64"),
        frame.assign(label=Y.numpy()),
        (frame, pd.Series(Y.numpy())),
        [{"image": row.as_subclass(Marked)} for row in X],
    ]
    expected, *scores = (without_labels(scored(model, client, form)) for form in (X, *forms))
    assert scores == [expected] * 5
    with pytest.raises(ValueError, match="columns are not numbers: city"):
        DriftMonitor(model, frame.assign(city="Oslo"))


@pytest.mark.parametrize("option", ["embed_fn", "output_fn"])
def test_the_users_functions_get_a_loaders_batches_whole(option):
    model = sharp()
    seen = []

    def collate(rows):
        return {"nodes": X[rows].repeat(2, 1), "rows": rows, "note": None}

    def function(model, batch):
        seen.append(tuple(batch.pop("rows")))
        return model(batch["nodes"]).reshape(2, -1, 4).mean(dim=0)

    loader = DataLoader(range(100), 16, collate_fn=collate)
    monitor = DriftMonitor(model, loader, max_samples=70, **{option: function})
    assert set(seen) <= {tuple(batch["rows"]) for batch in loader}
    seen.clear()
    assert monitor.score(nudged(model).state_dict(), model.state_dict()).output_shift > 0
    assert seen[: len(seen) // 2] == sorted(set(seen))
    assert 48 < monitor.describe()["data"]["samples"] == sum(map(len, set(seen))) <= 70


@pytest.mark.parametrize("rows", [100, 25])
def test_a_model_with_a_fixed_batch_size_gets_no_other(rows):
    model = Custom(lambda m, x: m.inner(x.view(32, 8)), inner=sharp())
    client = nudged(model)
    expected = by_hand(lambda m: m.inner[:2](X[:rows]), model, client)
    assert scored(model, client, X[:rows], batch_size=32).cka == expected
    with pytest.raises(ValueError, match="pass batch_size"):
        DriftMonitor(model, X)
