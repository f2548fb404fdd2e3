"""Where a finished round goes: the log and the callbacks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flwr_nmi.guard import Guard
from flwr_nmi.isolation import isolated_random_state
from flwr_nmi.journal import save_sidecar
from flwr_nmi.log.writer import LogWriter
from flwr_nmi.records import RoundReport

Callback = Callable[[RoundReport], object]


@dataclass
class Recorder:
    """With `keeps_state`, the state is saved beside the log."""

    guard: Guard
    callbacks: Sequence[Callback]
    keeps_state: bool
    log: LogWriter | None = None

    def send(self, report: RoundReport, state: Callable[[], Mapping[str, Any]]) -> None:
        if self.log:
            with self.guard(f"write to {self.log.path}"):
                self.log.append(report)
                self.save_state(state, after=report)
        for number, callback in enumerate(self.callbacks, start=1):
            name = getattr(callback, "__name__", type(callback).__name__)
            with self.guard(f"run callback {number}, {name}"), isolated_random_state():
                callback(report)

    def save_state(self, state: Callable[[], Mapping[str, Any]], after: RoundReport) -> None:
        if self.log and self.keeps_state:
            with self.guard(f"save its state beside {self.log.path}"):
                save_sidecar(self.log.path, state(), after)
