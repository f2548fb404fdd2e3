"""Federations whose clients exchange plain lists of arrays."""

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from flwr_nmi import NMIStrategy, client_name_mod
from tests.flower.apps import grid_for
from tests.support import IMAGES, LABELS

X = IMAGES[:400].numpy()
Y = LABELS[:400].numpy()
CLIENTS = 4


def with_one_faulty_client(monitor, start, fit, mods=(), quarantine=None, rounds=7):
    """`fit(weights, x, y)` gives the new weights. The labels of partition-1 flip in round 5."""
    app = ClientApp(mods=[client_name_mod, *mods])

    @app.train()
    def train(message, context):
        client = context.node_config["partition-id"]
        x, y = (part[400 + client :: CLIENTS].numpy() for part in (IMAGES, LABELS))
        y = 9 - y if client == 1 and message.content["config"]["server-round"] >= 5 else y
        weights = fit(message.content["arrays"].to_numpy_ndarrays(), x, y)
        records = {"arrays": ArrayRecord(weights), "m": MetricRecord({"num-examples": len(y)})}
        return Message(RecordDict(records), reply_to=message)

    strategy = NMIStrategy(FedAvg(fraction_evaluate=0), monitor, quarantine)
    strategy.start(grid_for(app, CLIENTS), ArrayRecord(start), rounds)
    return monitor.history


def is_told_rightly(history):
    sound = history[3]
    last = history[-1]
    facts = sound.accuracy > 0.7, sound.health, sound.counts, last.ongoing
    return facts == (True, "healthy", {"ok": CLIENTS}, {"partition-1": 5})
