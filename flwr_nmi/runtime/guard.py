"""Keep the monitor's own failures, and its use of memory, from ending a run."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flwr_nmi.runtime.text import describe

# A child of Flower's logger: under `flwr run`, INFO from any other is not shown.
logger = logging.getLogger("flwr.nmi")
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ASSUMED_BYTES = 16 << 30  # where the system does not say
_ALWAYS_FITS = 64 << 20


class Guard:
    """Logs each kind of failure once and carries on. When strict, it raises instead."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.failures = 0
        self._reported: set[object] = set()

    @contextmanager
    def __call__(self, task: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.handle(task, error)

    def warn_once(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            logger.warning("NMI: %s.", message)

    def handle(self, task: str, error: Exception) -> str:
        """Deal with `error`, and return the reason to record in place of a score."""
        if self.strict:
            raise error
        self.failures += 1
        reason = f"the monitor could not {task} ({describe(error)})"
        if (task, type(error)) not in self._reported:
            self._reported.add((task, type(error)))
            logger.warning(
                "NMI: %s. Training goes on, and this is said once; strict=True raises instead.",
                reason,
            )
        return reason


def require_memory(needed: int, what: str, remedy: str) -> None:
    """Raise `MemoryError` if `needed` bytes are more than half of this machine's memory."""
    if needed > _ALWAYS_FITS and needed > (total := _total_bytes()) / 2:
        raise MemoryError(
            f"{what} needs about {needed / 2**30:,.1f} GiB, more than half of this machine's "
            f"{total / 2**30:,.1f} GiB of memory; {remedy}"
        )


def _total_bytes() -> int:
    total = _ASSUMED_BYTES
    with suppress(AttributeError, ValueError, OSError):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for path in _CONTAINER_LIMITS:
        with suppress(ValueError, OSError):
            total = min(total, int(Path(path).read_text()))
    return total
