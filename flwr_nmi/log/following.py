"""Find logs as they come: every run of an experiment, and a live log through its changes."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from flwr_nmi.log.contents import Log
from flwr_nmi.log.folders import find_log, holds_a_round, logs_in
from flwr_nmi.log.format import MAX_LINE, LogError, LogNotFoundError
from flwr_nmi.log.reader import open_log, read_header
from flwr_nmi.records.reports import RoundReport

POLL_SECONDS = 0.3


def follow(path: Path) -> Iterator[Log | RoundReport]:
    """Yield each log that `path` comes to stand for, and after it each of its new rounds."""
    while True:
        try:
            if header := _finished_header(find_log(path)):
                yield from _follow_one(path, header)
        except (LogNotFoundError, FileNotFoundError):
            pass
        time.sleep(POLL_SECONDS)


def _follow_one(path: Path, header: bytes) -> Iterator[Log | RoundReport]:
    """Follow a file until it is removed, replaced or cut short, or a newer log appears."""
    with open_log(path) as opened:
        file = opened.log.path
        seen = file.stat()
        yield opened.log
        while True:
            time.sleep(POLL_SECONDS)
            before = seen
            seen = file.stat()
            is_rewritten = seen.st_size < before.st_size or _finished_header(file) != header
            if is_rewritten or seen.st_ino != before.st_ino:
                return
            yield from opened.read_more()
            if find_log(path) != file:
                return


def _finished_header(file: Path) -> bytes | None:
    with file.open("rb") as opened:
        line = opened.readline(MAX_LINE)
    return line if line.endswith(b"\n") or len(line) == MAX_LINE else None


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Return each file, and each log with a round anywhere in each folder. None comes twice."""
    found: list[Path] = []
    for path in (Path(each).expanduser() for each in paths):
        logs = filter(_is_a_run, logs_in(path)) if path.is_dir() else ()
        found += list(logs) or [find_log(path)]
    return list({path.resolve(): path for path in found}.values())


def _is_a_run(file: Path) -> bool:
    """Tell a log with a round from other tools' files.

    A damaged log of ours counts as one, so that its damage is reported.
    """
    if not holds_a_round(file):
        return False
    with suppress(LogError):
        return bool(read_header(file))
    return file.name.startswith("nmi-")
