"""Each shortcut gives the scores of a full pass, and is not taken where it would not."""

import copy
import logging
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from transformers import BertConfig, BertForSequenceClassification, GPT2Config, GPT2LMHeadModel

from flwr_nmi import DriftMonitor, nmi_mod
from flwr_nmi.backend.speedups import frozen_prefix
from tests.support import PUBLIC, Custom, mean, net, observe, one_round, weights

SIGNALS = ("nmi", "cka", "output_shift", "reversal", "update_norm")
LENGTHS = 3 + torch.arange(120) % 14
TEXTS = {
    "input_ids": (PUBLIC[:120, 16:32] * 16).long() + 1,
    "attention_mask": (torch.arange(16) < LENGTHS[:, None]).long(),
}


def layers(forward):
    parts = {name: nn.Linear(64, 64) for name in "abc"}
    return Custom(forward, **parts, act=nn.ReLU(inplace=True), head=nn.Linear(64, 10))


def stashing():
    def stash(self, x):
        self.kept = self.inner(x)
        return self.kept.tanh()

    model = layers(lambda m, x: m.head(m.c(m.b(m.a(x))).tanh() + m.a.kept))
    model.a = Custom(stash, inner=nn.Linear(64, 64))
    return model


def bert():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    config = BertConfig(
        vocab_size=18, num_hidden_layers=2, num_labels=3, initializer_range=0.3, **sizes
    )
    return BertForSequenceClassification(config)


def gpt():
    return GPT2LMHeadModel(GPT2Config(vocab_size=500, n_embd=16, n_layer=2, n_head=2))


def scores(model, data, trained, rounds=2, **options):
    """Only tensors whose names begin with `trained` differ from client to client."""
    monitor = DriftMonitor(model, data, strict=True, **options)
    found = []
    generator = torch.Generator().manual_seed(0)
    start = weights(model)

    def nudged(state, names):
        noise = {k: torch.randn(v.shape, generator=generator) for k, v in state.items()}
        return {
            k: v + 0.05 * noise[k] if k.startswith(names) else v.clone() for k, v in state.items()
        }

    for number in range(1, rounds + 1):
        clients = {f"c{i}": nudged(start, trained) for i in range(4)}
        report = observe(monitor, start, mean(clients.values()), clients, number)
        found += [getattr(score, name) for score in report.clients.values() for name in SIGNALS]
        start = nudged(start, "")  # the prefix itself changes from round to round
    return found


def counted(module):
    """The rows of each batch that a module really computes."""
    rows = []
    module.register_forward_hook(lambda _, given, __: rows.append(len(given[0])))
    return rows


def without_shortcuts(monkeypatch):
    monkeypatch.setitem(globals(), "DriftMonitor", partial(DriftMonitor, speedups=False))


