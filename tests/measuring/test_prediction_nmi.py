"""The NMI of the predictions, for each task, against scikit-learn's."""

import numpy as np
import pytest
import torch
from sklearn.metrics import normalized_mutual_info_score
from torch import nn

from flwr_nmi import DriftMonitor
from tests.backend.cases import nudged, scored, sharp
from tests.support import PUBLIC, net, observe, one_round

X = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))


def by_scikit_learn(u, v):
    value = normalized_mutual_info_score(np.ravel(u), np.ravel(v), average_method="geometric")
    return pytest.approx(value, abs=1e-6)


def fifths(values, reference):
    edges = np.quantile(reference, [0.2, 0.4, 0.6, 0.8], axis=0)
    return [np.digitize(column, own) for column, own in zip(values.T, edges.T, strict=True)]


@pytest.mark.parametrize(
    ("task", "outputs", "answers"),
    [
        ("classification", 4, lambda values, _: values.argmax(axis=1)),
        ("classification", 1, lambda values, _: values > 0),
        ("multilabel", 4, lambda values, _: values > 0),
        ("regression", 2, fifths),
    ],
)
@torch.no_grad()
def test_each_task_compares_its_own_kind_of_answer(task, outputs, answers):
    model = sharp(outputs)
    client = nudged(model)
    ours = model(X).numpy()
    theirs = client(X).numpy()
    expected = by_scikit_learn(answers(ours, ours), answers(theirs, ours))
    assert scored(model, client, X, task=task).prediction_nmi == expected


def test_segmentation_compares_pixels():
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 1, bias=False))
    client = nudged(model)
    images = torch.randn(50, 1, 8, 8)
    expected = by_scikit_learn(model(images).argmax(1), client(images).argmax(1))
    assert scored(model, client, images).prediction_nmi == expected


def test_a_model_that_predicts_one_class_scores_0_and_a_bare_encoder_has_no_score():
    model = sharp()
    client = nudged(model)
    client[2].bias.data[0] += 1_000
    assert scored(model, client, X).prediction_nmi == 0
    assert scored(model, client, X, task="embedding").prediction_nmi is None


def test_a_round_has_the_mean_against_the_aggregate():
    model = net()
    start, end, clients = one_round(model)
    report = observe(DriftMonitor(model, PUBLIC), start, end, clients)

    def answers(weights):
        model.load_state_dict(weights)
        return model(PUBLIC).argmax(dim=1)

    scores = [report.clients[name].prediction_nmi for name in clients]
    assert scores == [by_scikit_learn(answers(end), answers(own)) for own in clients.values()]
    assert report.prediction_nmi == report.metrics()["nmi-predictions"]
    assert report.prediction_nmi == pytest.approx(np.mean(scores))
