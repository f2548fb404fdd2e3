"""Which clients are scored in a round, and which number the round gets after a restart."""

import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

Turns = Mapping[str, int]  # each client's latest turn, counted over all clients

_MOST_REMEMBERED = 1_000  # a client that is forgotten counts as having waited longest


def pick_clients(turns: Turns, names: Iterable[str], limit: int | None) -> tuple[Turns, list[str]]:
    """Return the next turns, and those who have waited longest.

    A seeded shuffle breaks ties, so that neither a name nor its pseudonym has a say.
    """
    offered = list(names)
    if limit is None:
        return turns, offered
    last_turn = max(turns.values(), default=0)
    shuffled = random.Random(last_turn).sample(offered, len(offered))
    chosen = sorted(shuffled, key=lambda name: turns.get(name, 0))[:limit]
    numbered = enumerate(chosen, start=last_turn + 1)
    latest = {str(name): turn for turn, name in numbered}
    earlier = [(name, turn) for name, turn in turns.items() if name not in latest]
    return dict(earlier[-max(_MOST_REMEMBERED, 2 * len(offered)) :]) | latest, chosen


@dataclass(frozen=True)
class Numbering:
    """How Flower's round numbers become the log's.

    `last` counts rounds that were not scored too. `offset` is added to Flower's round.

    `is_restart` marks the next round that is logged.
    """

    last: int = 0
    offset: int = 0
    is_restart: bool = False

    def at(self, server_round: int) -> "Numbering":
        """Return the numbering that holds from `server_round` on, with `resume=True`."""
        if self.last and server_round <= 1:  # Flower counts from the start again
            return replace(self, offset=self.last + 1 - server_round, is_restart=True)
        if self.is_restart and server_round > self.last:  # the app knows its true round
            return replace(self, offset=0)
        return self

    def after(self, number: int) -> "Numbering":
        return Numbering(number, self.offset)
