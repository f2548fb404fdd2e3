"""Real ClientApps for both APIs, run by Flower's own loops on an in-process grid."""

import copy
import random

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.server import LegacyContext, ServerConfig
from flwr.server.workflow import DefaultWorkflow

from flwr_nmi.demo.grid import LocalGrid
from tests.support import fit, shard


def seed_all():
    random.seed(1)
    np.random.seed(1)
    torch.manual_seed(1)


def grid_for(app, clients=3, **config):
    nodes = {2**63 + i: {"partition-id": i, "clients": clients, **config} for i in range(clients)}
    return LocalGrid(app, nodes)


def local_data(context):
    return shard(context.node_config["partition-id"], context.node_config["clients"])


def message_app(model, mods=(), send=lambda state, client: state, config=None):
    """`send` picks what a client returns, out of its trained state dict."""
    app = ClientApp(mods=list(mods))

    @app.train()
    def train(message, context):
        local = copy.deepcopy(model)
        (x, y) = local_data(context)
        local.load_state_dict(message.content["arrays"].to_torch_state_dict(), strict=False)
        state = send(fit(local, x, y).state_dict(), context.node_config["partition-id"])
        metrics = MetricRecord({"num-examples": len(y), "train_loss": 1.0})
        records = {"arrays": ArrayRecord(state), "metrics": metrics}
        extra = {"extra": ConfigRecord(config)} if config else {}
        return Message(RecordDict(records | extra), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        return Message(
            RecordDict({"m": MetricRecord({"num-examples": 1, "x": 2})}), reply_to=message
        )

    return app


def legacy_client_fn(model, fails=()):
    class Client(NumPyClient):
        def __init__(self, context):
            self.context = context
            self.model = copy.deepcopy(model)

        def get_parameters(self, config):
            return [tensor.numpy() for tensor in self.model.state_dict().values()]

        def fit(self, parameters, config):
            if self.context.node_config["partition-id"] in fails:
                raise RuntimeError("the disk is on fire")
            for tensor, array in zip(self.model.state_dict().values(), parameters, strict=True):
                tensor.copy_(torch.tensor(array).reshape(tensor.shape))
            x, y = local_data(self.context)
            fit(self.model, x, y)
            return self.get_parameters({}), len(y), {"loss": 1.0, "dpfedavg_norm_bit": True}

        def evaluate(self, parameters, config):
            return 0.5, 1, {}

    return lambda context: Client(context).to_client()


def start(strategy, app, arrays, rounds=2, clients=3):
    return strategy.start(grid_for(app, clients), ArrayRecord(arrays), num_rounds=rounds)


def run_workflow(strategy, app, rounds=2, clients=3, fit_workflow=None, grid=None):
    """Flower's legacy loop. Returns its History and the final weights as bytes."""
    grid = grid or grid_for(app, clients)
    base = next(iter(grid._contexts.values()))
    context = LegacyContext(copy.deepcopy(base), ServerConfig(num_rounds=rounds), strategy)
    DefaultWorkflow(fit_workflow)(grid, context)
    return context.history, [a.data for a in context.state.array_records["parameters"].values()]
