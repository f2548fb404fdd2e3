"""Deal the same data out in several ways, and print what the monitor reads beside the truth."""

from typing import Any

import numpy as np
from flwr.app import Context, RecordDict
from flwr.serverapp.strategy import FedAvg
from in_process import NODES, SPLITS, run, run_config, silence_the_libraries
from quickstart.data import count_classes, load_partition

ROUNDS = 10
ROW = "{:<17}{:<11}{:<10}{:<21}{:<20}{:<17}{}"


def true_skew(config: dict[str, Any]) -> float:
    """The mean total variation between a client's mix of labels and the federation's."""
    contexts = [Context(0, 0, dict(node), RecordDict(), config) for node in NODES.values()]
    classes = count_classes(contexts[0])
    counts = np.array([load_partition(each)[1].bincount(minlength=classes) for each in contexts])
    mixes = counts / counts.sum(axis=1, keepdims=True)
    return float(np.abs(mixes - counts.sum(axis=0) / counts.sum()).sum(axis=1).mean() / 2)


def shown(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def main() -> None:
    silence_the_libraries()
    columns = "true skew", "band", "label skew", "NMI on predictions", "NMI on features"
    print(ROW.format("split", *columns, "accuracy"))
    for split in SPLITS:
        config = run_config(split, {})
        last = run(config, FedAvg(fraction_evaluate=0), ROUNDS).history[-1]
        low, high = map(shown, last.skew_interval or (None, None))
        skew = f"{shown(last.skew)} ({low} to {high})"
        figures = map(shown, (last.prediction_nmi, last.nmi, last.accuracy))
        print(ROW.format(split, shown(true_skew(config)), last.band or "-", skew, *figures))


if __name__ == "__main__":
    main()
