"""Write a report, once or after every round."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from flwr_nmi.log.reader import Log, LogError, LogNotFoundError, find_log
from flwr_nmi.log.runs import find_runs
from flwr_nmi.views.html.page import render_report

_POLL_SECONDS = 0.5


def write_report(
    logs: Sequence[Log],
    output: Path,
    by: Sequence[str] = (),
    client: str | None = None,
    is_watched: bool = False,
) -> None:
    """A watched report gets a small script beside it, by which an open page learns of a new one."""
    if output.suffix == ".jsonl" or any(output.exists() and output.samefile(g.path) for g in logs):
        raise LogError(f"the report would take the place of a log, {output}; use -o FILE.html")
    script, stamp = output.with_name(f"{output.name}.js"), secrets.token_hex(8)
    page = render_report(logs, by, client, (quote(script.name), stamp) if is_watched else None)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        if is_watched:
            _replace(output, page)
            _replace(script, f"reportIs({json.dumps(stamp)});")
        else:
            output.write_text(page, encoding="utf-8")
    except OSError as error:
        raise LogError(f"cannot write {output} ({error.strerror}); choose another -o") from error


def _replace(file: Path, text: str) -> None:
    """In one step, so that a page which reloads never gets half of it."""
    unfinished = file.with_name(f".{file.name}.part")
    unfinished.write_text(text, encoding="utf-8")
    unfinished.replace(file)


def changes(paths: Sequence[str], every_run: bool) -> Iterator[list[Path]]:
    """The logs at `paths`, each time that any has changed. It waits for those that do not exist."""
    seen = None
    while True:
        try:
            logs = (
                find_runs(paths) if every_run else [find_log(Path(p).expanduser()) for p in paths]
            )
            marks = [(log, log.stat().st_size, log.stat().st_mtime_ns) for log in logs]
        except (LogNotFoundError, FileNotFoundError):
            marks = None
        if marks and marks != seen and all(size for _, size, _ in marks):
            seen = marks
            yield logs
        time.sleep(_POLL_SECONDS)
