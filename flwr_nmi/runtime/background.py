"""Do the monitor's work on another thread, in order, while the app's own thread goes on."""

import concurrent.futures.thread  # noqa: F401  # so that its exit hook runs after ours
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any


class _Cancelled(BaseException):
    """Not an Exception, which the monitor's guards would catch and report."""


class Job(threading.Thread):
    """It waits for the job before it, so that jobs run one at a time and in order."""

    def __init__(self, work: Callable[[], object], owner: "Background") -> None:
        super().__init__(name="flwr-nmi-background", daemon=True)
        self._work, self._owner, self._before = work, owner, owner.last

    def run(self) -> None:
        if self._before:
            self._before.join()
        try:
            self._work()
        except _Cancelled:
            pass
        except Exception as error:  # only strict=True lets one through
            self._owner.on_the_apps_thread(partial(_raise, error))
        del self._work, self._before  # they hold a round's payloads

    def stop_if_cancelled(self) -> None:
        if self._owner.is_cancelled:
            raise _Cancelled


def current_job() -> Job | None:
    return job if isinstance(job := threading.current_thread(), Job) else None


class Background:
    """It has no thread while it is idle."""

    def __init__(self) -> None:
        self.last: Job | None = None
        self.is_cancelled = False
        self._calls: deque[Callable[[], object]] = deque()

    def submit(self, work: Callable[[], object]) -> None:
        _IN_USE.add(self)
        self.last = Job(work, self)
        self.last.start()

    def on_the_apps_thread(self, call: Callable[[], object]) -> None:
        """For the user's code, which may draw random numbers that the app's thread must undo."""
        self._calls.append(call)
        self.catch_up()

    def catch_up(self) -> None:
        """Make the calls that jobs have left for the app's thread."""
        while self._calls and not current_job():
            self._calls.popleft()()

    def wait(self, cancel: bool = False) -> None:
        """With `cancel`, a round that is being scored is dropped after the model in hand."""
        if self.last and not current_job():
            self.is_cancelled = cancel
            self.last.join()
            self.last, self.is_cancelled = None, False
        self.catch_up()

    def __reduce__(self) -> tuple[Any, ...]:
        return Background, ()


def _raise(error: Exception) -> None:
    raise error


def _finish_all() -> None:
    for background in list(_IN_USE):
        background.wait(cancel=isinstance(getattr(sys, "last_value", None), KeyboardInterrupt))


_IN_USE: weakref.WeakSet[Background] = weakref.WeakSet()
# The legacy API never says that a run has ended. `atexit` would be too late, as thread pools have
# shut down by then.
threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
