"""Read scikit-learn's linear models and its MLPs."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn.base import BaseEstimator, is_classifier

from flwr_nmi.backend.frameworks.function_model import Arrays, ModelFacts
from flwr_nmi.backend.frameworks.known_model import KnownModel
from flwr_nmi.backend.tasks import CLASSIFICATION, MULTILABEL, REGRESSION

_ACTIVATIONS = {
    "identity": np.positive,
    "logistic": expit,
    "tanh": np.tanh,
    "relu": lambda values: np.maximum(values, 0),
}


def from_estimator(estimator: BaseEstimator) -> KnownModel:
    """Read an estimator, or raise `ValueError` if it has no weights or none yet."""
    if "coefs_" in vars(estimator):
        return _from_mlp(estimator)
    if "coef_" in vars(estimator):
        return _from_linear_model(estimator)
    name = type(estimator).__name__
    if hasattr(estimator, "steps"):
        raise ValueError(
            f"a {name} has no weights of its own; pass its last step, and public data that has "
            "been through the steps before"
        )
    raise ValueError(
        f"{name} has no weights (coef_ or coefs_) that a federation could average. For a linear "
        "model or an MLP, set the starting weights first, or fit it on a few rows; trees, kernels "
        "and neighbours have none"
    )


def _from_linear_model(estimator: Any) -> KnownModel:
    own = copy.deepcopy(estimator)
    vars(own).pop("feature_names_in_", None)  # it is given arrays, and would warn of that
    weights = {"coef_": np.asarray(own.coef_, float)}
    if getattr(own, "fit_intercept", True):
        weights["intercept_"] = np.asarray(own.intercept_, float)
    else:
        own.intercept_ = 0.0
    task = CLASSIFICATION if is_classifier(own) else REGRESSION
    facts = ModelFacts(type(own).__name__, task.name, _classes_of(own), order=tuple(weights))
    return KnownModel(_LinearPass(own), weights, facts, has_features=False)


def _from_mlp(estimator: Any) -> KnownModel:
    matrices = {f"{i}.weight": np.asarray(a) for i, a in enumerate(estimator.coefs_)}
    biases = {f"{i}.bias": np.asarray(a) for i, a in enumerate(estimator.intercepts_)}
    by_layer = tuple(name for pair in zip(matrices, biases, strict=True) for name in pair)
    output = getattr(estimator, "out_activation_", None)
    task = CLASSIFICATION if is_classifier(estimator) else REGRESSION
    if output == "logistic" and len(estimator.intercepts_[-1]) > 1:
        task = MULTILABEL
    facts = ModelFacts(
        type(estimator).__name__,
        task.name,
        _classes_of(estimator) if task is CLASSIFICATION else (),
        order=by_layer,
        other_list_order=by_layer,
    )
    apply = _MlpPass(len(matrices), estimator.activation, is_exponential=output == "exp")
    return KnownModel(apply, matrices | biases, facts, has_features=len(matrices) > 1)


def _classes_of(estimator: Any) -> tuple[Any, ...]:
    return tuple(np.asarray(getattr(estimator, "classes_", ())).tolist())


@dataclass(frozen=True)
class _LinearPass:
    """Runs a linear model, in our own copy of the `estimator`."""

    estimator: Any

    def __call__(self, arrays: Arrays, x: Any) -> tuple[np.ndarray, None]:
        vars(self.estimator).update(arrays)
        if is_classifier(self.estimator):
            return self.estimator.decision_function(x), None
        return self.estimator.predict(x), None


@dataclass(frozen=True)
class _MlpPass:
    """Runs an MLP. scikit-learn's own pass gives neither the logits nor a hidden layer."""

    layers: int
    activation: str
    is_exponential: bool  # as under the Poisson loss

    def __call__(self, arrays: Arrays, x: Any) -> tuple[np.ndarray, np.ndarray | None]:
        last = self.layers - 1
        for layer in range(last):
            summed = x @ arrays[f"{layer}.weight"] + arrays[f"{layer}.bias"]
            x = _ACTIVATIONS[self.activation](summed)
        output = x @ arrays[f"{last}.weight"] + arrays[f"{last}.bias"]
        return np.exp(output) if self.is_exponential else output, x if last else None
