"""Do the monitor's work on another thread, in order, while the app's own thread goes on."""

import threading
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
        # Not `join`: once Ctrl-C has interrupted that, Python 3.11 takes the thread for ended.
        self.is_done = threading.Event()

    def run(self) -> None:
        try:
            if self._before:
                self._before.is_done.wait()
            self._work()
        except _Cancelled:
            pass
        except Exception as error:  # only strict=True lets one through
            self._owner.on_the_apps_thread(partial(_raise, error))
        finally:
            del self._work, self._before  # they hold a round's payloads
            self.is_done.set()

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
        self.last = Job(work, self)
        self.last.start()

    def on_the_apps_thread(self, call: Callable[[], object]) -> None:
        """For the user's code, which need not be safe on another thread."""
        self._calls.append(call)
        self.catch_up()

    def catch_up(self) -> None:
        """Make the calls that jobs have left for the app's thread."""
        while self._calls and not current_job():
            self._calls.popleft()()

    def wait(self, cancel: bool = False) -> None:
        """With `cancel` or on Ctrl-C, a round in hand is dropped after the model in hand."""
        if self.last and not current_job():
            self.is_cancelled |= cancel
            try:
                self.last.is_done.wait()
            except KeyboardInterrupt:
                self.is_cancelled = True
                self.last.is_done.wait()
                self._become_idle()
                raise
            self._become_idle()
        self.catch_up()

    def _become_idle(self) -> None:
        self.last = None
        self.is_cancelled = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Background, ()


def _raise(error: Exception) -> None:
    raise error