CASES = {
    "chain": (
        lambda: layers(lambda m, x: m.head(m.act(m.c(m.act(m.b(m.act(m.a(x)))))))),
        ("c", "head"),
    ),
    "skip": (
        lambda: layers(lambda m, x: m.head((a := m.a(x)) + m.c(m.b(a.tanh())).tanh())),
        ("c",),
    ),
    "in place": (lambda: layers(lambda m, x: m.head(m.b(m.a(x)).add_(m.c(x)).tanh())), ("c",)),
    "used early": (lambda: layers(lambda m, x: m.head(m.c(m.b(m.a(x @ m.c.weight.T))))), ("c",)),
    "stashed": (stashing, ("c",)),
    "head only": (net, ("head",)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("options", [{}, {"batch_size": 64}])
def test_a_frozen_prefix_changes_no_score(case, options, monkeypatch):
    build, trained = CASES[case]
    model = build()
    quick = scores(model, PUBLIC, trained, **options)
    without_shortcuts(monkeypatch)
    assert quick == pytest.approx(scores(model, PUBLIC, trained, **options), abs=1e-6)


@pytest.mark.parametrize(("room", "passes"), [(1 << 20, 3), (0, 6)])
def test_a_frozen_prefix_runs_once_for_all_clients_within_its_budget(room, passes, monkeypatch):
    monkeypatch.setattr(frozen_prefix, "_BYTES_FOR_ACTIVATIONS", max(room, 4_000))
    model = net()
    rows = counted(model.body[0])
    scores(model, PUBLIC, ("head",), rounds=1)
    assert rows.count(len(PUBLIC)) == passes + 1  # once more for the proof


@pytest.mark.parametrize(
    ("build", "trained"),
    [(bert, ("bert.encoder.layer.1", "classifier")), (gpt, ("transformer.h.1",))],
)
def test_text_models_score_the_same_by_length_and_with_a_sampled_head(build, trained, monkeypatch):
    model = build().eval()
    plan = DriftMonitor(model, TEXTS, batch_size=16)._scorer.backend._plan
    assert sum(feed.batch["input_ids"].numel() for feed in plan.feeds) < 1.2 * LENGTHS.sum()
    assert plan.head == ("lm_head" if build is gpt else None)
    quick = scores(model, TEXTS, trained, batch_size=16)
    without_shortcuts(monkeypatch)
    assert quick == pytest.approx(scores(model, TEXTS, trained, batch_size=16), abs=1e-4)


def test_padding_stays_for_a_model_that_reads_it():
    class Averaging(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(18, 16)
            self.head = nn.Linear(16, 3)

        def forward(self, input_ids, attention_mask):
            return self.head((self.words(input_ids) * attention_mask[..., None]).mean(dim=1))

    plan = DriftMonitor(Averaging(), TEXTS, batch_size=16)._scorer.backend._plan
    assert {feed.batch["input_ids"].shape[1] for feed in plan.feeds} == {16}


def test_the_mod_travels_with_one_model_and_one_copy_of_the_data():
    model = nn.Sequential(nn.Linear(64, 2_000), nn.ReLU(), nn.Linear(2_000, 10))
    monitor = DriftMonitor(model, PUBLIC, batch_size=16)
    played = one_round(model)
    observe(monitor, *played)
    cells = (cell.cell_contents for cell in nmi_mod(monitor).__closure__)
    sent = pickle.dumps(next(cells))
    assert len(sent) < 1.1 * (len(pickle.dumps(copy.deepcopy(model))) + PUBLIC.nbytes)
    start, _, clients = played
    assert pickle.loads(sent).score(clients["c0"], start) == monitor.score(clients["c0"], start)


def routed(stashes):
    """A frozen router sends one sample in 20 to the second expert, so a few samples miss it."""

    def route(self, x):
        self.choice = self.inner(x).argmax(dim=1, keepdim=True)
        return x.tanh() if stashes else self.inner(x)

    def forward(m, x):
        routes = m.router(x)
        choice = m.router.choice if stashes else routes.argmax(dim=1, keepdim=True)
        return m.head(torch.where(choice == 0, m.b(x), m.c(x)).tanh())

    model = layers(forward)
    model.router = Custom(route, inner=nn.Linear(64, 2))
    votes = model.router.inner(PUBLIC).detach()
    model.router.inner.bias.data[0] += (votes[:, 1] - votes[:, 0]).quantile(0.95)
    return model


@pytest.mark.parametrize("stashes", [False, True])
@pytest.mark.parametrize("options", [{}, {"batch_size": 4}])
def test_a_lucky_trial_does_not_hide_a_frozen_routers_choice(stashes, options, monkeypatch):
    model = routed(stashes)
    quick = scores(model, PUBLIC, ("b", "c"), rounds=1, **options)
    without_shortcuts(monkeypatch)
    assert quick == pytest.approx(scores(model, PUBLIC, ("b", "c"), rounds=1, **options), abs=1e-6)


def test_an_input_that_a_frozen_module_changes_in_place_is_changed_on_replay(monkeypatch):
    def forward(m, x):
        m.act(hidden := m.a(x))
        return m.head(m.c(m.b(x) * hidden).tanh())

    model = layers(forward)
    quick = scores(model, PUBLIC, ("c",))
    without_shortcuts(monkeypatch)
    assert quick == pytest.approx(scores(model, PUBLIC, ("c",)), abs=1e-6)


def test_a_weight_that_starts_at_zero_hides_no_step_from_the_trials(monkeypatch):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(18, 16)
            self.head = nn.Linear(16, 18)
            self.gate = nn.Parameter(torch.zeros(()))
            self.offset = nn.Parameter(torch.zeros(18))

        def forward(self, input_ids, attention_mask):
            words = self.words(input_ids)
            return self.head(words + self.gate * words.mean(dim=1, keepdim=True)) + self.offset

    model = Gated()
    quick = scores(model, TEXTS, ("gate", "offset"), batch_size=16)
    without_shortcuts(monkeypatch)
    assert quick == pytest.approx(scores(model, TEXTS, ("gate", "offset"), batch_size=16), abs=1e-6)


def in_use(model, data, **options):
    return DriftMonitor(model, data, **options).describe()["settings"]["speedups"]


def spied(monkeypatch, owner, name):
    """The arguments of every later call of a function."""
    calls = []
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


@pytest.mark.parametrize(
    ("case", "skipped"),
    [
        ("chain", 2),
        ("skip", 2),
        ("in place", 2),
        ("used early", 0),
        ("stashed", 2),
        ("head only", 1),
    ],
)
def test_the_frozen_prefix_is_really_skipped(case, skipped, monkeypatch):
    """Three of the four clients skip these linear layers. The proof takes one more pass."""
    build, trained = CASES[case]
    model = build()
    products = {}
    for speedups in (True, False):
        with monkeypatch.context() as patch:
            calls = spied(patch, nn.functional, "linear")
            scores(model, PUBLIC, trained, rounds=1, speedups=speedups)
        products[speedups] = sum(len(given[0]) == len(PUBLIC) for given in calls)
    a_pass = products[False] // 6
    assert products[True] == products[False] + (a_pass - 3 * skipped if skipped else 0)


def test_the_text_speedups_are_named_and_really_taken(monkeypatch):
    model = gpt().eval()
    assert in_use(model, TEXTS) == ["batching by length", "frozen prefix", "sampled head"]
    assert in_use(model, TEXTS, speedups=False) == []
    for speedups, positions in ((True, LENGTHS.sum()), (False, TEXTS["input_ids"].numel())):
        monitor = DriftMonitor(model, TEXTS, speedups=speedups)
        with monkeypatch.context() as patch:
            calls = spied(patch, nn.functional, "linear")
            monitor.score(weights(model), weights(model))
        assert sum(given[0].numel() for given in calls) == 2 * positions * 16


@pytest.mark.parametrize("speedups", [True, False])
def test_the_convolution_speedups_are_named_and_really_taken(speedups, monkeypatch):
    stem = nn.Conv2d(1, 4, 3, 2, 1), nn.MaxPool2d(2), nn.Conv2d(4, 8, 3, padding=1)
    model = nn.Sequential(*stem, nn.Flatten(), nn.Linear(32, 10))
    images = PUBLIC.view(-1, 1, 8, 8)
    monitor = DriftMonitor(model, images, speedups=speedups)
    named = monitor.describe()["settings"]["speedups"]
    assert named == ["frozen prefix", "max pooling", "convolutions"] * speedups
    convolutions = spied(monkeypatch, nn.functional, "conv2d")
    pools = spied(monkeypatch, nn.functional, "max_pool2d")
    monitor.score(weights(model), weights(model))
    assert (len(convolutions), len(pools)) == ((2, 0) if speedups else (4, 2))


def test_a_model_that_lowers_its_own_precision_is_scored_as_it_runs():
    def forward(m, x):
        with torch.autocast("cpu"):
            return m.layers(x).float()

    model = Custom(forward, layers=nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10)))
    trained = one_round(model)
    quick, plain = (
        observe(DriftMonitor(model, PUBLIC, speedups=s), *trained) for s in (True, False)
    )
    assert all(score.nmi is not None for score in plain.clients.values())
    assert quick.clients == plain.clients


def test_a_speedup_that_is_given_up_says_why(caplog):
    with caplog.at_level(logging.DEBUG, "flwr.nmi"):
        assert in_use(net(), PUBLIC, embed_fn=lambda model, x: model.body(x)) == []
    assert '"frozen prefix" is not used: embed_fn or output_fn makes the call' in caplog.text
