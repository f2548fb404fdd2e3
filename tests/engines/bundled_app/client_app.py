"""Softmax regression in NumPy. A SuperNode starts a process a message, and torch loads slowly."""

import sys

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flwr_nmi import client_name_mod

app = ClientApp(mods=[client_name_mod])


def samples(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=300)
    return rng.normal(2 * np.eye(8)[labels]).astype(np.float32), labels


@app.train()
def train(message, context):
    assert not {"torch", "sklearn", "scipy"} & sys.modules.keys()
    partition = context.node_config["partition-id"]
    x, y = samples(seed=partition)
    if (partition, message.content["config"]["server-round"]) == (2, 3):
        y = 3 - y
    weight, bias = message.content["arrays"].to_numpy_ndarrays()
    for _ in range(10):
        odds = np.exp(x @ weight.T + bias)
        error = (odds / odds.sum(axis=1, keepdims=True) - np.eye(4)[y]) / len(y)
        weight = weight - 0.3 * error.T @ x
        bias = bias - 0.3 * error.sum(axis=0)
    arrays = ArrayRecord({"weight": Array(weight), "bias": Array(bias)})
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": len(y)})})
    return Message(content, reply_to=message)
