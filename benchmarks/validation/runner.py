"""Run trials on every core, and keep each result so that an interrupted study can go on."""

import argparse
import hashlib
import logging
import multiprocessing
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from threadpoolctl import threadpool_limits

from benchmarks.validation.studies import Job, studies

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Study:
    """The tuning runs or the reported ones. Each is trained once, and replayed from `cache`."""

    cache: Path
    tuning: bool

    def jobs(self, part: str) -> list[Job]:
        return studies(self.tuning)[part]


def add_cache_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache",
        type=Path,
        default="runs/validation",
        help="finished trials; after changing a rule, delete its folder `reports`",
    )


def run_all(title: str, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    results = []
    with multiprocessing.get_context("spawn").Pool(initializer=_prepare_worker) as pool:
        for result in pool.imap(function, items):
            results.append(result)
            print(f"\r{title}: {len(results)}/{len(items)}", end="", file=sys.stderr)
    print(file=sys.stderr)
    return results


def kept_in(folder: Path, function: Callable[[Item], Result]) -> Callable[[Item], Result]:
    """`function`, run once for each item, whose result is then read from `folder`."""
    return partial(_run_or_recall, folder, function)


def path_for(folder: Path, item: object) -> Path:
    return folder / f"{hashlib.sha256(repr(item).encode()).hexdigest()[:16]}.pickle"


def _prepare_worker() -> None:
    logging.disable(logging.ERROR)
    torch.set_flush_denormal(True)  # a converged model's tiny gradients are very slow otherwise
    torch.set_num_threads(1)
    threadpool_limits(1)


def _run_or_recall(folder: Path, function: Callable[[Any], Any], item: object) -> Any:
    path = path_for(folder, item)
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".part")
        unfinished.write_bytes(pickle.dumps(function(item)))
        unfinished.replace(path)
    return pickle.loads(path.read_bytes())
