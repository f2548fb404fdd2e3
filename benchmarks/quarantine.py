"""Final accuracy under quarantine, beside Flower's own robust strategies."""

import argparse
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, FedMedian, FedTrimmedAvg, MultiKrum, Strategy

from benchmarks.data import fashion_mnist
from benchmarks.tables import machine, share, table
from benchmarks.validation.faults import REPORTED
from benchmarks.validation.federation import Federation, Setup
from benchmarks.validation.runner import add_cache_option, kept_in, run_all
from flwr_nmi import DriftMonitor, NMIStrategy, Quarantine, client_name_mod
from flwr_nmi.demo.grid import LocalGrid

_CLIENTS = 10
_FAULTY = (0, 1, 2)
_ROUNDS = 20
_MID_RUN = 9
_SEEDS = range(5)
_FAULTS = ("label flip", "label noise", "inverted inputs")
_ORACLE = "FedAvg without the faulty"
_OURS = "quarantine"
_UNLABELLED = "the same, no labels"


class _WithoutTheFaulty(FedAvg):
    def __init__(self, onset: int) -> None:
        super().__init__(fraction_evaluate=0)
        self._onset = onset

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        faulty = _FAULTY if server_round >= self._onset else ()
        rest = [reply for reply in replies if reply.metadata.src_node_id - 100 not in faulty]
        return super().aggregate_train(server_round, rest)


_RIVALS: Mapping[str, Callable[[], Strategy]] = {
    "FedAvg": lambda: FedAvg(fraction_evaluate=0),
    "FedMedian": lambda: FedMedian(fraction_evaluate=0),
    "FedTrimmedAvg": lambda: FedTrimmedAvg(fraction_evaluate=0, beta=0.3),
    "MultiKrum": lambda: MultiKrum(
        fraction_evaluate=0, num_malicious_nodes=3, num_nodes_to_select=7
    ),
}


@dataclass(frozen=True)
class Trial:
    alpha: float | None
    fault: str | None
    onset: int
    strategy: str
    seed: int


@dataclass(frozen=True)
class Result:
    """`rarest` is the accuracy on the class of which the sound clients hold least."""

    accuracy: float
    rarest: float
    healthy_left_out: float


def run(trial: Trial) -> Result:
    random.seed(trial.seed)  # Flower shuffles the clients with it, and their order rounds the sum
    federation = Federation(
        Setup("fashion", "mlp", trial.alpha, False, _CLIENTS, _CLIENTS, trial.seed)
    )
    public = federation.public, federation.public_labels
    monitor = DriftMonitor(
        federation.model, public[0] if trial.strategy == _UNLABELLED else public, strict=True
    )
    if trial.strategy in (_OURS, _UNLABELLED):
        strategy: Strategy = NMIStrategy(_RIVALS["FedAvg"](), monitor, Quarantine())
    else:
        strategy = _RIVALS.get(trial.strategy, lambda: _WithoutTheFaulty(trial.onset))()
    nodes = {100 + client: {"partition-id": client} for client in range(_CLIENTS)}
    grid = LocalGrid(_app(federation, trial), nodes)
    result = strategy.start(grid, ArrayRecord(torch_state_dict=dict(federation.initial)), _ROUNDS)

    images, labels = fashion_mnist("t10k")
    federation.model.load_state_dict(result.arrays.to_torch_state_dict())
    with torch.no_grad():
        is_right = (federation.model(images).argmax(dim=1) == labels).float()
    sound = [client for client in range(_CLIENTS) if not (trial.fault and client in _FAULTY)]
    rarest = torch.cat([federation.data[f"c{c}"][1] for c in sound]).bincount(minlength=10).argmin()
    turns = product(monitor.history, range(_CLIENTS))
    healthy = ((report, c) for report, c in turns if c in sound or report.round < trial.onset)
    left_out = [f"partition-{client}" in report.quarantined for report, client in healthy]
    return Result(
        float(is_right.mean()), float(is_right[labels == rarest].mean()), fmean(left_out or [0])
    )


def _app(federation: Federation, trial: Trial) -> ClientApp:
    app = ClientApp(mods=[client_name_mod])

    @app.train()
    def train(message: Message, context: Context) -> Message:
        client = int(context.node_config["partition-id"])
        number = int(str(message.content["config"]["server-round"]))
        is_faulty = client in _FAULTY and number >= trial.onset
        fault = REPORTED[trial.fault] if trial.fault and is_faulty else None
        start = message.content.array_records["arrays"].to_torch_state_dict()
        state = federation.train(f"c{client}", number, start, fault)
        metrics = MetricRecord({"num-examples": federation.sizes[f"c{client}"]})
        content = {"arrays": ArrayRecord(torch_state_dict=state), "metrics": metrics}
        return Message(RecordDict(content), reply_to=message)  # type: ignore[arg-type]

    return app


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quarantine", description=__doc__)
    add_cache_option(parser)
    trial_of = kept_in(parser.parse_args().cache / "quarantine", run)
    cases = [(None, _ROUNDS + 1), *((fault, _MID_RUN) for fault in _FAULTS), (_FAULTS[0], 1)]
    names = [*_RIVALS, _OURS, _UNLABELLED, _ORACLE]

    def trials(alpha: float | None, fault: str | None, onset: int, name: str) -> list[Trial]:
        # The oracle never sees a faulty update, so one run of it stands for every fault.
        trial = Trial(alpha, _FAULTS[0] if fault and name == _ORACLE else fault, onset, name, 0)
        return [replace(trial, seed=seed) for seed in _SEEDS]

    grid = product((None, 0.3), cases, names)
    everything = list(dict.fromkeys(t for a, case, name in grid for t in trials(a, *case, name)))
    results = dict(zip(everything, run_all("quarantine", trial_of, everything), strict=True))
    rows = []
    for alpha, (fault, onset) in product((None, 0.3), cases):
        found = {name: [results[t] for t in trials(alpha, fault, onset, name)] for name in names}
        means = ((fmean(r.accuracy for r in f), fmean(r.rarest for r in f)) for f in found.values())
        rows.append(
            [
                "IID" if alpha is None else f"Dirichlet {alpha}",
                f"{fault} from round {onset}" if fault else "none",
                *(f"{100 * overall:.1f} ({100 * rarest:.0f})" for overall, rarest in means),
                share(fmean(result.healthy_left_out for result in found[_OURS]), 1),
            ]
        )
    columns = ["split", "fault in 3 of 10", *names, "healthy turns left out"]
    print(machine(), table("Accuracy in percent (on the rarest class)", columns, rows), sep="\n")


if __name__ == "__main__":
    main()
