"""`nmi`, `ami` and `cka` alone, beside scikit-learn and torchmetrics."""

import timeit
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from sklearn import metrics
from torchmetrics.functional import clustering

import flwr_nmi
from benchmarks.tables import machine, table


def milliseconds(function: Callable[[], object]) -> float:
    timer = timeit.Timer(function)
    calls, seconds = timer.autorange()
    return 1e3 * min([seconds, *timer.repeat(2 if seconds < 5 else 0, calls)]) / calls


def rows(samples: int) -> Iterator[list[str]]:
    rng = np.random.default_rng(0)
    u = rng.integers(10, size=samples)
    v = np.where(rng.random(samples) < 0.7, u, rng.integers(10, size=samples))
    tensors = torch.tensor(u), torch.tensor(v)
    contests = {
        "nmi": (flwr_nmi.nmi, "normalized_mutual_info_score", "geometric"),
        "ami": (flwr_nmi.ami, "adjusted_mutual_info_score", "max"),
    }
    for name, (function, their_name, average) in contests.items():
        ours = milliseconds(partial(function, u, v))
        theirs = (
            milliseconds(partial(getattr(library, their_name), *labels, average_method=average))
            for library, labels in ((metrics, (u, v)), (clustering, tensors))
        )
        yield [
            name,
            f"{samples:,}",
            f"{ours:.3f} ms",
            *(f"{t:,.2f} ms ({t / ours:,.0f}x)" for t in theirs),
        ]
    x, y = rng.standard_normal((2, samples, 64), np.float32)
    ours = milliseconds(partial(flwr_nmi.cka, x, y))
    yield ["cka, 64 wide", f"{samples:,}", f"{ours:.3f} ms", "not offered", "not offered"]


if __name__ == "__main__":
    columns = ["metric", "samples", "flwr_nmi", "scikit-learn", "torchmetrics"]
    print(machine(), table("Metrics", columns, [*rows(1_000), *rows(100_000)]), sep="\n")
