"""Find logs as they come: every run of an experiment, and a live log through its changes."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from flwr_nmi.log.reader import (
    MAX_LINE,
    Log,
    LogError,
    LogNotFoundError,
    find_log,
    holds_a_round,
    logs_in,
    open_log,
    read_header,
)
from flwr_nmi.records.reports import RoundReport

POLL_SECONDS = 0.3


def follow(path: Path) -> Iterator[Log | RoundReport]:
    """Each log that `path` comes to stand for, as it then is, and then each of its new rounds."""
    while True:
        try:
            if header := _finished_header(find_log(path)):
                yield from _follow_one(path, header)
        except (LogNotFoundError, FileNotFoundError):
            pass
        time.sleep(POLL_SECONDS)


def _follow_one(path: Path, header: bytes) -> Iterator[Log | RoundReport]:
    """Ends when the file is removed, replaced or cut short, or a newer log takes its place."""
    with open_log(path) as reader:
        file = reader.log.path
        seen = file.stat()
        yield reader.log
        while True:
            time.sleep(POLL_SECONDS)
            before, seen = seen, file.stat()
            is_rewritten = seen.st_size < before.st_size or _finished_header(file) != header
            if is_rewritten or seen.st_ino != before.st_ino:
                return
            yield from reader.read_more()
            if find_log(path) != file:
                return


def _finished_header(file: Path) -> bytes | None:
    with file.open("rb") as opened:
        line = opened.readline(MAX_LINE)
    return line if line.endswith(b"\n") or len(line) == MAX_LINE else None


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Each file, and each log with a round anywhere in each folder. None comes twice."""
    found: list[Path] = []
    for path in (Path(each).expanduser() for each in paths):
        logs = filter(_is_a_run, logs_in(path)) if path.is_dir() else ()
        found += list(logs) or [find_log(path)]
    return list({path.resolve(): path for path in found}.values())


def _is_a_run(file: Path) -> bool:
    """Other tools' files are passed over. A damaged log of ours is not, so that it is reported."""
    if not holds_a_round(file):
        return False
    with suppress(LogError):
        return bool(read_header(file))
    return file.name.startswith("nmi-")
