"""What `flwr-nmi demo` runs and prints."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from flwr_nmi.demo.federation import CLASSES, CLIENTS, PUBLIC_SAMPLES, Scenario, federate
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.rounds.quarantine import Quarantine
from flwr_nmi.runtime.text import show_nmi
from flwr_nmi.views.console import alert_lines, quarantine_lines, round_lines
from flwr_nmi.views.phrases import band_text, groups_text
from flwr_nmi.views.tables import figure

_SPLITS = {"IID": 10, "5 classes": 5, "2 classes": 2, "1 class": 1}
_ROUNDS = 5
_FAULT_ROUNDS = 14
_BAD_CLIENT = 3
_BAD_FROM = 9
_SWAPPED = (3, 7)
_ROW = "{:<13}{:<10}{:<12}{:<20}{:<17}{}"
_FLIPPERS = (3, 4, 5, 6)


def run_tour(folder: Path) -> Path:
    """Leave a log for each federation under `folder`, and return that of the bad client's."""
    logging.disable(logging.WARNING)  # Flower's own log would drown the tour
    try:
        _compare_splits(folder)
        log_path = _spoil_one_client(folder)
        _find_groups(folder)
        _compare_quarantine(folder)
        _explain_a_failed_run(folder)
    finally:
        logging.disable(logging.NOTSET)
    return log_path


def _compare_splits(folder: Path) -> None:
    print(f"\nFedAvg on digits, with {CLIENTS} clients and {PUBLIC_SAMPLES} public samples.")
    print(f"\n1. How heterogeneous is the data? After {_ROUNDS} rounds:\n")
    columns = "band", "label skew", "NMI on predictions", "NMI on features", "accuracy"
    print(_ROW.format("each client", *columns))
    for name, classes in _SPLITS.items():
        last = _last_round(Scenario(name.lower().replace(" ", "-"), _ROUNDS, classes), folder)
        scores = show_nmi(last.prediction_nmi), show_nmi(last.nmi)
        cells = last.band or "-", figure(last.skew), *scores, figure(last.accuracy)
        print(_ROW.format(name, *cells), flush=True)


def _spoil_one_client(folder: Path) -> Path:
    print(f"\n2. Who went wrong, and why? partition-{_BAD_CLIENT} mixes up two classes:\n")

    def swap(client: int, number: int, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        is_bad = client == _BAD_CLIENT and number >= _BAD_FROM
        is_swapped = torch.isin(labels, torch.tensor(_SWAPPED)) & is_bad
        return images, torch.where(is_swapped, sum(_SWAPPED) - labels, labels)

    scenario = Scenario("bad-client", _FAULT_ROUNDS, spoil=swap)
    log_path = federate(scenario, folder, _print_if_news).log_path
    assert log_path
    return log_path


def _find_groups(folder: Path) -> None:
    print("\n3. Which clients are alike? Each third holds its images at another angle:\n")

    def turn(client: int, number: int, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return images.reshape(-1, 8, 8).rot90(client % 3, (1, 2)).flatten(1), labels

    last = _last_round(Scenario("groups", _ROUNDS, spoil=turn), folder)
    print(f"  Heterogeneity: {band_text(last)}.")
    print("  " + groups_text(last).replace("; ", "\n  "), flush=True)


def _compare_quarantine(folder: Path) -> None:
    print(f"\n4. What can be done? Four clients' labels flip in round {_BAD_FROM}:\n")

    def flip(client: int, number: int, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        is_bad = client in _FLIPPERS and number >= _BAD_FROM
        return images, CLASSES - 1 - labels if is_bad else labels

    for name, quarantine in (("no-quarantine", None), ("quarantine", Quarantine())):
        last = _last_round(Scenario(name, _FAULT_ROUNDS, spoil=flip, quarantine=quarantine), folder)
        how = "with quarantine" if quarantine else "without quarantine"
        print(f"  accuracy in round {last.round}, {how}: {last.accuracy:.2f}", flush=True)
    print(*quarantine_lines(last), sep="\n")


def _explain_a_failed_run(folder: Path) -> None:
    print("\n5. Why is it not learning? The clients forget to load the global model:\n")
    federate(Scenario("not-learning", 3, loads_the_global_model=False), folder, _print_if_news)


def _last_round(scenario: Scenario, folder: Path) -> RoundReport:
    return federate(scenario, folder, on_round=lambda _: None).history[-1]


def _print_if_news(report: RoundReport) -> None:
    if report.alerts:
        print(round_lines(report)[0], *alert_lines(report), sep="\n", flush=True)
