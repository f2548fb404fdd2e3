"""What a finding keeps of each client: a table with a row each, which never outgrows a limit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_nmi.metrics.arrays import Counts, Floats

_MOST_BYTES = 16 << 20
_ROUNDS_ALWAYS_KEPT = 2  # the clients of this many rounds are kept even beyond the limits


@dataclass(frozen=True)
class RowLimits:
    """The most rows that a table keeps.

    Clients that came only once have a limit of their own, so they cannot crowd out the rest.
    """

    returning: int
    newcomers: int


ALL_CLIENTS = RowLimits(returning=10_000, newcomers=1_000)
_NO_COUNTS = np.zeros(0, np.int32)


@dataclass(frozen=True, eq=False)
class ClientTable:
    """Named columns with a row a client, from the one seen longest ago to the latest."""

    names: tuple[str, ...] = ()
    turns: Counts = field(default_factory=_NO_COUNTS.copy)  # how often each row was written
    last_seen: Counts = field(default_factory=_NO_COUNTS.copy)  # the round in which it last was
    columns: Mapping[str, Floats] = field(default_factory=dict)

    def __post_init__(self) -> None:
        arrays = (self.turns, self.last_seen, *self.columns.values())
        if any(len(array) != len(self.names) for array in arrays):
            raise ValueError("a table's columns differ in length")

    def __contains__(self, name: object) -> bool:
        return name in self._rows

    def turns_of(self, names: Sequence[str]) -> Counts:
        return self._take(self.turns, names)

    def last_seen_of(self, names: Sequence[str]) -> Counts:
        return self._take(self.last_seen, names)

    def recall(self, column: str, names: Sequence[str], shape: Sequence[int] = ()) -> Floats:
        """Return a row of `shape` for each name. An unknown client's is all zeros."""
        if column not in self.columns:
            return np.zeros((len(names), *shape), np.float32)
        return self._take(self.columns[column], names)

    def with_rows(
        self, number: int, names: Sequence[str], limits: RowLimits, **columns: Floats
    ) -> "ClientTable":
        """Return the table after round `number`, with new rows for `names`.

        Other columns carry on.
        """
        if not names:
            return self
        carried = self.columns.keys() - columns.keys()
        columns |= {name: self.recall(name, names) for name in carried}
        row_bytes = sum(column.nbytes for column in columns.values()) // len(names)
        kept = self._rows_to_keep(names, limits, affordable=_MOST_BYTES // max(row_bytes, 1))
        return ClientTable(
            (*(self.names[row] for row in kept.tolist()), *names),
            np.concatenate([self.turns[kept], self.turns_of(names) + 1]),
            np.concatenate([self.last_seen[kept], np.full(len(names), number % 2**31, np.int32)]),
            {name: self._joined(name, kept, columns[name]) for name in sorted(columns)},
        )

    def _joined(self, column: str, kept: Any, new: Floats) -> Floats:
        if column not in self.columns:
            return np.concatenate([np.zeros((len(kept), *new.shape[1:]), new.dtype), new])
        return np.concatenate([self.columns[column][kept], new])

    def _rows_to_keep(self, rewritten: Sequence[str], limits: RowLimits, affordable: int) -> Any:
        is_kept = np.ones(len(self.names), bool)
        is_kept[[self._rows[name] for name in rewritten if name in self._rows]] = False
        least = _ROUNDS_ALWAYS_KEPT * len(rewritten)
        returning = np.flatnonzero(is_kept & (self.turns > 1))
        returning = returning[-max(min(limits.returning, affordable), least) :]
        newcomers = np.flatnonzero(is_kept & (self.turns == 1))
        newcomers = newcomers[-max(min(limits.newcomers, affordable // 2), least) :]
        return np.sort(np.concatenate([returning, newcomers]))

    def _take(self, array: NDArray[Any], names: Sequence[str]) -> NDArray[Any]:
        rows = np.array([self._rows.get(name, -1) for name in names], np.intp)
        taken = np.zeros((len(names), *array.shape[1:]), array.dtype)
        taken[rows >= 0] = array[rows[rows >= 0]]
        return taken

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.names)}
