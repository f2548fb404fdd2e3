"""What churn, more classes, each option and the client mod cost."""

import json
import pickle
import random
import tempfile
from collections.abc import Callable
from itertools import count

import torch

from benchmarks import models
from benchmarks.data import fashion_mnist
from benchmarks.rounds import TrainedRound, observer, rounds_of, train_round
from benchmarks.tables import machine, table
from benchmarks.timing import race
from flwr_nmi import ClientScore, DriftMonitor, Quarantine, Status

_NEWCOMERS = 200


def churn_table(trained: TrainedRound, folder: str) -> str:
    def after(past: int) -> tuple[DriftMonitor, Callable[[], object]]:
        monitor = DriftMonitor(trained.model, fashion_mnist("t10k")[0][:500], log_dir=folder)
        numbers = count(1)
        rng = random.Random(0)

        def one_round() -> None:
            number = next(numbers)
            names = monitor.name_nodes(
                {f"{number}-{i}": f"site {number}-{i}" for i in range(_NEWCOMERS)}
            )
            scores = {name: _self_scored(rng) for name in names.values()}
            monitor.observe(number, trained.end, {}, previous_weights=trained.end, reported=scores)

        for _ in range(past // _NEWCOMERS):
            one_round()
        return monitor, one_round

    runs = {f"{past:,}": after(past) for past in (2_000, 40_000)}
    seconds = race({name: one_round for name, (_, one_round) in runs.items()}, repeats=21)
    rows = [
        [
            name,
            f"{1e3 * seconds[name]:.0f} ms",
            f"{len(json.dumps(monitor.state_dict())) / 1e6:.1f} MB",
        ]
        for name, (monitor, _) in runs.items()
    ]
    title = f"{_NEWCOMERS} new self-scored clients a round, with a log"
    return table(title, ["past clients", "a round", "state"], rows)


def classes_table() -> str:
    public = fashion_mnist("t10k")[0][:2_000]
    calls = {str(k): observer(train_round(models.mlp(classes=k), 50), public) for k in (10, 100)}
    rows = [[classes, f"{seconds:.3f} s"] for classes, seconds in race(calls, repeats=5).items()]
    return table("MLP, 50 clients", ["classes", "a round"], rows)


def options_table(trained: TrainedRound) -> str:
    public = fashion_mnist("t10k")[0][:2_000]

    def five_rounds(quarantine: Quarantine | None = None, **options: int) -> Callable[[], None]:
        monitor = DriftMonitor(trained.model, public, **options)  # type: ignore[arg-type]
        rounds = rounds_of(trained)

        def run() -> None:
            for _ in range(5):
                (number, start, end, clients) = next(rounds)
                screening = None
                if quarantine:
                    _, screening = monitor.screen(
                        number, clients, quarantine, previous_weights=start
                    )
                monitor.observe(number, end, clients, previous_weights=start, screening=screening)

        return run

    calls = {
        "default": five_rounds(),
        "max_clients=10": five_rounds(max_clients=10),
        "every=5": five_rounds(every=5),
        "quarantine": five_rounds(Quarantine()),
        "quarantine, every=5": five_rounds(Quarantine(), every=5),
    }
    seconds = race(calls, repeats=3)
    rows = [[name, f"{value / seconds['default']:.2f}x"] for name, value in seconds.items()]
    return table("MLP, 50 clients", ["option", "time"], rows)


def mod_size(trained: TrainedRound) -> str:
    public = fashion_mnist("t10k")[0][:500].clone()
    sent = len(pickle.dumps(DriftMonitor(trained.model, public).for_clients()))
    needed = public.nbytes + sum(tensor.nbytes for tensor in trained.end.values())
    return f"nmi_mod pickles to {sent / 1e6:.2f} MB, for {needed / 1e6:.2f} MB of model and data."


def _self_scored(rng: random.Random) -> ClientScore:
    drift = rng.lognormvariate(-2, 0.1)
    return ClientScore(
        Status.OK,
        nmi=1 - drift,
        cka=1 - drift**2,
        update_norm=4 * drift,
        output_shift=drift,
        reversal=rng.gauss(-0.3, 0.05),
        unexplained_shift=drift / 3,
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    mlp = train_round(models.mlp(), 50)
    with tempfile.TemporaryDirectory() as scratch:
        print(machine(), churn_table(mlp, scratch), sep="\n")
    print(classes_table(), options_table(mlp), mod_size(mlp), sep="\n")
