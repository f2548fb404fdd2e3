"""The legacy API (NumPyClient, flwr.server.strategy), in this process: python examples/legacy.py"""

import torch
from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import NDArrays, Scalar
from flwr.server import ServerConfig
from flwr.server.compat import start_grid
from flwr.server.strategy import FedAvg
from sklearn.datasets import load_digits
from torch import nn

from flwr_nmi import DriftMonitor, LegacyNMIStrategy, client_name_mod
from flwr_nmi.demo.grid import LocalGrid

CLIENTS = 4
PUBLIC = 400
IMAGES, LABELS = (torch.tensor(array) for array in load_digits(return_X_y=True))
IMAGES = IMAGES.float() / 16


def new_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


class DigitsClient(NumPyClient):
    def __init__(self, partition: int) -> None:
        self.model = new_model()
        self.rows = PUBLIC + LABELS[PUBLIC:].argsort().chunk(CLIENTS)[partition]  # label skew

    def get_parameters(self, config: dict[str, Scalar]) -> NDArrays:
        return [tensor.numpy() for tensor in self.model.state_dict().values()]

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        tensors = map(torch.tensor, parameters)
        self.model.load_state_dict(dict(zip(self.model.state_dict(), tensors, strict=True)))
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        for rows in self.rows[torch.randperm(len(self.rows))].split(16):
            optimizer.zero_grad()
            nn.functional.cross_entropy(self.model(IMAGES[rows]), LABELS[rows]).backward()
            optimizer.step()
        return self.get_parameters({}), len(self.rows), {}


def client_fn(context: Context) -> Client:
    return DigitsClient(int(context.node_config["partition-id"])).to_client()


if __name__ == "__main__":
    monitor = DriftMonitor(new_model(), IMAGES[:PUBLIC], log_dir="runs/legacy")
    strategy = LegacyNMIStrategy(FedAvg(fraction_evaluate=0.0), monitor)

    # An app returns ServerAppComponents(strategy=strategy) from its server_fn instead.
    app = ClientApp(client_fn, mods=[client_name_mod])
    grid = LocalGrid(
        app, {node: {"partition-id": node - 100} for node in range(100, 100 + CLIENTS)}
    )
    start_grid(grid=grid, strategy=strategy, config=ServerConfig(num_rounds=3))
