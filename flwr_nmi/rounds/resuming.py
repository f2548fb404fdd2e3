"""Take a run up again, from its log and the state file beside it."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flwr_nmi.log.folders import latest_first, logs_in
from flwr_nmi.log.format import LogError
from flwr_nmi.log.locks import sidecar
from flwr_nmi.log.reader import load_log, read_header
from flwr_nmi.log.writer import LogWriter
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.rounds.recording import close_last_writer, round_id
from flwr_nmi.rounds.state import Header, MonitorState, find_mismatch, load_state
from flwr_nmi.runtime.guard import logger
from flwr_nmi.runtime.text import describe, plural, printable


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
            close_last_writer(path)
            writer = LogWriter(folder, header, existing=path)  # first, so that nobody else writes
            past = _read_past(path, header)
        except (LogError, OSError, UnicodeError) as error:
            logger.warning("NMI: starting a new log, as none can be resumed: %s.", error)
        else:
            logger.info("NMI: resuming %s after %s.", path, plural(len(past.rounds), "round"))
            return writer, past
    return LogWriter(folder, header), None


def find_other_experiment(theirs: Header, ours: Header) -> str | None:
    """Return why two headers are of different experiments. What either lacks counts as equal."""
    for part in ("tags", "strategy"):
        if part in theirs and part in ours and theirs[part] != ours[part]:
            then = _flat(theirs[part])
            now = _flat(ours[part])
            changed = (key for key in then | now if then.get(key) != now.get(key))
            changes = ", ".join(
                f"{key} was {then.get(key)!r} and is {now.get(key)!r}" for key in changed
            )
            return printable(f"it is of another experiment ({part}: {changes})")
    return None


def _flat(part: Any) -> dict[str, Any]:
    """Return tags as they are, and a strategy's name beside its options."""
    items = dict(part) if isinstance(part, dict) else {}
    options = items.get("options")
    return {"name": items.get("name"), **options} if isinstance(options, dict) else items


def _newest_match(folder: Path, header: Header) -> Path:
    """Return the newest log of this experiment, or raise `LogError` with why there is none."""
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
    """Read a log's rounds and its state file.

    Without a state file that fits the log, the state has to be rebuilt from the rounds.
    """
    rounds = load_log(log).rounds
    file = sidecar(log, "state")
    if not rounds:
        return ResumedRun(rounds)
    try:
        saved = json.loads(file.read_text())
        state = load_state(saved, header)
        marks = [round_id(report) for report in rounds]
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
