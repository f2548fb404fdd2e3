"""Where a finished round goes: the history, the log, the state file and the callbacks."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from flwr_nmi.log.locks import sidecar
from flwr_nmi.log.writer import LogWriter
from flwr_nmi.records.reports import RoundReport, RunEnd, utc_now
from flwr_nmi.records.statuses import RunState
from flwr_nmi.runtime.background import Background
from flwr_nmi.runtime.guard import Guard
from flwr_nmi.runtime.text import describe
from flwr_nmi.views.notebook import Rounds

Callback = Callable[[RoundReport], object]
SaveState = Callable[[], Mapping[str, Any]]

_last_writers: "WeakValueDictionary[Path, Recorder]" = WeakValueDictionary()  # by log


@dataclass(eq=False)
class Recorder:
    """Hands each round to the history, the log and the callbacks.

    With `keeps_state`, the state is saved beside the log.
    """

    guard: Guard
    callbacks: Sequence[Callback]
    keeps_state: bool
    log: LogWriter | None = None
    history: list[RoundReport] = field(default_factory=Rounds)
    background: Background = field(default_factory=Background)

    def add(self, report: RoundReport, state: SaveState) -> RoundReport:
        """Record a new round, and return it with its time."""
        report = replace(report, time=utc_now())
        self.history.append(report)
        self._write(lambda log: log.append(report), state)
        if self.log:
            _last_writers[self.log.path] = self
        self.background.on_the_apps_thread(partial(self._call_back, report))
        return report

    def revise(self, report: RoundReport, state: SaveState) -> None:
        """Put `report` in the last round's place. Callbacks hear of it only for new alerts."""
        before = self.history[-1]
        self.history[-1] = report
        self._write(lambda log: log.append_update(before, report), state)
        if alerts := report.alerts[len(before.alerts) :]:
            news = replace(report, alerts=alerts)
            self.background.on_the_apps_thread(partial(self._call_back, news))

    @property
    def lacks_an_end(self) -> bool:
        """Whether the log ends in a round of this recorder's, and says nothing of an end."""
        is_ours = self.log and _last_writers.get(self.log.path) is self and self.log.is_as_left()
        return bool(is_ours) and self.history[-1].end is None

    def close(self, reason: str) -> None:
        """Record that the run has finished, if the log lacks an end."""
        if self.log and self.lacks_an_end:
            last = self.history[-1]
            end = RunEnd(RunState.FINISHED, utc_now(), reason)
            with self.guard(f"write to {self.log.path}"):
                self.log.append_update(last, replace(last, end=end))
            del _last_writers[self.log.path]

    def flush(self, state: SaveState) -> None:
        """Try again to write what a failure, such as a full disk, has held up."""
        self._write(LogWriter.flush, state)

    def _write(self, write: Callable[[LogWriter], None], state: SaveState) -> None:
        if self.log:
            with self.guard(f"write to {self.log.path}"):
                write(self.log)
                self.save_state(state)

    def _call_back(self, report: RoundReport) -> None:
        for number, callback in enumerate(self.callbacks, start=1):
            name = getattr(callback, "__name__", type(callback).__name__)
            with self.guard(f"run callback {number}, {name}"):
                callback(report)

    def save_state(self, state: SaveState) -> None:
        if self.log and self.keeps_state and self.history:
            with self.guard(f"save its state beside {self.log.path}"):
                save_sidecar(self.log.path, state(), self.history[-1])


def close_last_writer(log: Path) -> None:
    """End the run of any earlier monitor in this process, as a new one takes its log over."""
    if earlier := _last_writers.get(log):
        earlier.close("a newer monitor took its log over")


def end_of_run(error: BaseException | None, per_client: bool) -> RunEnd:
    """Describe how a run has ended.

    An error's message may hold anything that a client sent, so without `per_client` it is withheld.
    """
    if error is None:
        return RunEnd(RunState.FINISHED, utc_now())
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return RunEnd(RunState.INTERRUPTED, utc_now())
    if type(error).__name__ == "PrivacyBudgetExhausted":  # how Flower's accountant ends a run
        return RunEnd(RunState.FINISHED, utc_now(), "its privacy budget is spent")
    return RunEnd(RunState.DIED, utc_now(), describe(error) if per_client else type(error).__name__)


def save_sidecar(log: Path, saved: Mapping[str, Any], last: RoundReport) -> None:
    """Replace the state file in one step, so that a kill leaves the old one or the new one."""
    unfinished = sidecar(log, "part")
    unfinished.unlink(missing_ok=True)  # a leftover one would keep its permissions
    unfinished.touch(mode=0o600, exist_ok=False)  # it tells more about the clients than the log
    mark = {"after": round_id(last), "evaluated": bool(last.evaluations)}
    unfinished.write_text(json.dumps({**mark, **saved}, separators=(",", ":")))
    unfinished.replace(sidecar(log, "state"))


def round_id(report: RoundReport) -> list[float]:
    """Identify a round. Its duration tells it from a second try at the same number."""
    return [report.round, report.seconds]
