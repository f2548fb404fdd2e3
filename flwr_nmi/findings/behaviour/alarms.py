"""What every test of a client's turn returns."""

from dataclasses import dataclass

from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import Evidence


@dataclass(frozen=True)
class Alarm:
    """One sign that a client is unusual, or does harm.

    `level` is a measurement over its threshold, which has to be passed in two turns running. One
    noisy round of SGD is common, so it takes a higher threshold to count `at_once`. `text` says
    what was measured. There is a `cause` only where the measurement singles one out.
    """

    level: float
    at_once: bool = False
    text: str = ""
    evidence: tuple[Evidence, ...] = ()
    cause: Cause | None = None
    classes: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(
        cls, value: float, limits: tuple[float, float], text: str, *evidence: Evidence
    ) -> "Alarm":
        """Set a value against two `limits`: one for two turns running, and one for at once."""
        return cls(float(value / limits[0]), bool(value > limits[1]), text, evidence)


NOTHING = Alarm(0.0)
