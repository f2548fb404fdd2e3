"""Run a federation, and keep what the findings are made from: scores and raw outputs.

Recordings hold arrays and plain numbers only, so they outlive any change to the rules.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.models import State
from benchmarks.validation.federation import Federation
from flwr_nmi import DriftMonitor

Array = NDArray[Any]


@dataclass(frozen=True)
class RecordedClient:
    """`moved` is the norm of each tensor's update. Without `nmi`, the client was not scored."""

    status: str
    nmi: float | None
    cka: float | None
    outputs: Array
    moved: Array


@dataclass(frozen=True)
class RecordedRound:
    number: int
    status: str
    start: Array
    end: Array
    clients: dict[str, RecordedClient]


class Recorder:
    def __init__(self, federation: Federation) -> None:
        self.federation = federation
        self._monitor = DriftMonitor(federation.model, federation.public, sensitivity=0)

    def record(self, count: int) -> list[RecordedRound]:
        rounds = []
        state = self.federation.initial
        for number in range(1, count + 1):
            step = self.federation.play(number, state, {})
            report = self._monitor.observe(
                number, step.end, step.updates, previous_weights=step.start
            )
            clients = {}
            for name, update in step.updates.items():
                score = report.clients[name]
                moved = np.array([(update[key] - step.start[key]).norm() for key in update])
                outputs = self._outputs(update)
                clients[name] = RecordedClient(
                    str(score.status), score.nmi, score.cka, outputs, moved
                )
            ends = self._outputs(step.start), self._outputs(step.end)
            rounds.append(RecordedRound(number, str(report.status), *ends, clients))
            state = step.end
        return rounds

    def _outputs(self, state: State) -> Array:
        self.federation.model.load_state_dict(state)
        with torch.no_grad():
            outputs: Array = self.federation.model(self.federation.public).numpy()
        return outputs
