"""Choose whom to score when there are more clients than `max_clients`."""

import hashlib
from collections.abc import Iterable, Mapping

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
