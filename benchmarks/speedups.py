"""What each speed-up gains, on the row of the speed benchmark that it is for."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

from benchmarks.language import lora_round
from benchmarks.rounds import TrainedRound, observer
from benchmarks.speed import prepare
from benchmarks.tables import machine, table
from benchmarks.timing import race
from flwr_nmi.backend.probing import planning

# Each row's speed-ups, and how often a round is timed.
_ROWS = {
    "lenet": (["max pooling", "convolutions"], 3),
    "resnet": (["convolutions"], 3),
    "resnet-last-block": (["frozen prefix"], 3),
    "lora": (["batching by length", "sampled head"], 1),
    "mlp": (["frozen prefix"], 21),  # the only one that it gets, and which must cost it nothing
}


def observer_without(speedup: str, trained: TrainedRound, public: Any) -> Callable[[], object]:
    with patch.dict(planning.OF_BATCHES), patch.dict(planning.OF_PASSES):
        for listed in (planning.OF_BATCHES, planning.OF_PASSES):
            listed.pop(speedup, None)
        return observer(trained, public)


def measure(name: str, speedups: Sequence[str], repeats: int) -> Iterator[list[str]]:
    trained, public = lora_round() if name == "lora" else prepare(name)
    calls = {speedup: observer_without(speedup, trained, public) for speedup in speedups}
    seconds = race({"all": observer(trained, public), **calls}, repeats)
    for speedup in speedups:
        yield [speedup, name, f"{1 - seconds['all'] / seconds[speedup]:.0%}"]


if __name__ == "__main__":
    rows = [row for name, options in _ROWS.items() for row in measure(name, *options)]
    print(machine(), table("Speed-ups", ["speed-up", "model", "time saved"], rows), sep="\n")
