"""Follow one signal as each client's own level, plus a level common to the round."""

import math
from collections import defaultdict, deque
from collections.abc import Container, Mapping
from itertools import combinations, pairwise
from statistics import median

from flwr_nmi.findings.alerts.signals import Signal, spread

MEMORY = 5

_NOISE_SAMPLES = 60
_LEARNED_SHARE = 0.2  # of the noise variance; the rest is the signal's usual noise
_ROUNDS_BEFORE_SHIFT = 3
_TURNS_BEFORE_OUTLIER = 2
_PEERS = 3
_STEEPEST = 2.0  # the most that a signal may rise for each unit of log size
_SLOPE_CLIENTS = 100


class Tracker:
    """Call `begin` with a round, ask for its z-scores, then call `finish`."""

    def __init__(self, signal: Signal) -> None:
        self.signal = signal
        self._usual: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=MEMORY))
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=3))
        self._common: deque[float] = deque(maxlen=2 * MEMORY)
        self._residuals: deque[float] = deque(maxlen=_NOISE_SAMPLES)
        self._net: dict[str, float] = {}
        self._trusted = 0

    def begin(self, values: Mapping[str, float], suspects: Container[str]) -> None:
        """Take out what all clients did. Comparing changes makes it moot who was sampled."""
        self._net, self._trusted = {}, sum(name not in suspects for name in values)
        if not values:
            return
        known = (name for name in values if name in self._usual and name not in suspects)
        votes = [values[name] - median(self._usual[name]) for name in known]
        if 0 < len(votes) < _PEERS:  # last round breaks the tie between two clients
            votes.append(self._common[-1])
        self._common.append(median(votes or values.values()))
        self._net = {name: value - self._common[-1] for name, value in values.items()}
        for name, net in self._net.items():
            self._recent[name].append(net)

    def changes(self) -> dict[str, float]:
        """Each client against its own past."""
        residuals = self._own_residuals()
        learned = spread([*self._residuals, *residuals.values()])
        variance = _LEARNED_SHARE * learned**2 + (1 - _LEARNED_SHARE) * self.signal.noise**2
        noise = max(math.sqrt(variance), learned / 2)
        return {name: residual / noise for name, residual in residuals.items()}

    def standings(self, log_sizes: Mapping[str, float]) -> dict[str, float]:
        """Each client against its peers, less what its size explains."""
        levels = {name: median(recent) for name, recent in self._recent.items()}
        if len(levels) < _PEERS:
            return {}
        sized = {name: size for name, size in log_sizes.items() if name in levels}
        if sized:
            slope, middle = _slope(levels, sized), median(sized.values())
            levels = {n: v - slope * (sized.get(n, middle) - middle) for n, v in levels.items()}
        centre = median(levels.values())
        noise = math.hypot(spread(v - centre for v in levels.values()), self.signal.noise)
        ready = (name for name in self._net if len(self._recent[name]) >= _TURNS_BEFORE_OUTLIER)
        return {name: (levels[name] - centre) / noise for name in ready}

    def shift(self) -> float:
        """The round's common level against the last few rounds'."""
        if self._trusted < 2 or len(self._common) <= _ROUNDS_BEFORE_SHIFT:
            return 0.0
        *before, now = self._common
        noise = math.hypot(spread(b - a for a, b in pairwise(before)), self.signal.noise)
        return (now - median(before[-_ROUNDS_BEFORE_SHIFT:])) / noise

    def finish(self, suspects: Container[str]) -> None:
        """Learn from the round. A suspect's past is kept as it was, to tell when it recovers."""
        self._residuals.extend(r for n, r in self._own_residuals().items() if n not in suspects)
        for name, net in self._net.items():
            if name not in suspects:
                self._usual[name].append(net)

    def _own_residuals(self) -> dict[str, float]:
        """Scaled down for a short past, which is itself uncertain."""
        return {
            name: (net - median(past)) / math.sqrt(1 + 1 / len(past))
            for name, net in self._net.items()
            if (past := self._usual.get(name))
        }


def _slope(levels: Mapping[str, float], sizes: Mapping[str, float]) -> float:
    """Theil and Sen's median slope, over clients spread evenly by size."""
    names = sorted(sizes, key=sizes.__getitem__)[:: len(sizes) // _SLOPE_CLIENTS + 1]
    pairs = ((a, b) for a, b in combinations(names, 2) if sizes[a] != sizes[b])
    slope = median([(levels[b] - levels[a]) / (sizes[b] - sizes[a]) for a, b in pairs] or [0.0])
    return max(-_STEEPEST, min(slope, _STEEPEST))
