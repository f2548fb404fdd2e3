"""Choose whom to score when there are more clients than `max_clients`."""

import hashlib
from collections.abc import Iterable, Mapping

Turns = Mapping[str, int]  # each client's latest turn, counted over all clients


def pick_clients(turns: Turns, names: Iterable[str], limit: int | None) -> tuple[Turns, list[str]]:
    """Those who have waited longest. A hash breaks ties, so names carry no bias."""
    if limit is None:
        return turns, list(names)

    def place_in_queue(name: str) -> tuple[int, bytes]:
        return turns.get(str(name), 0), hashlib.sha256(ascii(name).encode()).digest()

    chosen = sorted(names, key=place_in_queue)[:limit]
    numbered = enumerate(chosen, start=max(turns.values(), default=0) + 1)
    return {**turns, **{str(name): turn for turn, name in numbered}}, chosen
