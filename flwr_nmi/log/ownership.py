"""Keep a log to one writer: by a lock between processes, and by a hand-over within one."""

from pathlib import Path
from weakref import WeakValueDictionary

from filelock import BaseFileLock, FileLock, Timeout

from flwr_nmi.guard import logger

_claims: "WeakValueDictionary[Path, LogClaim]" = WeakValueDictionary()


class InUseError(OSError):
    """Another process is writing to the log."""


class LogClaim:
    """The right to append to a log. It ends with this object, or with its process.

    An earlier claim in this process gives way, as when a notebook cell is run again.
    """

    is_held: bool
    _lock: BaseFileLock | None

    def __init__(self, log: Path) -> None:
        if earlier := _claims.get(log):
            earlier.is_held = False
            if earlier._lock:
                earlier._lock.release()
        self.is_held, self._lock = True, _lock(log)
        _claims[log] = self

    @property
    def is_visible(self) -> bool:
        """False once the lock's file has been deleted, so that other processes cannot see it."""
        return self._lock is None or Path(self._lock.lock_file).exists()


def _lock(log: Path) -> BaseFileLock | None:
    """`None` on a file system without locks, as some network and cluster ones are."""
    path = sidecar(log, "lock")
    path.touch()  # if the folder is not writable, that is the error to give
    # The library's fallback is a marker file, which would shut a killed run out of its own log.
    lock = FileLock(path, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InUseError("another process is writing to it") from None
    except OSError as error:
        logger.warning(
            "NMI: %s cannot be locked (%s). It is written all the same; "
            "see that no second server resumes it.",
            log,
            error.strerror,
        )
        return None
    return lock


def sidecar(log: Path, kind: str) -> Path:
    """A hidden file that belongs to a log."""
    return log.with_name(f".{log.stem}.{kind}")
