import torch
from client_app import samples
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn

from flwr_nmi import DriftMonitor, NMIStrategy, Quarantine

app = ServerApp()


@app.main()
def main(grid, context):
    torch.manual_seed(0)
    model = nn.Linear(8, 4)
    public_data = tuple(map(torch.tensor, samples(seed=99)))
    monitor = DriftMonitor(model, public_data, log_dir=context.run_config["log-dir"], resume=True)
    inner = FedAvg(fraction_evaluate=0, min_train_nodes=3, min_available_nodes=3)
    strategy = NMIStrategy(inner, monitor, Quarantine())
    strategy.start(grid, ArrayRecord(model.state_dict()), context.run_config["rounds"])
