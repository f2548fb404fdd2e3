"""What a check returns."""

from collections.abc import Iterator
from dataclasses import dataclass

from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import Evidence


@dataclass(frozen=True)
class Fault:
    """What a check has found. `text` says what is wrong, with its figure.

    It counts once it has shown so many `turns` running. With `is_harmful`, the client's reply
    spoils the average.
    """

    cause: Cause
    text: str
    evidence: tuple[Evidence, ...]
    turns: int = 1
    is_harmful: bool = False


Found = Iterator[tuple[str, Fault | None]]  # a client that could not be checked is left out
