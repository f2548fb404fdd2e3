"""Record a run's end when the app does not, so that only a killed run is left without one."""

import os
import sys
import weakref
from typing import Protocol

from flwr_nmi.rounds.recording import Recorder

_watched: "weakref.WeakSet[Run]" = weakref.WeakSet()


class Run(Protocol):
    """Anything that can record its own end, as a `DriftMonitor` can."""

    def record_end(self, error: BaseException | None = None) -> None: ...


def end_at_the_latest(run: Run, recorder: Recorder) -> None:
    """Have an end recorded when Python exits, or when `run` is garbage-collected before that."""
    if recorder.log and run not in _watched:
        _watched.add(run)
        weakref.finalize(run, _end, weakref.ref(run), recorder, os.getpid())


def _end(reference: "weakref.ref[Run]", recorder: Recorder, process: int) -> None:
    if os.getpid() != process:  # a forked child, such as a data loader's worker
        return
    run = reference()
    # At a prompt or in a notebook, the last exception did not end the process.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if run is None:
        recorder.close("the app let go of its monitor")
    elif error and recorder.lacks_an_end:
        run.record_end(error)
    else:
        recorder.close("its process ended")
