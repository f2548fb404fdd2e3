"""The recipes for Keras and JAX, against those libraries. Run by `make test-frameworks`."""

import os

import jax
import numpy as np

from tests.flower.numpy_apps import X, Y, is_told_rightly, with_one_faulty_client
from tests.support import recipe


def test_keras():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers.Dense(32, "relu"), keras.layers.Dense(10, "softmax")
    model = keras.Sequential([keras.Input((64,)), *layers])
    model.compile(keras.optimizers.SGD(0.2), "sparse_categorical_crossentropy")

    def fit(weights, x, y):
        model.set_weights(weights)
        model.fit(x, y, epochs=3, verbose=0)
        return model.get_weights()

    monitor = recipe("Keras", model=model, x=X, y=Y)["monitor"]
    assert "softmax" in monitor.describe()["settings"]["output"]
    assert is_told_rightly(with_one_faulty_client(monitor, model.get_weights(), fit))


def test_jax():
    def apply(params, x):
        return jax.nn.relu(x @ params["body"]["w"]) @ params["head"]["w"] + params["head"]["b"]

    def loss(params, x, y):
        return -(jax.nn.log_softmax(apply(params, x)) * jax.nn.one_hot(y, 10)).sum(axis=1).mean()

    body, head = (0.2 * jax.random.normal(jax.random.key(0), s) for s in ((64, 32), (32, 10)))
    params = {"body": {"w": body}, "head": {"w": head, "b": jax.numpy.zeros(10)}}
    (leaves, tree) = jax.tree.flatten(params)
    gradient = jax.jit(jax.grad(loss))

    def fit(weights, x, y):
        for _ in range(20):
            steps = jax.tree.leaves(gradient(tree.unflatten(weights), x, y))
            weights = [np.asarray(w - 0.3 * step) for w, step in zip(weights, steps, strict=True)]
        return weights

    monitor = recipe("JAX", params=params, apply=apply, x=X, y=Y)["monitor"]
    assert is_told_rightly(with_one_faulty_client(monitor, [*map(np.asarray, leaves)], fit))
