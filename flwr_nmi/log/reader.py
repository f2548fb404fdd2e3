"""Read a log: finished, killed or still being written."""

import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import accumulate
from pathlib import Path
from typing import Any, TextIO

from flwr_nmi.log.locks import has_a_writer
from flwr_nmi.log.upgrade import from_version_2
from flwr_nmi.records.bands import THRESHOLDS, check_thresholds
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.records.serialization import from_data
from flwr_nmi.records.statuses import Health
from flwr_nmi.records.verdict import RunTotals, with_verdict

FORMAT = "flwr-nmi-log"
VERSION = 3
UPDATE = "update"  # the key of a line that adds to the round before it
MAX_LINE = 32 << 20
MAX_DEPTH = 16

_PEEKED_BYTES = 1_024
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


class LogError(ValueError):
    """A log cannot be read. The message is one sentence for the user."""


class LogNotFoundError(LogError, FileNotFoundError):
    """There is no log at the path."""


@dataclass
class Log:
    """A log as read so far. `torn_line` is the number of an unfinished last line.

    `has_a_writer` is `None` where that is unknown, and for a format whose writers did not always
    record an end.
    """

    path: Path
    header: dict[str, Any]
    rounds: list[RoundReport] = field(default_factory=list)
    torn_line: int | None = None
    has_a_writer: bool | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.header["settings"])

    @property
    def tags(self) -> dict[str, Any]:
        """With the strategy's name under "strategy", unless the run has such a tag itself."""
        name = _mapping_at(self.header, "strategy").get("name")
        return ({"strategy": name} if name else {}) | _mapping_at(self.header, "tags")

    @property
    def strategy_options(self) -> dict[str, Any]:
        return _mapping_at(_mapping_at(self.header, "strategy"), "options")

    @property
    def thresholds(self) -> Sequence[float]:
        return check_thresholds(self.settings.get("thresholds", THRESHOLDS))

    @property
    def class_names(self) -> list[str]:
        names = self.settings.get("class_names")
        return [str(name) for name in names] if isinstance(names, list) else []

    @property
    def reference(self) -> str | None:
        """What the clients were really compared with: `nmi_mod` overrides the setting."""
        used = (report.reference for report in reversed(self.rounds) if report.reference)
        return next(used, self.settings.get("reference"))

    @property
    def was_killed(self) -> bool:
        """Whether the run's process is gone, and recorded no end."""
        return self.has_a_writer is False and bool(self.rounds) and self.rounds[-1].end is None

    @property
    def judged(self) -> RoundReport:
        """The last round with the run's verdict, even if the log is older than that field."""
        last = self.rounds[-1]
        if last.health is None:
            totals = reduce(RunTotals.after, self.rounds, RunTotals())
            last = with_verdict(last, totals, alerts_on=self.settings.get("sensitivity") != 0)
        if not self.was_killed:
            return last
        reason = f"the run's process is gone, and recorded no end after round {last.round}"
        if last.health is Health.NEEDS_ATTENTION:
            reason += f"; {last.health_reason}"
        return replace(last, health=Health.NEEDS_ATTENTION, health_reason=reason)

    @property
    def warning(self) -> str | None:
        if self.torn_line is None:
            return None
        return f"line {self.torn_line} of {self.path} is unfinished (a live or killed run): skipped"


def _mapping_at(header: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := header.get(key), dict) else {}


def load_and_warn(path: str | os.PathLike[str]) -> Log:
    log = load_log(path)
    if log.warning:
        warnings.warn(log.warning, stacklevel=3)
    return log


def decode_round(value: Any) -> RoundReport:
    """Raises `ValueError` for anything but a round."""
    return from_data(RoundReport, value)


def apply_update(report: RoundReport, update: dict[str, Any]) -> RoundReport:
    """Each field in the update takes the place of the round's."""
    changed = decode_round({"round": report.round, "status": str(report.status)} | update)
    return replace(report, **{name: vars(changed)[name] for name in vars(changed).keys() & update})


def read_header(path: Path) -> dict[str, Any]:
    with open_log(path, read_rounds=False) as reader:
        return reader.log.header


def load_log(path: str | os.PathLike[str]) -> Log:
    with open_log(path) as reader:
        return reader.log


