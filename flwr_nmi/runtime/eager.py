"""Keep the monitor's passes away from the app's `torch.compile`.

Compiled code is shared by every copy of a model. Under a dispatch mode, torch gives up compiling it
for good. Without one, the monitor's batches would use up the app's allowance of recompilations.
"""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

_COMPILER = "torch._dynamo.eval_frame"  # nothing is compiled until this has been imported

# The stance is the whole process's, so it is set by the first user and put back by the last.
_lock = threading.Lock()
_stance = ExitStack()
_users = 0


@contextmanager
def running_eagerly() -> Iterator[None]:
    """Have compiled functions run as plain Python inside this context."""
    global _users
    if _COMPILER not in sys.modules:
        yield
        return
    with _lock:
        if not _users:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _stance.close()


def is_in_compiled_code() -> bool:
    """Return whether any function on the call stack is wrapped by `torch.compile`."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_globals.get("__name__") == _COMPILER for frame in frames)
