"""How time and memory grow with clients, samples and rounds. Memory needs Linux."""

import ctypes
import gc
import json
import re
import tracemalloc
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from flwr.app import ArrayRecord

from benchmarks import models
from benchmarks.data import fashion_mnist
from benchmarks.rounds import TrainedRound, observer, rounds_of, train_round
from benchmarks.tables import machine, table
from benchmarks.timing import race
from flwr_nmi import DriftMonitor
from flwr_nmi.flower.payload import from_record


def first_clients(trained: TrainedRound, count: int) -> TrainedRound:
    return replace(trained, clients=dict(list(trained.clients.items())[:count]))


def time_rows(trained: TrainedRound) -> Iterator[list[str]]:
    images = fashion_mnist("train")[0][-20_000:]
    fifty = first_clients(trained, 50)
    pairs = {
        "100 to 1,000 clients (2,000 samples)": [
            observer(first_clients(trained, count), images[:2_000]) for count in (100, 1_000)
        ],
        "2,000 to 20,000 samples (50 clients)": [
            observer(fifty, images[:count]) for count in (2_000, 20_000)
        ],
    }
    for name, (small, large) in pairs.items():
        low, high = race({"small": small, "large": large}, repeats=5).values()
        yield [name, f"{low:.2f} s", f"{high:.2f} s", f"{high / low:.1f}x"]


def peak_megabytes(trained: TrainedRound, clients: int, images: int) -> float:
    """The rise in resident memory over building a monitor and two rounds of Flower payloads."""
    states = first_clients(trained, clients).clients.values()
    payloads = [from_record(ArrayRecord(state)) for state in states]
    sent = {f"client-{i}": payloads[i % len(payloads)] for i in range(clients)}
    public = fashion_mnist("t10k")[0][:images]
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status_megabytes("VmRSS")
    observe = observer(replace(trained, clients=sent), public)  # type: ignore[arg-type]
    for _ in range(2):
        observe()
    return _status_megabytes("VmHWM") - before


def state_megabytes(trained: TrainedRound) -> float:
    """After three rounds, which the findings need to judge the clients."""
    monitor = DriftMonitor(trained.model, fashion_mnist("t10k")[0][:500])
    for number, start, end, clients in islice(rounds_of(trained), 3):
        monitor.observe(number, end, clients, previous_weights=start)
    return len(json.dumps(monitor.state_dict())) / 1e6


def kilobytes_a_round(trained: TrainedRound) -> float:
    observe = observer(first_clients(trained, 10), fashion_mnist("t10k")[0][:500])
    tracemalloc.start()
    sizes = []
    for rounds in (20, 500):
        for _ in range(rounds):
            observe()
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    return (sizes[1] - sizes[0]) / 500 / 1e3


def _status_megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1_024 / 1e6


def main() -> None:
    torch.manual_seed(0)
    mlp = train_round(models.mlp(), 1_000)
    resnet = train_round(models.resnet18(), 4, 32)
    wide = train_round(models.mlp(classes=256), 1_000)
    print(
        machine(),
        table("Time (MLP)", ["from, to", "small", "large", "ratio"], time_rows(mlp)),
        sep="\n",
    )
    cases = [("MLP (0.4 MB)", mlp, n, 2_000) for n in (10, 100, 1_000)]
    cases += [("MLP, 256 classes", wide, 1_000, 2_000)]
    cases += [("ResNet-18 (45 MB)", resnet, n, 200) for n in (10, 100)]
    rows = [
        [name, n, images, f"{peak_megabytes(t, n, images):.0f} MB"] for name, t, n, images in cases
    ]
    print(table("Memory", ["model", "clients", "images", "peak extra memory"], rows))
    print(f"The state of 1,000 clients and 256 classes is {state_megabytes(wide):.1f} MB.")
    print(
        f"Over 500 rounds of 10 clients, memory grows by {kilobytes_a_round(mlp):.1f} kB a round."
    )


if __name__ == "__main__":
    main()
