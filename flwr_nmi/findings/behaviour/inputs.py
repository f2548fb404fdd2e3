"""Tell whose inputs are unlike the others', by the signal `input_novelty`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

import numpy as np

from flwr_nmi.findings.behaviour.alarms import Alarm
from flwr_nmi.findings.client_table import ALL_CLIENTS, ClientTable
from flwr_nmi.records.problems import Evidence
from flwr_nmi.records.reports import ClientScore

_BY_SIZE = 0.25  # novelty grows with this power of a client's size, as more steps add more noise
_NEW_TURN = 0.3  # the weight of a client's latest turn in its smoothed novelty
_ALIKE = 0.05  # up to this, a client's inputs are like its peers'
_OTHER = 0.35  # beyond this they are not. Between the two, it cannot be told
_SHARP_RISE = (1.5, 2.5)  # shows new inputs by itself: in two turns running, and at once


@dataclass(frozen=True)
class Novelty:
    """The log of a client's input novelty over its peers', in this turn and smoothed over turns.

    `rise` is how far it has just risen above both its peers' and its own usual one.
    """

    latest: float
    smoothed: float
    rise: float

    @property
    def is_alike(self) -> bool:
        return max(self.latest, self.smoothed) <= _ALIKE

    @property
    def is_other(self) -> bool:
        return self.smoothed > _OTHER

    @property
    def has_risen(self) -> bool:
        return self.rise > _OTHER

    @property
    def alarm(self) -> Alarm:
        text = "its update points to other inputs than before"
        return Alarm.of(self.rise, _SHARP_RISE, text, self.evidence)

    @property
    def evidence(self) -> Evidence:
        ratio = math.exp(max(self.latest, self.smoothed))
        return Evidence("its input novelty, over its peers'", ratio, math.exp(_ALIKE), True)


def compare_inputs(
    clients: Mapping[str, ClientScore], past: ClientTable, number: int
) -> tuple[dict[str, Novelty], ClientTable]:
    """Return each client's novelty, and the table of their usual ones after round `number`.

    The peers are the half of the clients that do least harm on the public data.
    """
    knows_sizes = all(score.num_examples for score in clients.values())
    logs = {}
    for name, score in clients.items():
        if score.input_novelty:
            size = score.num_examples if knows_sizes else None
            logs[name] = math.log(score.input_novelty) - _BY_SIZE * math.log(size or 1)
    if len(logs) < 2:
        return {}, past
    least_harmful_first = sorted(logs, key=lambda name: clients[name].harm or 0.0)
    peers = median(logs[name] for name in least_harmful_first[: (len(logs) + 1) // 2])
    names = list(logs)
    own = np.array(list(logs.values()), np.float32)
    latest = own - np.float32(peers)
    is_known = past.turns_of(names) > 0
    usual_own = np.where(is_known, past.recall("own", names), own)
    usual = np.where(is_known, past.recall("relative", names), latest)
    smoothed = usual + _NEW_TURN * (latest - usual)
    rises = np.minimum(latest - np.maximum(usual, 0), own - usual_own)
    rises[usual > _OTHER] = 0  # its inputs are known to differ already
    found = map(Novelty, latest.tolist(), smoothed.tolist(), rises.tolist())
    table = past.with_rows(
        number, names, ALL_CLIENTS, relative=smoothed, own=usual_own + _NEW_TURN * (own - usual_own)
    )
    return dict(zip(names, found, strict=True)), table
