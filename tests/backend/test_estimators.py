"""scikit-learn's estimators, given as they are, against their own scores."""

import copy

import numpy as np
import pytest
from sklearn import linear_model
from sklearn.datasets import load_breast_cancer, load_linnerud, load_wine
from sklearn.metrics import root_mean_squared_error
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

from flwr_nmi import DriftMonitor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
WINE = scale(load_wine().data), load_wine().target


def arrays_of(model):
    if hasattr(model, "coefs_"):
        return model.coefs_ + model.intercepts_
    return [model.coef_, model.intercept_] if model.fit_intercept else [model.coef_]


def scored(model, data, sent=None):
    sent = sent or arrays_of(model)
    return DriftMonitor(model, data, strict=True).observe(1, sent, {"a": sent})


@pytest.mark.parametrize(
    "model",
    [
        linear_model.LogisticRegression(),
        linear_model.LogisticRegression(fit_intercept=False),
        linear_model.SGDClassifier(random_state=0),
        linear_model.RidgeClassifier(),
        LinearSVC(dual=False),
        MLPClassifier((12, 8), "tanh", max_iter=30, random_state=0),
    ],
    ids=repr,
)
@pytest.mark.parametrize("codes", [(-1, 1), ("no", "yes"), (5, 1, 3)])
def test_the_accuracy_is_the_estimators_own(model, codes):
    x, y = WINE if len(codes) == 3 else load_breast_cancer(return_X_y=True)
    data = scale(x), np.array(codes)[y]
    model.fit(*data)
    assert scored(model, data).accuracy == pytest.approx(model.score(*data))


def test_its_classes_count_where_the_public_data_lacks_one():
    x = WINE[0]
    y = np.array(["a", "b", "c"])[WINE[1]]
    model = linear_model.LogisticRegression(C=0.001).fit(x, y)
    data = x[y != "a"], y[y != "a"]
    report = scored(model, data)
    assert report.accuracy == pytest.approx(model.score(*data))
    assert report.weak_classes[0].name == '"c"'


@pytest.mark.parametrize(
    "model", [linear_model.LinearRegression(), MLPRegressor(hidden_layer_sizes=[8], random_state=0)]
)
@pytest.mark.parametrize("columns", [0, slice(None)])
def test_r2_and_rmse_are_scikit_learns(model, columns):
    x, y = load_linnerud(return_X_y=True)
    x = scale(x)
    y = y[:, columns]
    figures = scored(model.fit(x, y), (x, y)).figures
    rmse = root_mean_squared_error(y, model.predict(x))
    assert figures == pytest.approx({"r2": model.score(x, y), "rmse": rmse}, rel=1e-4)


def test_an_mlp_is_watched_at_its_last_hidden_layer_and_left_as_it_was():
    model = MLPClassifier((12,), max_iter=20, random_state=0).fit(*WINE)
    before = copy.deepcopy(arrays_of(model))
    monitor = DriftMonitor(model, WINE)
    by_layer = [a for pair in zip(model.coefs_, model.intercepts_, strict=True) for a in pair]
    hidden = np.maximum(WINE[0] @ model.coefs_[0] + model.intercepts_[0], 0)
    assert monitor.embed(by_layer) == pytest.approx(hidden, abs=1e-5)
    assert all(map(np.array_equal, arrays_of(model), before))


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (DecisionTreeClassifier().fit(*WINE), "no weights .* trees"),
        (SVC(kernel="linear").fit(*WINE), "no weights"),
        (linear_model.LogisticRegression(), "set the starting weights first"),
        (make_pipeline(StandardScaler(), linear_model.LogisticRegression()), "its last step"),
    ],
)
def test_an_estimator_without_weights_is_refused(model, words):
    with pytest.raises(ValueError, match=words):
        DriftMonitor(model, WINE)
