"""Follow a live log through new runs and moved or emptied files, as `tail -F` does."""

import time
from collections.abc import Iterator
from pathlib import Path

from flwr_nmi.log.reader import MAX_LINE, Log, LogNotFoundError, find_log, open_log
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
