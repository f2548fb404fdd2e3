"""Which clients are scored in a round, and which number the round gets after a restart."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

Turns = Mapping[str, int]  # each client's latest turn, counted over all clients

_MOST_REMEMBERED = 1_000  # a client that is forgotten counts as having waited longest


def pick_clients(turns: Turns, names: Iterable[str], limit: int | None) -> tuple[Turns, list[str]]:
    """Those who have waited longest. A hash breaks ties, so names carry no bias."""
    if limit is None:
        return turns, list(names)

    def place_in_queue(name: str) -> tuple[int, bytes]:
        return turns.get(str(name), 0), hashlib.sha256(ascii(name).encode()).digest()

    offered = list(names)
    chosen = sorted(offered, key=place_in_queue)[:limit]
    numbered = enumerate(chosen, start=max(turns.values(), default=0) + 1)
    latest = {str(name): turn for turn, name in numbered}
    earlier = [(name, turn) for name, turn in turns.items() if name not in latest]
    return dict(earlier[-max(_MOST_REMEMBERED, 2 * len(offered)) :]) | latest, chosen


@dataclass(frozen=True)
class Numbering:
    """`last` counts rounds that were not scored too. `offset` is added to Flower's round.

    `is_restart` marks the next round that is logged.
    """

    last: int = 0
    offset: int = 0
    is_restart: bool = False

    def at(self, server_round: int) -> "Numbering":
        """The numbering that holds from `server_round` on, with `resume=True`."""
        if self.last and server_round <= 1:  # Flower counts from the start again
            return replace(self, offset=self.last + 1 - server_round, is_restart=True)
        if self.is_restart and server_round > self.last:  # the app knows its true round
            return replace(self, offset=0)
        return self

    def after(self, number: int) -> "Numbering":
        return Numbering(number, self.offset)
