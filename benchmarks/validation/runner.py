"""Run trials on every core, and keep each result so that an interrupted study can go on."""

import multiprocessing
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple
from functools import partial
from itertools import product
from pathlib import Path
from typing import TypeVar

import torch
from threadpoolctl import threadpool_limits

from benchmarks.validation.federation import Setup

Result = TypeVar("Result")


def setups(alphas: Iterable[float | None], seeds: Iterable[int]) -> list[Setup]:
    """Both data sets, models and starts; 10 clients that all take part, and 6 out of 20."""
    grid = product(
        seeds, ("fashion", "digits"), ("mlp", "cnn"), alphas, (False, True), ((10, 10), (20, 6))
    )
    return [
        Setup(dataset, model, alpha, pretrained, *sizes, seed)
        for seed, dataset, model, alpha, pretrained, sizes in grid
    ]


def run_all(
    trial: Callable[[Setup], Result], chosen: Sequence[Setup], folder: Path
) -> list[Result]:
    folder.mkdir(parents=True, exist_ok=True)
    results = []
    with multiprocessing.get_context("spawn").Pool(initializer=_one_thread) as pool:
        for result in pool.imap(partial(_run_or_recall, trial, folder), chosen):
            results.append(result)
            print(f"\r{trial.__name__}: {len(results)}/{len(chosen)}", end="", file=sys.stderr)
    print(file=sys.stderr)
    return results


def _one_thread() -> None:
    torch.set_num_threads(1)
    threadpool_limits(1)


def _run_or_recall(trial: Callable[[Setup], Result], folder: Path, setup: Setup) -> Result:
    path = folder / f"{'-'.join(map(str, (trial.__name__, *astuple(setup))))}.pickle"
    if not path.exists():
        unfinished = path.with_suffix(".part")
        unfinished.write_bytes(pickle.dumps(trial(setup)))
        unfinished.replace(path)
    result: Result = pickle.loads(path.read_bytes())
    return result
