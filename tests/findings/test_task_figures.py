"""Each task's own figures, against scikit-learn or their definitions."""

import pytest
import torch
from sklearn import metrics
from torch import nn

from flwr_nmi import DriftMonitor, to_dataframe
from flwr_nmi.cli import main
from flwr_nmi.views.console import round_lines, settings_lines
from tests.support import PUBLIC, net

pytestmark = pytest.mark.many_rounds

IMAGES = PUBLIC.reshape(-1, 1, 8, 8)


def graded(model, x, y):
    state = model.state_dict()
    monitor = DriftMonitor(model, (x, y), strict=True, log_dir="logs")
    return monitor.observe(1, state, {"a": state}, previous_weights=state), model(x).detach()


def test_regression(capsys):
    y = 3 * PUBLIC[:, 18:28] + PUBLIC[:, 36:37]
    report, outputs = graded(net(), PUBLIC, y)
    r2 = metrics.r2_score(y, outputs)
    rmse = metrics.root_mean_squared_error(y, outputs)
    assert report.figures == pytest.approx({"r2": r2, "rmse": rmse}, rel=1e-4)
    assert f"R² {r2:.3g}, RMSE {rmse:.3g}." in round_lines(report)[0]
    assert to_dataframe("logs")["round_r2"][0] == report.scalars()["nmi-r2"] == report.figures["r2"]
    main(["show", "logs"])
    tables = capsys.readouterr().out.split("\n\n", 1)[1]
    assert ("R²" in tables, "skew" in tables) == (True, False)


@pytest.mark.parametrize("classes", [2, 3])
def test_segmentation(classes):
    model = nn.Sequential(nn.Conv2d(1, 12, 3, padding=1), nn.Tanh(), nn.Conv2d(12, classes, 1))
    masks = (IMAGES[:, 0] * (classes - 1)).round().long()
    report, outputs = graded(model, IMAGES, masks)
    given = masks.ravel(), outputs.argmax(dim=1).ravel()
    options = {"labels": range(1, classes), "average": "macro"}
    dice = metrics.f1_score(*given, **options)
    iou = metrics.jaccard_score(*given, **options)
    assert report.figures == pytest.approx({"dice": dice, "iou": iou})


def test_language():
    model = nn.Sequential(nn.Embedding(17, 16), nn.Tanh(), nn.Linear(16, 17))
    text = (16 * PUBLIC[:, 8:24]).long()
    report, outputs = graded(model, text[:, :-1], text[:, 1:])
    loss = nn.functional.cross_entropy(outputs.transpose(1, 2), text[:, 1:])
    assert report.figures == pytest.approx({"perplexity": torch.exp(loss).item()}, rel=1e-4)


@pytest.mark.parametrize(("task", "is_said"), [("multilabel", True), ("regression", False)])
def test_a_task_that_was_not_studied_says_so(task, is_said):
    lines = settings_lines(DriftMonitor(net(), PUBLIC, task=task).describe(), None)
    assert any("not been studied" in line for line in lines) is is_said
