"""Run the reported federations under real monitors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import Subset, TensorDataset

from benchmarks.validation.bands import learners
from benchmarks.validation.bands.design import Design
from benchmarks.validation.bands.federation import (
    Federation,
    Round,
    cost_of_the_difference,
    split_rows,
)
from benchmarks.validation.bands.truth import Truth, truth_of
from flwr_nmi import Calibration, DriftMonitor, RoundReport

SERVER = "on the server"
MOD = "through nmi_mod"
CALIBRATED = "with calibration"


@dataclass(frozen=True)
class Outcome:
    """`mixes` are the clients' true ones in the last round. `cost` is that of their difference."""

    design: Design
    task: str
    truths: list[Truth]
    reports: list[RoundReport]
    mixes: dict[str, np.ndarray]
    cost: float


def run_live(mode: str, design: Design) -> Outcome:
    federation = Federation(design)
    monitor = _monitor_for(federation, mode)
    truths = []
    for played in federation.rounds():
        _observe(monitor, played, mode)
        truths.append(truth_of(design, played.number, played.counts))
    mixes = {f"c{index}": held / held.sum() for index, held in enumerate(played.counts)}
    cost = cost_of_the_difference(design, federation.quality(played.end)) if mode == SERVER else 0
    return Outcome(design, federation.source.task, truths, list(monitor.history), mixes, cost)


def _monitor_for(federation: Federation, mode: str) -> DriftMonitor:
    design = federation.design
    source = federation.source
    has_labels = design.has_labels and source.task != "embedding"

    def train_fn(model: nn.Module, dataset: Subset[Any]) -> None:
        x, y = dataset.dataset[dataset.indices]
        learners.train(model, x, y, source.task, design.training)

    calibration = None
    if mode == CALIBRATED:
        rows = np.concatenate(split_rows(design)[:2])
        calibration = Calibration(
            train_fn, TensorDataset(source.inputs[rows], source.targets[rows])
        )
    return DriftMonitor(
        federation.model,
        federation.public if has_labels else federation.watched_inputs,
        task=source.task,
        stand_in=design.stand_in,
        calibration=calibration,
        label_mix=True,
        strict=True,
    )


def _observe(monitor: DriftMonitor, played: Round, mode: str) -> None:
    weights = played.replies
    reported = {}
    if mode == MOD:
        reported = {name: monitor.score(own, played.start) for name, own in weights.items()}
        weights = {}
    report = monitor.observe(
        played.number,
        played.end,
        weights,
        previous_weights=played.start,
        num_examples=played.sizes,
        reported=reported,
    )
    # The outcomes are kept on disk, and NMI between the clients would be most of them.
    clients = {name: replace(score, peer_nmi=None) for name, score in report.clients.items()}
    monitor.history[-1] = replace(report, clients=clients)
