import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss, one_hot
from torch.utils.data import TensorDataset
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.validation.faults import REPORTED
from flwr_nmi import DriftMonitor, Health
from flwr_nmi.findings.quality import QualityMemory, judge_by_labels
from flwr_nmi.metrics.outputs import Grade
from flwr_nmi.tracker import Tracker
from tests.support import LABELS, PUBLIC, digits, federate, fit, net

Y = LABELS[: len(PUBLIC)]


def graded(model, data, **options):
    state = model.state_dict()
    return DriftMonitor(model, data, strict=True, **options).observe(1, state, {"a": state})


@pytest.mark.parametrize("labelled", [True, False])
def test_a_ruined_model_needs_attention_until_it_is_repaired(labelled):
    flips = dict.fromkeys((f"c{i}" for i in range(8)), REPORTED["label flip"])
    history = federate(digits(), 32, lambda n: flips if 7 <= n <= 20 else {}, labelled).history
    assert not any(report.damage for report in history[:6] + history[-3:])
    for report in history[10:20]:
        assert report.health is Health.NEEDS_ATTENTION
        assert report.health_reason.startswith("the model has been damaged since round")


def test_a_model_that_was_always_wrong_is_not_healthy():
    flips = dict.fromkeys((f"c{i}" for i in range(8)), REPORTED["label flip"])
    history = federate(digits(trained=False), 10, lambda _: flips, labelled=True).history
    assert Health.HEALTHY not in {report.health for report in history}
    assert "worse than guessing" in history[-1].health_reason


@pytest.mark.parametrize("form", [lambda y: y, lambda y: y[:, None], lambda y: one_hot(y).float()])
def test_accuracy_and_loss_are_torchs(form):
    model = fit(net(), PUBLIC, Y, steps=20)
    report = graded(model, TensorDataset(PUBLIC, form(Y)))
    assert report.accuracy == pytest.approx((model(PUBLIC).argmax(1) == Y).float().mean().item())
    assert report.loss == pytest.approx(cross_entropy(model(PUBLIC), Y).item(), rel=1e-5)
    assert report.metrics()["nmi-accuracy"] == report.accuracy


@pytest.mark.parametrize("data", [PUBLIC, TensorDataset(PUBLIC, Y * 0)])
def test_without_usable_labels_there_is_no_accuracy(data):
    report = graded(net(), data)
    assert (report.accuracy, report.loss) == (None, None)


def test_unlabelled_rows_are_left_out():
    model = net()
    some = torch.where(torch.arange(len(Y)) % 2 == 0, Y, -1)
    expected = cross_entropy(model(PUBLIC), some, ignore_index=-1).item()
    assert graded(model, TensorDataset(PUBLIC, some)).loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("labels", "loss"),
    [
        (PUBLIC[:, 20:30] * 3, mse_loss),
        ((PUBLIC[:, 20:30] > 0.5).float(), binary_cross_entropy_with_logits),
    ],
)
def test_other_tasks_have_their_own_loss(labels, loss):
    model = net()
    report = graded(model, TensorDataset(PUBLIC, labels))
    assert report.loss == pytest.approx(loss(model(PUBLIC), labels).item(), rel=1e-5)
    assert (report.accuracy is None) is (loss is mse_loss)


def test_pixels_are_graded_one_by_one():
    model = nn.Sequential(nn.Conv2d(1, 12, 3, padding=1), nn.Tanh(), nn.Conv2d(12, 3, 1))
    images = PUBLIC.reshape(-1, 1, 8, 8)
    masks = (images[:, 0] * 2).round().long()
    expected = cross_entropy(model(images), masks).item()
    assert graded(model, TensorDataset(images, masks)).loss == pytest.approx(expected, rel=1e-5)


def test_a_causal_model_is_graded_on_the_next_token():
    model = GPT2LMHeadModel(GPT2Config(vocab_size=17, n_embd=16, n_layer=1, n_head=2)).eval()
    text = (PUBLIC[:60, 8:24] * 16).long()
    rows = [{"input_ids": ids, "labels": ids} for ids in text]
    expected = model(input_ids=text, labels=text).loss.item()
    assert graded(model, rows).loss == pytest.approx(expected, rel=1e-5)


def test_a_model_that_has_lost_all_it_knew_is_not_said_to_have_learned_nothing():
    learned = Grade(0.9, 0.3, 0.89, 0.89)
    lost = Grade(0.1, 2.3, 0.0, 0.0)
    _, (found,) = judge_by_labels(QualityMemory(), Tracker(), 1, lost, learned, is_early=True)
    assert "its accuracy is 0.10, against 0.90 at the start" in found.message