@contextmanager
def open_log(path: str | os.PathLike[str], read_rounds: bool = True) -> Iterator["LogReader"]:
    """A reader that has read all there is, and can be asked for more."""
    found = find_log(Path(path).expanduser())
    try:
        file = found.open(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise LogError(f"cannot open {found}: {error.strerror}") from error
    with file:
        reader = LogReader(found, file)
        if read_rounds:
            # The lock is asked first: a writer that goes in between has recorded its end by then.
            is_written = has_a_writer(found.resolve())
            reader.read_more()
            reader.log.has_a_writer = is_written if reader.version == VERSION else None
        yield reader


class LogReader:
    def __init__(self, path: Path, file: TextIO) -> None:
        self._path = path
        self._file = file
        self._number = 1
        self._partial = ""
        self.log = Log(path, self._read_header())
        self.version = self.log.header["version"]  # of the lines that come next
        self._last_old_line: dict[str, Any] = {}

    def read_more(self) -> list[RoundReport]:
        """Return the rounds that have been finished or added to since the last call, once
        a line.
        """
        log = self.log
        new = []
        for number, line in self._lines():
            if log.torn_line not in (None, number):
                raise self._damaged(log.torn_line, "it is not valid JSON")
            try:
                new += self._read_line(number, line)
            except (json.JSONDecodeError, UnicodeError):
                log.torn_line = number
            else:
                log.torn_line = None
                self._partial = ""
        return new

    def _read_line(self, number: int, line: str) -> list[RoundReport]:
        rounds = self.log.rounds
        self._check_depth(number, line)
        value = self._parse(number, line)
        if not isinstance(value, dict):
            raise self._damaged(number, f"expected dict, found {type(value).__name__}")
        if value.get("format") == FORMAT:  # a later release has resumed the log
            self.version = self._version_of(value, number)
            return []
        if UPDATE in value and not (rounds and rounds[-1].round == value[UPDATE]):
            return []  # its round was lost, as when the log was emptied just before
        try:
            self._add(value)
        except ValueError as error:
            raise self._damaged(number, str(error)) from None
        return rounds[-1:]

    def _add(self, line: dict[str, Any]) -> None:
        """Add a round or an update of the last one, migrated from the version that wrote it."""
        rounds = self.log.rounds
        if self.version < VERSION and UPDATE in line:
            self._last_old_line |= line
            rounds[-1] = from_version_2(self._last_old_line, rounds[:-1])
        elif self.version < VERSION:
            rounds.append(from_version_2(line, rounds))
            self._last_old_line = line
        elif UPDATE in line:
            rounds[-1] = apply_update(rounds[-1], line)
        else:
            rounds.append(decode_round(line))

    def _version_of(self, header: dict[str, Any], number: int) -> int:
        version = header.get("version")
        if type(version) is not int or version < 1:
            raise self._damaged(number, "the header lacks its version")
        if version > VERSION:
            raise LogError(
                f"{self._path} has format version {version}, but this flwr-nmi reads up to "
                f"{VERSION}; upgrade flwr-nmi"
            )
        return version

    def _read_header(self) -> dict[str, Any]:
        first = next(self._lines(), None)
        if first is None:
            raise LogError(f"{self._path} is empty; pass a log that a DriftMonitor wrote")
        try:
            self._check_depth(*first)
            header = self._parse(*first)
        except (json.JSONDecodeError, UnicodeError):
            header = None
        self._partial = ""
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise LogError(
                f"{self._path} is not a flwr-nmi log: its first line is no log header in UTF-8; "
                "if it was saved in another encoding, such as UTF-16, save it as UTF-8"
            )
        self._version_of(header, first[0])
        if not all(isinstance(header.get(part), dict) for part in ("settings", "data")):
            raise self._damaged(first[0], "the header lacks its settings or data")
        try:
            check_thresholds(header["settings"].get("thresholds", THRESHOLDS))
        except (ValueError, OverflowError):
            raise self._damaged(first[0], "the header's thresholds are not valid") from None
        return header

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines that are not blank. An unfinished one comes again when it has grown."""
        while True:
            piece = self._file.readline(MAX_LINE + 1)
            if not piece:
                return
            number = self._number
            line = self._partial + piece
            if len(line) > MAX_LINE:
                raise self._damaged(number, f"it is longer than the limit of {MAX_LINE >> 20} MiB")
            if line.endswith("\n"):
                self._number += 1
                self._partial = ""
            else:
                self._partial = line
            if not line.isspace():
                yield number, line

    def _check_depth(self, number: int, line: str) -> None:
        if _too_deep(line.encode()):
            raise self._damaged(number, f"it is nested deeper than the limit of {MAX_DEPTH}")

    def _parse(self, number: int, line: str) -> Any:
        try:
            return json.loads(line)
        except json.JSONDecodeError:
            raise
        except ValueError:
            raise self._damaged(number, "it holds a number that is too long") from None

    def _damaged(self, number: int, cause: str) -> LogError:
        return LogError(f"line {number} of {self._path} is damaged ({cause}); mend or remove it")


def logs_in(folder: Path, pattern: str = "**/*.jsonl") -> list[Path]:
    """List the logs, without dead links and hidden files, such as the copies in
    .ipynb_checkpoints.
    """
    return [
        path
        for path in sorted(folder.glob(pattern))
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and path.is_file()
    ]


def latest_first(logs: Iterable[Path]) -> list[Path]:
    """The monitor's own logs come before other tools' files, and empty logs after the others.

    A monitor that is built and never used, as by a client or a failed start, leaves a bare header.
    """

    def rank(log: Path) -> tuple[bool, bool, int, str]:
        return log.name.startswith("nmi-"), holds_a_round(log), log.stat().st_mtime_ns, log.name

    return sorted(logs, key=rank, reverse=True)


def holds_a_round(log: Path) -> bool:
    with suppress(OSError), log.open("rb") as file:
        file.readline(MAX_LINE)
        return b"{" in file.read(_PEEKED_BYTES)
    return True  # so that opening it gives the cause


def find_log(path: Path) -> Path:
    """Return a file as it is, or a folder's newest log."""
    try:
        if path.is_dir():
            if not (logs := logs_in(path)):
                raise LogNotFoundError(f"{path} holds no log (*.jsonl); check the run's log_dir")
            return latest_first(logs)[0]
        if path.exists():
            return path
    except LogError:
        raise
    except OSError as error:
        raise LogError(f"cannot open {path}: {error.strerror}") from error
    raise LogNotFoundError(f"{path} does not exist; pass a log file or the run's log_dir")


def _too_deep(line: bytes) -> bool:
    """Measured before parsing, with the brackets inside strings left out."""
    unescaped = line.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = re.sub(rb'"[^"]*"?', b"", marks)
    return any(d > MAX_DEPTH for d in accumulate(1 if b in b"[{" else -1 for b in brackets))
