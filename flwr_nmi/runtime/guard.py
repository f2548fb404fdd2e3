"""Keep the monitor's own failures away from training."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from flwr_nmi.runtime.text import describe

# A child of Flower's logger: under `flwr run`, INFO from any other is not shown.
logger = logging.getLogger("flwr.nmi")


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
