"""Sweep the quickstart over splits, strategies and seeds, and end in a table and a figure."""

import argparse
import logging
import random
import tomllib
from collections.abc import Callable, Mapping
from itertools import product
from pathlib import Path
from typing import Any

import datasets
import torch
from flwr.app import ArrayRecord, Context, RecordDict
from flwr.serverapp.strategy import FedAvg, FedMedian, FedProx, Strategy
from matplotlib.figure import Figure
from quickstart.client_app import app
from quickstart.data import count_classes, load_public
from quickstart.model import Net

from flwr_nmi import DriftMonitor, NMIStrategy, to_dataframe
from flwr_nmi.cli import main as flwr_nmi
from flwr_nmi.demo.grid import LocalGrid

CLIENTS = 8
SPLITS: Mapping[str, Mapping[str, Any]] = {
    "IID": {"partitioner": "iid"},
    "label": {"partitioner": "dirichlet", "dirichlet-alpha": 0.3},
    "quantity": {"partitioner": "quantity"},
    "feature": {"partitioner": "iid", "scanners": 2},
    "concept": {"partitioner": "iid", "label-rules": 2},
}
STRATEGIES: Mapping[str, Callable[[], Strategy]] = {
    "FedAvg": lambda: FedAvg(fraction_evaluate=0),
    "FedProx": lambda: FedProx(fraction_evaluate=0, proximal_mu=0.5),
    "FedMedian": lambda: FedMedian(fraction_evaluate=0),
}
LINES = (("#0072B2", "-"), ("#D55E00", "--"), ("#009E73", ":"))  # they tell apart in grey too


def run(split: str, strategy: str, seed: int, rounds: int, folder: Path) -> Path:
    """One federation in this process. Returns its log."""
    project = tomllib.loads(Path(__file__).with_name("pyproject.toml").read_text())
    config = project["tool"]["flwr"]["app"]["config"] | {**SPLITS[split], "seed": seed}
    context = Context(0, 0, {}, RecordDict(), config)
    public_data = load_public(context)
    torch.manual_seed(seed)
    random.seed(seed)  # Flower samples the clients with it
    model = Net(public_data.tensors[0].shape[1], count_classes(context))

    monitor = DriftMonitor(model, public_data, log_dir=folder, tags={"split": split, "seed": seed})
    wrapped = NMIStrategy(STRATEGIES[strategy](), monitor)

    nodes = {100 + i: {"partition-id": i, "num-partitions": CLIENTS} for i in range(CLIENTS)}
    wrapped.start(LocalGrid(app, nodes, config), ArrayRecord(model.state_dict()), rounds)
    assert monitor.log_path
    return monitor.log_path


def draw(logs: list[Path]) -> Figure:
    """Accuracy and NMI by round: the mean over the seeds, in a band of one standard deviation."""
    rounds = to_dataframe(logs).drop_duplicates(["run", "round"])
    figure = Figure(figsize=(7, 3.1), layout="constrained")
    panels = figure.subplots(2, len(SPLITS), sharex=True, sharey="row")
    for row, column in zip(panels, ("round_accuracy", "round_nmi"), strict=True):
        for panel, split in zip(row, SPLITS, strict=True):
            for strategy, (colour, dash) in zip(STRATEGIES, LINES, strict=True):
                runs = rounds[(rounds.split == split) & (rounds.strategy == strategy)]
                by_round = runs.groupby("round")[column]
                mean, std = by_round.mean(), by_round.std()
                panel.plot(mean, dash, color=colour, label=strategy)
                panel.fill_between(
                    mean.index, mean - std, mean + std, color=colour, alpha=0.2, lw=0
                )
            panel.spines[["top", "right"]].set_visible(False)
    for top, bottom, split in zip(*panels, SPLITS, strict=True):
        top.set_title(split if split == "IID" else f"{split} skew", fontsize="medium")
        bottom.set_xlabel("round")
    panels[0, 0].set(ylabel="accuracy", ylim=(0, 1))
    panels[1, 0].set(ylabel="NMI")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--folder", type=Path, default="runs/sweep")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()
    grid = product(SPLITS, STRATEGIES, range(options.seeds))
    logs = [run(split, name, seed, options.rounds, options.folder) for split, name, seed in grid]
    flwr_nmi(["compare", *map(str, logs), "--by=split", "--by=strategy", "--format=markdown"])
    figure = draw(logs)
    for name in ("sweep.pdf", "sweep.png"):
        figure.savefig(options.folder / name, dpi=150)
    print(f"\nFigure: {options.folder / 'sweep.pdf'}")


if __name__ == "__main__":
    main()
