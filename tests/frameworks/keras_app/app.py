"""A Keras app in the manner of Flower's TensorFlow quickstart, for any of Keras's back ends."""

import keras
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_digits

from flwr_nmi import DriftMonitor, NMIStrategy, client_name_mod

PUBLIC = 400

server = ServerApp()
client = ClientApp(mods=[client_name_mod])


def load_model():
    layers = [keras.layers.Conv2D(16, 3, activation="relu"), keras.layers.Flatten()]
    layers += [keras.layers.Dropout(0.2), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((8, 8, 1)), *layers])
    model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy")
    return model


def load_data(rows):
    x, y = load_digits(return_X_y=True)
    return x[rows].reshape(-1, 8, 8, 1) / 16, y[rows]


@client.train()
def train(message, context):
    number, count = (context.node_config[key] for key in ("partition-id", "num-partitions"))
    x, y = load_data(slice(PUBLIC + number, None, count))
    model = load_model()
    model.set_weights(message.content["arrays"].to_numpy_ndarrays())
    model.fit(x, 9 - y if number == context.run_config["bad-partition"] else y, epochs=3, verbose=0)
    arrays = ArrayRecord(model.get_weights())
    metrics = MetricRecord({"num-examples": len(y)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server.main()
def main(grid, context):
    model = load_model()
    config = context.run_config
    monitor = DriftMonitor(model, load_data(slice(PUBLIC)), log_dir=config["log-dir"])
    strategy = NMIStrategy(FedAvg(fraction_evaluate=0), monitor)
    strategy.start(grid, ArrayRecord(model.get_weights()), config["num-server-rounds"])
