"""Where a finished round goes (the log, the state file and the callbacks), and resuming."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from flwr_nmi.log.locks import sidecar
from flwr_nmi.log.reader import LogError, latest_first, load_log, logs_in, read_header
from flwr_nmi.log.writer import LogWriter
from flwr_nmi.records.reports import RoundReport, RunEnd, utc_now
from flwr_nmi.records.statuses import RunState
from flwr_nmi.rounds.state import Header, MonitorState, find_mismatch, load_state
from flwr_nmi.runtime.background import Background
from flwr_nmi.runtime.guard import Guard, logger
from flwr_nmi.runtime.text import describe, plural, printable
from flwr_nmi.views.notebook import Rounds

Callback = Callable[[RoundReport], object]
SaveState = Callable[[], Mapping[str, Any]]

_last_writers: "WeakValueDictionary[Path, Recorder]" = WeakValueDictionary()  # by log


@dataclass(eq=False)
class Recorder:
    """With `keeps_state`, the state is saved beside the log."""

    guard: Guard
    callbacks: Sequence[Callback]
    keeps_state: bool
    log: LogWriter | None = None
    history: list[RoundReport] = field(default_factory=Rounds)
    background: Background = field(default_factory=Background)

    def add(self, report: RoundReport, state: SaveState) -> RoundReport:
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


@dataclass(frozen=True)
class ResumedRun:
    """A resumed log's rounds. `state` is as of the first `covered` of them.

    It `lacks_evaluation` if it was saved before the last of those was evaluated.
    """

    rounds: list[RoundReport]
    state: MonitorState = field(default_factory=MonitorState)
    covered: int = 0
    lacks_evaluation: bool = False


def open_log_folder(
    folder: str | os.PathLike[str], header: Header, resume: bool
) -> tuple[LogWriter, ResumedRun | None]:
    """Return a new log or, with `resume`, the newest one that matches `header`."""
    if resume:
        try:
            path = _newest_match(Path(folder).expanduser().resolve(), header)
            if earlier := _last_writers.get(path):
                earlier.close("a newer monitor took its log over")
            writer = LogWriter(folder, header, existing=path)  # first, so that nobody else writes
            past = _read_past(path, header)
        except (LogError, OSError, UnicodeError) as error:
            logger.warning("NMI: starting a new log, as none can be resumed: %s.", error)
        else:
            logger.info("NMI: resuming %s after %s.", path, plural(len(past.rounds), "round"))
            return writer, past
    return LogWriter(folder, header), None


def save_sidecar(log: Path, saved: Mapping[str, Any], last: RoundReport) -> None:
    """Replace the state file in one step, so that a kill leaves the old one or the new one."""
    unfinished = sidecar(log, "part")
    unfinished.unlink(missing_ok=True)  # a leftover one would keep its permissions
    unfinished.touch(mode=0o600, exist_ok=False)  # it tells more about the clients than the log
    mark = {"after": _round_id(last), "evaluated": bool(last.evaluations)}
    unfinished.write_text(json.dumps({**mark, **saved}, separators=(",", ":")))
    unfinished.replace(sidecar(log, "state"))


def find_other_experiment(theirs: Header, ours: Header) -> str | None:
    """Return why two headers are of different experiments. What either lacks counts as equal."""
    for part in ("tags", "strategy"):
        if part in theirs and part in ours and theirs[part] != ours[part]:
            then = _flat(theirs[part])
            now = _flat(ours[part])
            changed = (key for key in then | now if then.get(key) != now.get(key))
            changes = ", ".join(f"{k} was {then.get(k)!r} and is {now.get(k)!r}" for k in changed)
            return printable(f"it is of another experiment ({part}: {changes})")
    return None


def _flat(part: Any) -> dict[str, Any]:
    """Return tags as they are, and a strategy's name beside its options."""
    items = dict(part) if isinstance(part, dict) else {}
    options = items.get("options")
    return {"name": items.get("name"), **options} if isinstance(options, dict) else items


def _newest_match(folder: Path, header: Header) -> Path:
    causes = []
    for path in latest_first(logs_in(folder, "*.jsonl")):
        try:
            theirs = read_header(path)
            cause = find_mismatch(theirs, header) or find_other_experiment(theirs, header)
        except LogError as error:
            causes.append(str(error))
            continue
        if cause is None:
            return path
        causes.append(f"{path.name} does not match, as {cause}")
    raise LogError(causes[0] if causes else f"{folder} holds no log yet")


def _read_past(log: Path, header: Header) -> ResumedRun:
    """Without a state file that fits the log, the state has to be rebuilt from the rounds."""
    rounds = load_log(log).rounds
    file = sidecar(log, "state")
    if not rounds:
        return ResumedRun(rounds)
    try:
        saved = json.loads(file.read_text())
        state = load_state(saved, header)
        marks = [_round_id(report) for report in rounds]
        if saved.get("after") not in marks:
            raise ValueError("it was saved after a round that the log does not hold")
    except (OSError, RecursionError, ValueError) as error:
        logger.warning(
            "NMI: the state in %s cannot be used (%s). It is rebuilt from the log, and evidence "
            "that the log does not hold is gathered anew.",
            file,
            describe(error),
        )
        return ResumedRun(rounds)
    place = marks.index(saved["after"])
    lacks_evaluation = bool(rounds[place].evaluations) and not saved.get("evaluated", True)
    return ResumedRun(rounds, state, place + 1, lacks_evaluation)


def _round_id(report: RoundReport) -> list[float]:
    """The duration tells a round from a second try at it."""
    return [report.round, report.seconds]


def end_of_run(error: BaseException | None, per_client: bool) -> RunEnd:
    """An error's message may hold anything that a client sent, so it can be withheld."""
    if error is None:
        return RunEnd(RunState.FINISHED, utc_now())
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return RunEnd(RunState.INTERRUPTED, utc_now())
    if type(error).__name__ == "PrivacyBudgetExhausted":  # how Flower's accountant ends a run
        return RunEnd(RunState.FINISHED, utc_now(), "its privacy budget is spent")
    return RunEnd(RunState.DIED, utc_now(), describe(error) if per_client else type(error).__name__)
