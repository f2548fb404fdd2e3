"""Do the monitor's work on another thread, in order, while the app's own thread goes on."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from functools import partial
from typing import Any

_current: ContextVar["Background | None"] = ContextVar("background", default=None)


class _Cancelled(BaseException):
    """Ends a job early. It is no `Exception`, which the monitor's guards would report."""


def current_background() -> "Background | None":
    """Return the `Background` whose thread this is, if it is one's."""
    return _current.get()


class Background:
    """A queue of jobs with one thread, which exists only while there is work."""

    def __init__(self) -> None:
        self._pool: ThreadPoolExecutor | None = None
        self._jobs: list[Future[None]] = []
        self._is_cancelled = False
        self._calls: deque[Callable[[], object]] = deque()

    def submit(self, work: Callable[[], object]) -> None:
        if self._pool is None:
            self._pool = ThreadPoolExecutor(1, "flwr-nmi-background", _current.set, (self,))
        self._jobs.append(self._pool.submit(self._run, work))

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except _Cancelled:
            pass
        except Exception as error:  # only strict=True lets one through
            self.on_the_apps_thread(partial(_raise, error))

    def stop_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise _Cancelled

    def on_the_apps_thread(self, call: Callable[[], object]) -> None:
        """Make a call into the user's code, which need not be safe on another thread."""
        self._calls.append(call)
        self.catch_up()

    def catch_up(self) -> None:
        """Make the calls that jobs have left for the app's thread."""
        while self._calls and not current_background():
            self._calls.popleft()()

    def wait(self, cancel: bool = False) -> None:
        """Wait for every job, and then make the calls that they have left.

        With `cancel` or on Ctrl-C, the round in hand is dropped once the current model has been
        run.
        """
        if self._pool and not current_background():
            self._is_cancelled |= cancel
            try:
                # Not `shutdown` alone: Python 3.11 takes a thread for ended if Ctrl-C hits `join`.
                wait(self._jobs)
            except KeyboardInterrupt:
                self._is_cancelled = True
                raise
            finally:
                self._pool.shutdown()
                self._pool = None
                self._jobs = []
                self._is_cancelled = False
        self.catch_up()

    def __reduce__(self) -> tuple[Any, ...]:
        return Background, ()


def _raise(error: Exception) -> None:
    raise error
