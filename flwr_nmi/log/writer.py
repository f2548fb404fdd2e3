"""Write a run's log, from one writer, so that every finished round survives a crash or a move."""

import codecs
import json
import os
import secrets
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

from flwr_nmi.log.format import FORMAT, MAX_LINE, UPDATE, VERSION, LogError, decode_round
from flwr_nmi.log.locks import InUseError, LogClaim
from flwr_nmi.log.reader import read_header
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.records.serialization import to_line
from flwr_nmi.records.statuses import Status
from flwr_nmi.runtime.guard import logger
from flwr_nmi.runtime.text import describe
from flwr_nmi.runtime.version import __version__

MAX_WAITING_BYTES = 16 << 20


class LogWriter:
    """Creates a new file under `folder` with its header, or goes on with the log `existing`."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        header: Mapping[str, Any],
        existing: Path | None = None,
    ) -> None:
        self._folder = Path(folder).expanduser().resolve()
        self._header = dict(header)
        self._waiting: deque[bytes] = deque()
        self._claim: LogClaim | None = None
        self._size = -1  # of the file as this writer left it
        if existing:
            self.path = existing
            self._attach()
            return
        try:
            self._start_anew()
        except OSError as error:
            raise type(error)(
                f'cannot write a log in log_dir "{self._folder}" ({error.strerror}); '
                "choose a writable folder, or log_dir=None for no log"
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        """Leave the claim behind. A copy makes its own when it first writes, if ever."""
        return vars(self) | {"_claim": None, "_size": -1, "_waiting": deque(self._waiting)}

    def add_to_header(self, fields: Mapping[str, Any]) -> None:
        """Rewrite the header with more fields, while the log holds nothing else.

        It is rewritten in place, as Windows cannot replace an open file.
        """
        self._header |= fields
        if self.is_as_left():
            with self.path.open("r+b") as file:
                file.write(self._header_line())
                self._size = file.truncate()

    def _header_line(self) -> bytes:
        return to_line(_stamp() | self._header)

    def append(self, report: RoundReport) -> None:
        self._append(_readable_line(report))

    def append_update(self, before: RoundReport, after: RoundReport) -> None:
        """Add to the last round, by a line with the fields that have changed."""
        changes = {n: value for n, value in vars(after).items() if value != getattr(before, n)}
        self._append(_within_limit(to_line({UPDATE: after.round} | changes)))

    def _append(self, line: bytes) -> None:
        """Write a line. After a failure such as a full disk, it waits for the next call."""
        self._waiting.append(line)
        while len(self._waiting) > 1 and sum(map(len, self._waiting)) > MAX_WAITING_BYTES:
            self._waiting.popleft()
        self.flush()

    def flush(self) -> None:
        """Write the lines that wait."""
        if not self._waiting:
            return
        if not self.is_as_left():
            self._recover()
        with self.path.open("ab", buffering=0) as file:
            while self._waiting:
                self._write(file, self._waiting[0])
                self._waiting.popleft()

    def _write(self, file: BinaryIO, line: bytes) -> None:
        try:
            written = 0
            while written < len(line):
                written += file.write(line[written:])
        except OSError:
            file.truncate(self._size)
            raise
        self._size += len(line)

    def is_as_left(self) -> bool:
        """Return whether the file is still this writer's, and nobody else has touched it."""
        is_ours = self._claim and self._claim.is_held and self._claim.is_visible
        return bool(is_ours) and self.path.exists() and self.path.stat().st_size == self._size

    def _recover(self) -> None:
        lost = self.path
        try:
            if self._claim and not self._claim.is_held:
                raise InUseError("a newer monitor has taken it over")
            if not (lost.exists() and lost.stat().st_size):
                logger.warning("NMI: %s was removed or emptied; later rounds start it anew.", lost)
            self._attach()
        except (InUseError, LogError, UnicodeError) as error:
            self._start_anew()
            logger.warning("NMI: the log goes on in %s and not in %s: %s.", self.path, lost, error)

    def _start_anew(self) -> None:
        name = f"nmi-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}.jsonl"
        self.path = self._folder / name
        self._attach()

    def _attach(self) -> None:
        """Claim the file, and see that it has a header and ends with a whole line."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._claim = LogClaim(self.path)
        self._size = -1
        with self.path.open("a+b") as file:
            if file.tell() == 0:
                file.write(self._header_line())
            else:
                _mend_end(file)
                if read_header(self.path)["version"] < VERSION:
                    file.write(to_line(_stamp()))
        self._size = self.path.stat().st_size


def _stamp() -> dict[str, Any]:
    """Return what tells a reader the format of the lines that follow, and who wrote them."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "flwr_nmi_version": __version__,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def _mend_end(file: BinaryIO) -> None:
    """Drop a torn last line, or end one that lacks only its newline."""
    file.seek(0)
    if FORMAT.encode() not in file.read(200):
        raise UnicodeError("it has been saved as something other than a log in UTF-8")
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - MAX_LINE - 1))
    tail = file.read()
    whole, _, last = tail.rstrip().rpartition(b"\n")
    try:
        json.loads(last.removeprefix(codecs.BOM_UTF8))
    except ValueError:
        if not whole:
            raise UnicodeError("its header is torn") from None
        file.truncate(size - len(tail) + len(whole) + 1)
    else:
        if not tail.endswith(b"\n"):
            file.write(b"\n")


def _readable_line(report: RoundReport) -> bytes:
    """Return the report's line or, if the reader would refuse that, as much as it accepts."""
    try:
        return _checked_line(report)
    except ValueError as error:
        cause = describe(error)
    try:
        reason = f"the clients' scores could not be logged ({cause})"
        return _checked_line(replace(report, reason=report.reason or reason, clients={}))
    except ValueError:
        reason = f"the round could not be logged ({cause})"
        return _checked_line(RoundReport(report.round, Status.FAILED, reason))


def _checked_line(report: RoundReport) -> bytes:
    line = _within_limit(to_line(report))
    decode_round(json.loads(line))
    return line


def _within_limit(line: bytes) -> bytes:
    if len(line) > MAX_LINE:
        raise ValueError(f"a line may have {MAX_LINE >> 20} MiB")
    return line
