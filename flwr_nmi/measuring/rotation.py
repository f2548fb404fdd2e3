"""Choose whom to score when there are more clients than `max_clients`."""

import hashlib
from collections.abc import Iterable


class Rotation:
    """Takes those who have waited longest. A hash breaks ties, so names carry no bias."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._turns = 0
        self._last_turn: dict[str, int] = {}

    def pick(self, names: Iterable[str]) -> list[str]:
        if self._limit is None:
            return list(names)
        chosen = sorted(names, key=self._place_in_queue)[: self._limit]
        for name in chosen:
            self._turns += 1
            self._last_turn[name] = self._turns
        return chosen

    def _place_in_queue(self, name: str) -> tuple[int, bytes]:
        return self._last_turn.get(name, 0), hashlib.sha256(ascii(name).encode()).digest()
