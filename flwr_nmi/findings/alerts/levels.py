"""Follow one signal as each client's own level, plus a level common to the round."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from flwr_nmi.findings.alerts.robust import median_slope, spread

USUAL_TURNS = 5

_RECENT_TURNS = 3
_COMMON_ROUNDS = 10
_NOISE_SAMPLES = 60
_LEARNED_SHARE = 0.2  # of the noise variance; the rest is the signal's usual noise
_ROUNDS_BEFORE_SHIFT = 3
_TURNS_BEFORE_OUTLIER = 2
_PEERS = 3
_STEEPEST = 2.0  # the most that a signal may rise for each unit of log size

Series = tuple[float, ...]


@dataclass(frozen=True)
class LevelMemory:
    """One signal's past. `usual` leaves out a client's turns under suspicion; `recent` does not."""

    usual: Mapping[str, Series] = field(default_factory=dict)
    recent: Mapping[str, Series] = field(default_factory=dict)
    common: Series = ()
    residuals: Series = ()


class Levels:
    """One round of one signal, set against its past. Its methods give z-scores, in any order.

    Parameters
    ----------
    values : mapping of client to value
        On the signal's alert scale, where a healthy client moves by about `noise`.
    suspects : container of clients
        They have no say in the common level.
    """

    def __init__(
        self,
        past: LevelMemory,
        values: Mapping[str, float],
        noise: float,
        suspects: Container[str],
    ) -> None:
        self._past, self._noise = past, noise
        self._trusted = sum(name not in suspects for name in values)
        self._common, self._own = past.common, {}
        if values:
            common = _common_level(past, values, suspects)
            self._common = (*past.common, common)[-_COMMON_ROUNDS:]
            self._own = {name: value - common for name, value in values.items()}
        self._recent = _extended(past.recent, self._own, _RECENT_TURNS)
        # Scaled down for a short past, which is itself uncertain.
        self._residuals = {
            name: (own - median(usual)) / math.sqrt(1 + 1 / len(usual))
            for name, own in self._own.items()
            if (usual := past.usual.get(name))
        }

    @property
    def is_measured(self) -> bool:
        return bool(self._own)

    def changes(self) -> dict[str, float]:
        """Each client against its own past."""
        learned = spread([*self._past.residuals, *self._residuals.values()])
        variance = _LEARNED_SHARE * learned**2 + (1 - _LEARNED_SHARE) * self._noise**2
        noise = max(math.sqrt(variance), learned / 2)
        return {name: residual / noise for name, residual in self._residuals.items()}

    def standings(self, log_sizes: Mapping[str, float]) -> dict[str, float]:
        """Each client against its peers, less what its size explains."""
        levels = {name: median(recent) for name, recent in self._recent.items()}
        if len(levels) < _PEERS:
            return {}
        if sized := {name: size for name, size in log_sizes.items() if name in levels}:
            slope = max(-_STEEPEST, min(median_slope(sized, levels), _STEEPEST))
            middle = median(sized.values())
            levels = {n: v - slope * (sized.get(n, middle) - middle) for n, v in levels.items()}
        centre = median(levels.values())
        noise = math.hypot(spread(level - centre for level in levels.values()), self._noise)
        ready = (name for name in self._own if len(self._recent[name]) >= _TURNS_BEFORE_OUTLIER)
        return {name: (levels[name] - centre) / noise for name in ready}

    def shift(self) -> float:
        """The round's common level against the last few rounds'."""
        if self._trusted < 2 or len(self._common) <= _ROUNDS_BEFORE_SHIFT:
            return 0.0
        *before, now = self._common
        noise = math.hypot(spread(b - a for a, b in pairwise(before)), self._noise)
        return (now - median(before[-_ROUNDS_BEFORE_SHIFT:])) / noise

    def memory(self, suspects: Container[str]) -> LevelMemory:
        """The past, with this round. A suspect's is kept as it was, to tell when it recovers."""
        trusted = {name: own for name, own in self._own.items() if name not in suspects}
        residuals = [value for name, value in self._residuals.items() if name in trusted]
        return LevelMemory(
            usual=_extended(self._past.usual, trusted, USUAL_TURNS),
            recent=self._recent,
            common=self._common,
            residuals=(*self._past.residuals, *residuals)[-_NOISE_SAMPLES:],
        )


def _common_level(
    past: LevelMemory, values: Mapping[str, float], suspects: Container[str]
) -> float:
    """What all clients did. Comparing changes makes it moot who was sampled."""
    known = (name for name in values if name in past.usual and name not in suspects)
    votes = [values[name] - median(past.usual[name]) for name in known]
    if 0 < len(votes) < _PEERS:  # last round breaks the tie between two clients
        votes.append(past.common[-1])
    return median(votes or values.values())


def _extended(
    series: Mapping[str, Series], latest: Mapping[str, float], length: int
) -> dict[str, Series]:
    longer = {name: (*series.get(name, ()), value)[-length:] for name, value in latest.items()}
    return {**series, **longer}
