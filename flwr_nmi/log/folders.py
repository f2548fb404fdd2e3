"""Find the logs in a folder."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from flwr_nmi.log.format import MAX_LINE, LogError, LogNotFoundError

_PEEKED_BYTES = 1_024


def logs_in(folder: Path, pattern: str = "**/*.jsonl") -> list[Path]:
    """List a folder's logs, without dead links and hidden files such as notebook checkpoints."""
    return [
        path
        for path in sorted(folder.glob(pattern))
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and path.is_file()
    ]


def latest_first(logs: Iterable[Path]) -> list[Path]:
    """Sort logs by their age, with other tools' files and then empty logs last.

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
