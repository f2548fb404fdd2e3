"""Refuse work that cannot fit in memory before the operating system kills the run for it."""

import os
from contextlib import suppress
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_ASSUMED_BYTES = 16 << 30  # where the system does not say
_ALWAYS_FITS = 64 << 20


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
