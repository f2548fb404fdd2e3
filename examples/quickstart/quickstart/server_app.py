"""The ServerApp. Monitoring is the two lines in the middle."""

import torch
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from flwr_nmi import DriftMonitor, NMIStrategy, Quarantine
from quickstart.data import count_classes, load_public
from quickstart.model import Net

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    public_data = load_public(context)
    torch.manual_seed(int(config["seed"]))
    model = Net(public_data.tensors[0].shape[1], count_classes(context))
    log_dir = str(config["log-dir"])
    resume = bool(config["resume"])
    quarantine = Quarantine() if config["quarantine"] else None

    monitor = DriftMonitor(model, public_data, log_dir=log_dir, resume=resume)
    strategy = NMIStrategy(
        FedAvg(fraction_evaluate=float(config["fraction-evaluate"])), monitor, quarantine
    )

    rounds = int(config["num-server-rounds"])
    strategy.start(grid=grid, initial_arrays=ArrayRecord(model.state_dict()), num_rounds=rounds)
