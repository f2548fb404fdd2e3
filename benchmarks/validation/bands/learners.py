"""The study's models, and how a client trains one."""

import warnings

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, SGDClassifier
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import models
from benchmarks.validation.bands.design import Training
from benchmarks.validation.bands.sources import Source

_WIDTH = 48


def new_model(kind: str, source: Source) -> nn.Module:
    """Where the data is no square image, a CNN gives way to an MLP."""
    shape = source.inputs.shape[1:]
    outputs = source.n_outputs
    has_norm = "BatchNorm" in kind
    if source.task == "language":
        embedding = nn.Embedding(outputs, 24)
        return nn.Sequential(embedding, nn.Linear(24, 32), nn.ReLU(), nn.Linear(32, outputs))
    if source.task == "segmentation":
        body = [*_convolution(1, 8, 1, has_norm), *_convolution(8, 8, 1, has_norm)]
        return nn.Sequential(*body, nn.Conv2d(8, outputs, 1))
    if kind == "linear":
        return nn.Sequential(nn.Flatten(), nn.Linear(shape.numel(), outputs))
    if kind == "CNN" and shape[-1] == 28:
        return models.lenet(outputs)
    if "CNN" in kind and len(shape) == 3 and shape[-1] == shape[-2]:
        body = [*_convolution(1, 8, 2, has_norm), *_convolution(8, 16, 2, has_norm), nn.Flatten()]
        width = 16 * ((shape[-1] + 3) // 4) ** 2
    else:
        norm = [nn.BatchNorm1d(_WIDTH)] if has_norm else []
        body = [nn.Flatten(), nn.Linear(shape.numel(), _WIDTH), *norm, nn.ReLU()]
        width = _WIDTH
    return nn.Sequential(*body, nn.Linear(width, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, outputs))


def _convolution(before: int, after: int, stride: int, has_norm: bool) -> list[nn.Module]:
    norm = [nn.BatchNorm2d(after)] if has_norm else []
    return [nn.Conv2d(before, after, 3, stride, padding=1), *norm, nn.ReLU()]


def train(model: nn.Module, x: Tensor, y: Tensor, task: str, training: Training) -> None:
    if training.optimizer in ("L-BFGS", "SGDClassifier"):
        _fit_with_scikit_learn(model, x, y, training)
        return
    parameters = list(model.train().parameters())
    anchors = [parameter.detach().clone() for parameter in parameters]
    optimizer = _optimizer(parameters, task, training)
    # Even batches: a last one of one or two samples would take a wild step.
    batches = max(1, round(len(x) / training.batch))
    for _ in range(training.epochs):
        for rows in torch.randperm(len(x)).tensor_split(batches):
            model.zero_grad()
            _loss(model, x[rows], y[rows], task).backward()
            if training.proximal:
                for parameter, anchor in zip(parameters, anchors, strict=True):
                    assert parameter.grad is not None
                    parameter.grad += training.proximal * (parameter.detach() - anchor)
            optimizer.step()


def _optimizer(
    parameters: list[nn.Parameter], task: str, training: Training
) -> torch.optim.Optimizer:
    if training.optimizer == "Adam":
        return torch.optim.Adam(parameters, training.rate, fused=True)
    momentum = 0.9 if training.optimizer == "SGD with momentum" else 0.0
    rate = training.rate * {"regression": 0.3, "multilabel": 3, "language": 3}.get(task, 1)
    return torch.optim.SGD(parameters, rate, momentum, fused=True)


def _loss(model: nn.Module, x: Tensor, y: Tensor, task: str) -> Tensor:
    if task == "embedding":
        views = (model(x + 0.2 * torch.randn_like(x)) for _ in range(2))
        first, second = map(functional.normalize, views)
        return functional.cross_entropy(5 * first @ second.T, torch.arange(len(x)))
    if task == "regression":
        return functional.mse_loss(model(x), y)
    if task == "multilabel":
        return functional.binary_cross_entropy_with_logits(model(x), y)
    logits = model(x).transpose(1, 2) if task == "language" else model(x)
    return functional.cross_entropy(logits, y)


def _fit_with_scikit_learn(model: nn.Module, x: Tensor, y: Tensor, training: Training) -> None:
    """A row of no weight for each class lets a client that lacks some fit them all."""
    weight, bias = (parameter.detach().numpy() for parameter in model.parameters())
    classes = len(bias)
    inputs = np.concatenate([x.flatten(1).double(), np.zeros_like(weight, float)])
    labels = np.concatenate([y, np.arange(classes)])
    row_weights = np.concatenate([np.ones(len(y)), np.zeros(classes)])
    if training.optimizer == "L-BFGS":
        steps = {1: 1, 2: 5, 4: 100}[training.epochs]
        solver = LogisticRegression(max_iter=steps, warm_start=True)
    else:
        solver = SGDClassifier("log_loss", max_iter=training.epochs, tol=None, warm_start=True)
        solver.set_params(learning_rate="constant", eta0=0.02 * training.pace, random_state=0)
    rows = slice(1, None) if classes == 2 else slice(None)  # two classes have one row of weights
    weight[: rows.start or 0] = bias[: rows.start or 0] = 0
    solver.coef_ = weight[rows].astype(float)
    solver.intercept_ = bias[rows].astype(float)
    with warnings.catch_warnings(action="ignore"):  # a few steps do not converge
        solver.fit(inputs, labels, sample_weight=row_weights)
    weight[rows] = solver.coef_
    bias[rows] = solver.intercept_
