"""Keep a report up to date while its runs go on.

A page from a file may not fetch another file, but it may run a script beside it. So one small
script, which the page asks for every second, says which version is the newest. Another holds that
version.
"""

import json
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from flwr_nmi.log.contents import Log
from flwr_nmi.log.format import LogNotFoundError
from flwr_nmi.log.locks import has_a_writer
from flwr_nmi.views.html import page

POLL_SECONDS = 0.5


class WatchedReport:
    """A report's file, with the two scripts beside it that keep an open page up to date."""

    def __init__(self, output: Path, by: Sequence[str] = (), client: str | None = None) -> None:
        self._output = output
        self._by = by
        self._client = client
        self._status = output.with_name(f"{output.name}.js")
        self._content = output.with_name(f"{output.name}.content.js")
        self._version: str | None = None

    def write(self, logs: Sequence[Log]) -> None:
        """Write a new version, which an open page then takes in."""
        page.refuse_to_replace_a_log(self._output, logs)
        content = page.render_content(logs, self._by, self._client)
        version = secrets.token_hex(8)
        watch = {
            "status": quote(self._status.name),
            "content": quote(self._content.name),
            "version": version,
        }
        self._replace(self._output, page.render_page(content, watch))
        self._replace(
            self._content, f"takeIn({json.dumps({'version': version, **vars(content)})});"
        )
        self._version = version
        self.show_life()

    def show_life(self) -> None:
        """Give the sign of life without which an open page says that its updates have ended."""
        self._write_status(beat=time.time())

    def close(self) -> None:
        self._write_status(beat=None)

    def _write_status(self, beat: float | None) -> None:
        if self._version:
            status = json.dumps({"version": self._version, "beat": beat})
            self._replace(self._status, f"reportIs({status});")

    def _replace(self, file: Path, text: str) -> None:
        """Write in one step, so that a page never gets half of the file."""
        unfinished = file.with_name(f".{file.name}.part")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            unfinished.write_text(text, encoding="utf-8")
            while not _could_replace(unfinished, file):
                time.sleep(POLL_SECONDS)
        except OSError as error:
            raise page.cannot_write(self._output, error) from error


def _could_replace(new: Path, old: Path) -> bool:
    try:
        new.replace(old)
    except PermissionError:
        if sys.platform != "win32":  # which replaces no file that a reader holds open
            raise
        return False
    return True


def changes(find: Callable[[], list[Path]]) -> Iterator[list[Path] | None]:
    """At each poll, yield the logs that `find` gives if any has changed, and otherwise `None`."""
    seen = None
    while True:
        try:
            logs = find()
            marks = [_mark(log) for log in logs]
        except (LogNotFoundError, FileNotFoundError):
            marks = []
        if marks and marks != seen and all(size for size, *_ in marks):
            seen = marks
            yield logs
        else:
            yield None
        time.sleep(POLL_SECONDS)


def _mark(log: Path) -> tuple[int, int, bool | None, Path]:
    """Return what changes when a log grows, is replaced or loses its writer."""
    status = log.stat()
    return status.st_size, status.st_mtime_ns, has_a_writer(log), log
