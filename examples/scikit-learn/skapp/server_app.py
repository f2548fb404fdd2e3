"""FedAvg, with the monitor around it."""

import numpy as np
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from flwr_nmi import DriftMonitor, NMIStrategy
from skapp.task import CLASSES, PIXELS, build, public_data

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    start = [np.zeros((CLASSES, PIXELS)), np.zeros(CLASSES)]

    monitor = DriftMonitor(build(start), public_data(), log_dir=str(context.run_config["log-dir"]))
    strategy = NMIStrategy(FedAvg(fraction_evaluate=0), monitor)

    strategy.start(grid, ArrayRecord(start), int(context.run_config["num-server-rounds"]))
