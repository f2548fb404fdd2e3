"""The lock beside a log: it keeps a second writer out, and shows whether the first one lives."""

from pathlib import Path
from weakref import WeakValueDictionary

from filelock import BaseFileLock, FileLock, Timeout

from flwr_nmi.runtime.guard import logger

_SECONDS_FOR_A_READER = 0.5  # which holds the lock for a moment, to see whether it is free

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
        self.is_held = True
        self._lock = _lock(log)
        _claims[log] = self

    @property
    def is_visible(self) -> bool:
        """Whether other processes can see the claim, which ends if the lock's file is deleted."""
        return self._lock is None or Path(self._lock.lock_file).exists()


def _lock(log: Path) -> BaseFileLock | None:
    """Take a log's lock, or return `None` on a file system without locks."""
    sidecar(log, "lock").touch()  # if the folder is not writable, that is the error to give
    lock = _lock_of(log)
    try:
        lock.acquire(timeout=_SECONDS_FOR_A_READER)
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
    """Return a hidden file that belongs to a log."""
    return log.with_name(f".{log.stem}.{kind}")


def has_a_writer(log: Path) -> bool | None:
    """Return whether a process holds a log's lock, or `None` if that cannot be told."""
    if not sidecar(log, "lock").exists():
        return None
    try:
        with _lock_of(log).acquire(blocking=False):
            return False
    except Timeout:
        return True
    except OSError:
        return None


def _lock_of(log: Path) -> BaseFileLock:
    # The library's fallback is a marker file, which would shut a killed run out of its own log.
    path = sidecar(log, "lock")
    return FileLock(path, thread_local=False, fallback_to_soft=False, preserve_lock_file=True)
