"""What `flwr-nmi demo` runs and prints."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flwr_nmi.demo.federation import CLIENTS, PUBLIC_SAMPLES, federate
from flwr_nmi.records import RoundReport
from flwr_nmi.text import show_nmi
from flwr_nmi.views.console import alert_lines, round_lines

_SPLITS = {"IID": 10, "5 classes": 5, "2 classes": 2, "1 class": 1}
_ROUNDS = 5
_BAD_CLIENT, _BAD_FROM, _FAULT_ROUNDS = 3, 9, 14


def run_tour(folder: Path) -> Path:
    """Leave a log for each federation under `folder`, and return the last one's path."""
    with _without_flowers_log():
        _compare_splits(folder)
        return _spoil_one_client(folder)


def _compare_splits(folder: Path) -> None:
    print(
        f"\nFedAvg on digits: {CLIENTS} clients, {PUBLIC_SAMPLES} public samples. NMI and band:\n"
    )
    print(" ".join(["each client ", *(f"round {n + 1:<7}" for n in range(_ROUNDS))]).rstrip())

    def print_cell(report: RoundReport) -> None:
        cell = report.status if report.nmi is None else f"{show_nmi(report.nmi)} {report.band}"
        print(f" {cell:<13}" if report.round < _ROUNDS else f" {cell}\n", end="", flush=True)

    for name, classes in _SPLITS.items():
        print(f"{name:<12}", end="", flush=True)
        federate(classes, _ROUNDS, folder / name.lower().replace(" ", "-"), print_cell)
    print("\nA band reads this round's drift, so it rises toward iid as training converges.")


def _spoil_one_client(folder: Path) -> Path:
    print(f"\nNow IID again, but partition-{_BAD_CLIENT}'s labels flip in round {_BAD_FROM}:\n")

    def print_round(report: RoundReport) -> None:
        if report.alerts or abs(report.round - _BAD_FROM) <= 1:
            print(*round_lines(report), *alert_lines(report), sep="\n", flush=True)

    flips = {_BAD_CLIENT: _BAD_FROM}
    monitor = federate(_SPLITS["IID"], _FAULT_ROUNDS, folder / "bad-client", print_round, flips)
    assert monitor.log_path
    return monitor.log_path


@contextmanager
def _without_flowers_log() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
