"""One writer to a log: a lock between processes, and a hand-over within one."""

from pathlib import Path
from weakref import WeakValueDictionary

from filelock import BaseFileLock, FileLock, Timeout

_claims: "WeakValueDictionary[Path, Claim]" = WeakValueDictionary()


class InUseError(OSError):
    """Another process is writing to the log."""


class Claim:
    """The right to append to a log. It ends with this object, or with its process.

    An earlier claim in this process gives way, as when a notebook cell is run again.
    """

    _lock: BaseFileLock

    def __init__(self, log: Path) -> None:
        if earlier := _claims.get(log):
            earlier._lock.release()
        self._lock = FileLock(beside(log, "lock"), thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise InUseError("another process is writing to it") from None
        _claims[log] = self

    @property
    def is_held(self) -> bool:
        return self._lock.is_locked

    @property
    def is_visible(self) -> bool:
        """False once housekeeping has removed the lock's file, which others would look for."""
        return Path(self._lock.lock_file).exists()


def beside(log: Path, kind: str) -> Path:
    """A hidden file that belongs to a log."""
    return log.with_name(f".{log.stem}.{kind}")
