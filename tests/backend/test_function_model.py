"""Models of other frameworks, as functions of NumPy arrays."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import log_loss

from flwr_nmi import DriftMonitor, FunctionModel, Quarantine, nmi_mod
from tests.flower.numpy_apps import X, Y, is_told_rightly, with_one_faulty_client
from tests.support import net, observe, one_round, recipe

ZEROS = [np.zeros((10, 64)), np.zeros(10)]


def linear(weights, x):
    return x @ weights[0].T + weights[1]


def fit(weights, x, y):
    model = SGDClassifier("log_loss", learning_rate="constant", eta0=0.02, max_iter=2, tol=None)
    model.set_params(random_state=0).fit(x.astype(float), y, *weights)
    return [model.coef_, model.intercept_]


@pytest.mark.parametrize("finish", [lambda logits: logits, lambda logits: softmax(logits, axis=1)])
def test_a_function_scores_as_the_module_does(finish):
    def embed(weights, x):
        return np.maximum(x @ weights["body.0.weight"].T + weights["body.0.bias"], 0)

    def predict(weights, x):
        return finish(embed(weights, x) @ weights["head.weight"].T + weights["head.bias"])

    module = net()
    played = one_round(module)
    function = FunctionModel(predict, {n: t.numpy() for n, t in played[0].items()}, embed)
    ours, theirs = (
        observe(DriftMonitor(m, (X, Y), strict=True), *played) for m in (function, module)
    )
    assert (ours.accuracy, ours.loss) == pytest.approx((theirs.accuracy, theirs.loss), abs=1e-5)
    for name, score in theirs.clients.items():
        for signal in ("nmi", "cka", "update_norm", "output_shift", "first_layer_share"):
            assert getattr(ours.clients[name], signal) == pytest.approx(
                getattr(score, signal), abs=1e-4
            )


@pytest.mark.parametrize("how", ["plain", "quarantine", "nmi_mod"])
def test_scikit_learn_from_weights_of_zero(how):
    model = SGDClassifier()
    model.coef_, model.intercept_ = ZEROS
    monitor = recipe("scikit-learn", model=model, x=X, y=Y)["monitor"]
    mods = [nmi_mod(monitor)] * (how == "nmi_mod")
    quarantine = Quarantine() if how == "quarantine" else None
    history = with_one_faulty_client(monitor, ZEROS, fit, mods, quarantine)
    assert history[0].health == "cannot-tell"
    assert history[-1].ongoing == {"partition-1": 5}
    assert is_told_rightly(history)
    assert history[-1].quarantined == ("partition-1",) * (how == "quarantine")


def test_probabilities_and_values_are_told_from_logits():
    def settings(predict, y):
        return DriftMonitor(FunctionModel(predict, ZEROS), (X, y)).describe()["settings"]

    assert "softmax" in settings(lambda w, x: softmax(linear(w, x), axis=1), Y)["output"]
    values = settings(lambda w, x: linear(w, x)[:, 0], X[:, 20] + 0.5)
    assert (values["task"], values["call"]) == ("regression", "predict(weights, x)")


def test_a_function_cannot_change_our_arrays_or_the_apps():
    def spoiling(weights, x):
        logits = linear(weights, x)
        x[:] = weights[0][:] = 7
        return logits

    start = [np.full((10, 64), 0.1), np.zeros(10)]
    x = X.copy()
    start[0][:, :10] = np.eye(10)
    sent = fit([array.copy() for array in start], X, Y)
    scores = [
        DriftMonitor(FunctionModel(f, start), (x, Y)).score(sent, start) for f in (spoiling, linear)
    ]
    assert scores[0] == scores[1]
    assert np.array_equal(x, X)
    assert max(start[0].max(), sent[0].max()) < 7


@pytest.mark.parametrize(
    ("predict", "words"),
    [
        (
            lambda weights, x: x @ weights[0],
            r"predict\(weights, x\) failed on 7 public samples .*matmul",
        ),
        (lambda weights, x: linear(weights, x).T, r"shape \(10, 7\) for 7 samples"),
        (lambda weights, x: linear(weights, x).argmax(axis=1), "as predict_proba does"),
        (lambda weights, x: x[:, :10], "ignores the weights"),
    ],
)
def test_a_wrong_function_is_refused_with_its_cause(predict, words):
    with pytest.raises(ValueError, match=words):
        DriftMonitor(FunctionModel(predict, ZEROS), (X, Y))


@pytest.mark.parametrize("weights", [[], {"layer": {"w": ZEROS[0]}}, None, ZEROS[0], ["text"]])
def test_weights_must_be_flat_arrays(weights):
    with pytest.raises(TypeError, match="flat list or dict"):
        FunctionModel(linear, weights)


def test_whole_numbers_truncate_nothing_and_a_counter_stays_one():
    kinds = []

    def predict(weights, x):
        kinds.append(weights[2].dtype.kind)
        return linear(weights, x)

    sent = [*fit([array.copy() for array in ZEROS], X, Y), np.array(7)]
    model = FunctionModel(predict, [ZEROS[0], np.zeros(10, int), np.array(0)])
    report = DriftMonitor(model, (X, Y), strict=True).observe(1, sent, {"a": sent})
    assert report.loss == pytest.approx(log_loss(Y, softmax(linear(sent, X), axis=1)))
    assert set(kinds) == {"i"}


def test_a_function_that_shares_the_apps_model_leaves_it_as_it_was():
    held = []

    def predict(weights, x):
        held[:] = weights
        return linear(held, x)

    start = fit([array.copy() for array in ZEROS], X, Y)
    monitor = DriftMonitor(FunctionModel(predict, start), (X, Y), strict=True)
    assert all(map(np.array_equal, held, start))
    sent = [2 * array for array in start]
    observe(monitor, start, sent, {"a": sent})
    assert all(map(np.array_equal, held, start))


def test_it_says_which_checks_need_to_know_more():
    start = fit([array.copy() for array in ZEROS], X, Y)
    report = observe(DriftMonitor(FunctionModel(linear, start), (X, Y)), start, start, {"a": start})
    assert report.unchecked.startswith("BatchNorm's statistics cannot be checked")
