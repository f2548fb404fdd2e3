"""The one shape of a finding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.tracker import Observation, Tracker

Memory = TypeVar("Memory")
Observed = tuple[Memory, RoundReport, list[Observation]]


@dataclass(frozen=True)
class NoMemory:
    """For a finding that carries nothing from round to round."""


@dataclass(frozen=True)
class Finding(Generic[Memory]):
    """Something that is concluded from a round's measurements. `registry.py` lists them all.

    `find` is called in every logged round, also if nothing could be measured. It returns the next
    memory, the report with its fields filled in and, if it is a detector, its observations.
    `after_evaluation` does the same once the round's `evaluations` have arrived.
    """

    name: str  # the key of its memory in the saved state
    task: str  # completes "the monitor could not ...", if it fails
    memory: type[Memory]  # a frozen dataclass with defaults, saved and restored by its type hints
    find: Callable[
        [Memory, Measurements, RoundReport], tuple[Memory, RoundReport] | Observed[Memory]
    ]
    before_aggregation: bool = False  # so that quarantine can act on it
    decides_health: bool = False  # if it fails, the run is not called healthy
    is_saved: bool = True  # false if its memory is only for later findings of the same round
    after_evaluation: Callable[[Memory, Tracker, RoundReport], Observed[Memory]] | None = None

    def memory_in(self, memories: Mapping[str, Any]) -> Memory:
        return memories.get(self.name) or self.memory()
