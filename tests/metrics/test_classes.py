import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, recall_score, roc_auc_score

from flwr_nmi import DriftMonitor
from flwr_nmi.metrics.classes import auc
from tests.support import LABELS, PUBLIC, fit, net

Y = LABELS[: len(PUBLIC)]


def figures(model, labels):
    state = model.state_dict()
    report = DriftMonitor(model, (PUBLIC, labels), strict=True).observe(1, state, {"a": state})
    return report, model(PUBLIC).detach().double()


def test_ten_classes():
    report, logits = figures(fit(net(), PUBLIC, Y, steps=15), Y)
    assert report.recall == pytest.approx(tuple(recall_score(Y, logits.argmax(1), average=None)))
    assert report.balanced_accuracy == pytest.approx(balanced_accuracy_score(Y, logits.argmax(1)))
    assert report.auc == pytest.approx(roc_auc_score(Y, logits.softmax(1), multi_class="ovr"))
    assert report.scalars()["nmi-auc"] == report.auc
    assert not report.is_unbalanced


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_a_class_without_public_samples_has_no_recall():
    labels = Y.clamp(max=8)
    report, logits = figures(fit(net(), PUBLIC, Y, steps=15), labels)
    assert report.recall[9] is None
    assert report.balanced_accuracy == pytest.approx(
        balanced_accuracy_score(labels, logits.argmax(1))
    )
    aucs = [roc_auc_score(labels == label, logits.softmax(1)[:, label]) for label in range(9)]
    assert report.auc == pytest.approx(np.mean(aucs))


def test_one_logit_and_a_rare_class():
    model = net()
    labels = (Y == 8).float()
    model.head = torch.nn.Linear(24, 1)
    model.head.bias.data -= model(PUBLIC).median().detach() + 1e-4
    report, logits = figures(model, labels)
    assert report.recall == pytest.approx(tuple(recall_score(labels, logits > 0, average=None)))
    assert report.auc == pytest.approx(roc_auc_score(labels, logits))
    assert report.is_unbalanced


def test_multilabel():
    labels = (PUBLIC[:, [2, 3, 5, 10, 13, 18, 20, 21, 26, 27]] > 0.5).float()
    report, logits = figures(net(), labels)
    assert report.recall == pytest.approx(tuple(recall_score(labels, logits > 0, average=None)))
    assert report.auc == pytest.approx(roc_auc_score(labels, logits))
    each = [balanced_accuracy_score(labels[:, i], logits[:, i] > 0) for i in range(10)]
    assert report.balanced_accuracy == pytest.approx(np.mean(each))


def test_ties_count_half():
    scores = np.array([0.0, 1, 1, 1, 2])
    is_positive = np.array([0, 0, 1, 1, 0], bool)
    assert auc(scores, is_positive) == pytest.approx(roc_auc_score(is_positive, scores))
