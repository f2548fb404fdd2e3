"""Alert once for a lasting condition, and notice when it is over."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

_CALM = 0.7  # of the lower threshold: the gap keeps a borderline case from flickering
_CALM_TURNS = 3
_ESCALATION = 2.0


@dataclass
class Episode:
    since: int
    surprises: deque[float]  # of the last few turns


class Episodes:
    """The open episodes of one kind of alert.

    One opens on a surprise above `at_once`, or above `if_repeated` twice running: a single
    unlucky round of SGD is common, and two are not.
    """

    def __init__(self, at_once: float, if_repeated: float) -> None:
        self._at_once, self._if_repeated = at_once, if_repeated
        self._doubted: dict[str, int] = {}
        self.open: dict[str, Episode] = {}

    def __contains__(self, name: object) -> bool:
        return name in self.open or name in self._doubted

    def update(self, server_round: int, surprises: Mapping[str, float]) -> list[str]:
        """Whose episode opens in this round, the most surprising first."""
        opened = [n for n, surprise in surprises.items() if self._opens(n, server_round, surprise)]
        return sorted(opened, key=surprises.__getitem__, reverse=True)

    def _opens(self, name: str, server_round: int, surprise: float) -> bool:
        episode, doubted_since = self.open.get(name), self._doubted.pop(name, None)
        # A mild episode must not hide a grave fault that comes on top of it.
        if episode and surprise <= max(self._at_once, _ESCALATION * max(episode.surprises)):
            episode.surprises.append(surprise)
            if max(episode.surprises) < _CALM * self._if_repeated:
                del self.open[name]
            return False
        if surprise > (self._at_once if doubted_since is None else self._if_repeated):
            self.open[name] = Episode(doubted_since or server_round, deque([surprise], _CALM_TURNS))
            return True
        if surprise > self._if_repeated:
            self._doubted[name] = server_round
        return False
