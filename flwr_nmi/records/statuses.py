"""How a model, a round or a run has fared."""

from enum import StrEnum


class Status(StrEnum):
    """Whether something was scored and, if not, what stood in the way."""

    OK = "ok"
    COLLAPSED = "collapsed"
    NON_FINITE = "non-finite"
    INCOMPATIBLE = "incompatible"
    FAILED = "failed"
    NOT_MEASURABLE = "not-measurable"
    SKIPPED = "skipped"  # a round that `every` leaves out; never logged

    @property
    def is_fault(self) -> bool:
        """Whether something is broken, as against only not measurable."""
        return self not in (Status.OK, Status.NOT_MEASURABLE, Status.SKIPPED)


class RunState(StrEnum):
    """How a run ended."""

    FINISHED = "finished"
    INTERRUPTED = "interrupted"
    DIED = "died"


class Health(StrEnum):
    """The verdict on a run, as of one round."""

    HEALTHY = "healthy"
    NEEDS_ATTENTION = "needs-attention"
    CANNOT_TELL = "cannot-tell"

    @property
    def level(self) -> int:
        """0 for healthy, 1 for cannot tell and 2 for needs attention."""
        return (Health.HEALTHY, Health.CANNOT_TELL, Health.NEEDS_ATTENTION).index(self)


class UnscorableError(ValueError):
    """A model cannot be scored. Carries the status that the report will show."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(status, reason)
        self.status = status
        self.reason = reason

    def __str__(self) -> str:
        return self.reason
