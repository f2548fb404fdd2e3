"""Find every run of an experiment."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from flwr_nmi.log.reader import LogError, find_log, holds_a_round, logs_in, read_header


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
