"""Tell whose inputs are unlike the others', by the signal `input_novelty`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

import numpy as np

from flwr_nmi.findings.client_table import ALL_CLIENTS, ClientTable
from flwr_nmi.records.reports import ClientScore, Evidence

_BY_SIZE = 0.25  # novelty grows with this power of a client's size, as more steps add more noise
_NEW_TURN = 0.3  # the weight of a client's latest turn in its smoothed novelty
_ALIKE = 0.05  # up to this, a client's inputs are like its peers'
_OTHER = 0.35  # beyond this they are not. Between the two, it cannot be told


@dataclass(frozen=True)
class Novelty:
    """The log of a client's input novelty over its peers': in this turn, and before."""

    latest: float
    usual: float | None

    @property
    def smoothed(self) -> float:
        if self.usual is None:
            return self.latest
        return self.usual + _NEW_TURN * (self.latest - self.usual)

    @property
    def is_alike(self) -> bool:
        return max(self.latest, self.smoothed) <= _ALIKE

    @property
    def is_other(self) -> bool:
        return self.smoothed > _OTHER

    @property
    def has_risen(self) -> bool:
        return self.usual is not None and self.latest > max(self.usual, 0) + _OTHER

    @property
    def evidence(self) -> Evidence:
        ratio = math.exp(max(self.latest, self.smoothed))
        return Evidence("its input novelty, over its peers'", ratio, math.exp(_ALIKE), True)


def compare_inputs(clients: Mapping[str, ClientScore], past: ClientTable) -> dict[str, Novelty]:
    """The peers are the half of the clients that do least harm on the public data."""
    knows_sizes = all(score.num_examples for score in clients.values())
    logs = {}
    for name, score in clients.items():
        if score.input_novelty:
            size = score.num_examples if knows_sizes else None
            logs[name] = math.log(score.input_novelty) - _BY_SIZE * math.log(size or 1)
    if len(logs) < 2:
        return {}
    least_harmful_first = sorted(logs, key=lambda name: clients[name].harm or 0.0)
    peers = median(logs[name] for name in least_harmful_first[: (len(logs) + 1) // 2])
    usual = past.recall("novelty", list(logs)).tolist()
    return {
        name: Novelty(value - peers, before if name in past else None)
        for (name, value), before in zip(logs.items(), usual, strict=True)
    }


def remember_inputs(past: ClientTable, found: Mapping[str, Novelty], number: int) -> ClientTable:
    smoothed = np.array([novelty.smoothed for novelty in found.values()], np.float32)
    return past.with_rows(number, list(found), ALL_CLIENTS, novelty=smoothed)
