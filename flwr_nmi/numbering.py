"""Number a resumed run's rounds, whichever way the app counts after its restart."""

from dataclasses import dataclass, replace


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
