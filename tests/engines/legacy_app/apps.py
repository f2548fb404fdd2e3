import numpy as np
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.serverapp import ServerApp


class NoisyClient(NumPyClient):
    def fit(self, parameters, config):
        rng = np.random.default_rng()
        return [array + rng.normal(0, 0.01, array.shape) for array in parameters], 100, {}


def server_fn(context):
    import torch  # here, so that the clients start quickly

    from flwr_nmi import DriftMonitor, LegacyNMIStrategy

    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
    initial = ndarrays_to_parameters([tensor.numpy() for tensor in model.state_dict().values()])
    monitor = DriftMonitor(model, torch.randn(100, 8), log_dir=context.run_config["log-dir"])
    strategy = FedAvg(fraction_evaluate=0, initial_parameters=initial)
    monitored = LegacyNMIStrategy(strategy, monitor, background=True)
    return ServerAppComponents(strategy=monitored, config=ServerConfig(num_rounds=2))


client_app = ClientApp(client_fn=lambda context: NoisyClient().to_client())
server_app = ServerApp(server_fn=server_fn)
