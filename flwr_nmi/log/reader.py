"""Read a log: finished, killed or still being written."""

import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, TextIO

from flwr_nmi.log.contents import Log
from flwr_nmi.log.folders import find_log
from flwr_nmi.log.format import (
    FORMAT,
    MAX_DEPTH,
    MAX_LINE,
    UPDATE,
    VERSION,
    LogError,
    apply_update,
    decode_round,
)
from flwr_nmi.log.locks import has_a_writer
from flwr_nmi.log.upgrade import OldRounds
from flwr_nmi.records.bands import THRESHOLDS, check_thresholds
from flwr_nmi.records.reports import RoundReport

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def load_and_warn(path: str | os.PathLike[str]) -> Log:
    """Read a log, and warn the caller's caller if its last line is unfinished."""
    log = load_log(path)
    if log.warning:
        warnings.warn(log.warning, stacklevel=3)
    return log


def read_header(path: Path) -> dict[str, Any]:
    with open_log(path, read_rounds=False) as reader:
        return reader.log.header


def load_log(path: str | os.PathLike[str]) -> Log:
    with open_log(path) as reader:
        return reader.log


@contextmanager
def open_log(path: str | os.PathLike[str], read_rounds: bool = True) -> Iterator["LogReader"]:
    """Open a reader that has read all there is, and can be asked for more."""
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
    """Reads a log line by line into `log`, and can go on when the file has grown."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path = path
        self._file = file
        self._number = 1
        self._partial = ""
        self.log = Log(path, self._read_header())
        self.version = self.log.header["version"]  # of the lines that come next
        self._old_rounds = OldRounds(self.log.rounds, self.log.settings)

    def read_more(self) -> list[RoundReport]:
        """Read what is new, and return the round that each new line began or added to."""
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
        if self.version < VERSION:
            self._old_rounds.add(line)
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
        number, line = next(self._lines(), (0, ""))
        if not line:
            raise LogError(f"{self._path} is empty; pass a log that a DriftMonitor wrote")
        try:
            self._check_depth(number, line)
            header = self._parse(number, line)
        except (json.JSONDecodeError, UnicodeError):
            header = None
        self._partial = ""
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise LogError(
                f"{self._path} is not a flwr-nmi log: its first line is no log header in UTF-8; "
                "if it was saved in another encoding, such as UTF-16, save it as UTF-8"
            )
        self._version_of(header, number)
        if not all(isinstance(header.get(part), dict) for part in ("settings", "data")):
            raise self._damaged(number, "the header lacks its settings or data")
        try:
            check_thresholds(header["settings"].get("thresholds", THRESHOLDS))
        except (ValueError, OverflowError):
            raise self._damaged(number, "the header's thresholds are not valid") from None
        return header

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line that is not blank, with its number.

        An unfinished line comes again when it has grown.
        """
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


def _too_deep(line: bytes) -> bool:
    """Return whether a line is nested too deep to parse. Brackets in strings do not count."""
    unescaped = line.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = re.sub(rb'"[^"]*"?', b"", marks)
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    return any(depth > MAX_DEPTH for depth in depths)
