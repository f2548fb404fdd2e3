"""Time several functions in turn, so that a busy machine slows them all alike."""

import time
from collections.abc import Callable, Mapping
from statistics import median

_QUICK_SECONDS = 1.0


def race(functions: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Median seconds for each function, once it is warm."""
    warm_up = {name: _seconds(function) for name, function in functions.items()}
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(repeats):
        for name, function in functions.items():
            # A quick function would be timed against its predecessor's spinning threads.
            if warm_up[name] < _QUICK_SECONDS:
                function()
            times[name].append(_seconds(function))
    return {name: median(values) for name, values in times.items()}


def _seconds(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started
