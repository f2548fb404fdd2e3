"""Sweep the quickstart over splits, strategies and local epochs, into a table and a figure."""

import argparse
from collections.abc import Callable, Mapping
from itertools import cycle, product
from pathlib import Path

from flwr.serverapp.strategy import FedAvg, FedMedian, FedProx, Strategy
from in_process import SPLITS, run, run_config, silence_the_libraries
from matplotlib.figure import Figure

from flwr_nmi import to_dataframe
from flwr_nmi.cli import main as flwr_nmi

USUAL_SPLITS = ["iid", "dirichlet-0.3", "unequal-sizes", "rotations", "labelling-rules"]
STRATEGIES: Mapping[str, Callable[[], Strategy]] = {
    "FedAvg": lambda: FedAvg(fraction_evaluate=0),
    "FedProx": lambda: FedProx(fraction_evaluate=0, proximal_mu=0.5),
    "FedMedian": lambda: FedMedian(fraction_evaluate=0),
}
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7")
DASHES = ("-", "--", ":")  # so that the lines tell apart in grey too


def run_all(options: argparse.Namespace) -> list[Path]:
    """Return each run's log."""
    logs = []
    grid = product(options.splits, options.strategies, options.local_epochs, range(options.seeds))
    for split, strategy, epochs, seed in grid:
        config = run_config(split, {"local-epochs": epochs, "seed": seed})
        tags = {"split": split, "epochs": epochs, "seed": seed}
        monitor = run(
            config, STRATEGIES[strategy](), options.rounds, log_dir=options.folder, tags=tags
        )
        assert monitor.log_path
        logs.append(monitor.log_path)
    return logs


def draw(logs: list[Path], splits: list[str]) -> Figure:
    """Accuracy and NMI by round: the mean over the seeds, and one standard deviation around it."""
    rounds = to_dataframe(logs).drop_duplicates(["strategy", "split", "epochs", "seed", "round"])
    figure = Figure(figsize=(max(7, 1.4 * len(splits)), 3.3), layout="constrained")
    panels = figure.subplots(2, len(splits), sharex=True, sharey="row", squeeze=False)
    for row, column in zip(panels, ("round_accuracy", "round_prediction_nmi"), strict=True):
        for panel, split in zip(row, splits, strict=True):
            settings = rounds[rounds.split == split].groupby(["strategy", "epochs"], sort=False)
            styles = zip(cycle(COLOURS), cycle(DASHES))
            for ((strategy, epochs), runs), (colour, dash) in zip(settings, styles, strict=False):
                mean = runs.groupby("round")[column].mean()
                std = runs.groupby("round")[column].std()
                panel.plot(mean, dash, color=colour, label=f"{strategy}, epochs: {epochs}")
                panel.fill_between(
                    mean.index, mean - std, mean + std, color=colour, alpha=0.2, lw=0
                )
            panel.spines[["top", "right"]].set_visible(False)
    for top, bottom, split in zip(*panels, splits, strict=True):
        top.set_title(split, fontsize="medium")
        bottom.set_xlabel("round")
    panels[0, 0].set(ylabel="accuracy", ylim=(0, 1))
    panels[1, 0].set(ylabel="NMI on\npredictions")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", nargs="+", choices=SPLITS, default=USUAL_SPLITS)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=list(STRATEGIES))
    parser.add_argument("--local-epochs", nargs="+", type=int, default=[3], metavar="N")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--folder", type=Path, default="runs/sweep")
    options = parser.parse_args()
    silence_the_libraries()
    logs = run_all(options)
    by = ["--by=split", "--by=strategy", "--by=epochs"]
    flwr_nmi(["compare", *map(str, logs), *by, "--format=markdown"])
    figure = draw(logs, options.splits)
    for name in ("sweep.pdf", "sweep.png"):
        figure.savefig(options.folder / name, dpi=150)
    print(f"\nFigure: {options.folder / 'sweep.pdf'}")


if __name__ == "__main__":
    main()
