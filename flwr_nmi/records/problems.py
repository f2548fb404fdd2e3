"""What is wrong, with its evidence."""

from dataclasses import dataclass
from enum import StrEnum

from flwr_nmi.records.causes import Cause
from flwr_nmi.records.ranges import LARGEST, Count, Number, RoundNumber, SignedShare
from flwr_nmi.records.statuses import Status


class AlertKind(StrEnum):
    """What an alert is about.

    A client has changed, has stood apart from the start, has failed, or is failed by the model. Or
    most clients have moved at once, or the run itself is at fault.
    """

    CLIENT_CHANGED = "client-changed"
    CLIENT_OUTLIER = "client-outlier"
    FEDERATION_SHIFTED = "federation-shifted"
    CLIENT_FAILED = "client-failed"
    CLIENT_UNDERSERVED = "client-underserved"
    RUN_FAULT = "run-fault"

    @property
    def is_of_drift(self) -> bool:
        """Whether it says that a client's updates differ, from its past or from its peers'."""
        return self in (AlertKind.CLIENT_CHANGED, AlertKind.CLIENT_OUTLIER)


class Check(StrEnum):
    """What found a problem. A check for a fault of the run goes by that fault's `Cause`."""

    BEHAVIOUR = "behaviour"
    SHIFT = "shift"
    COUNT = "count"
    STALL = "stall"
    NEW_START = "new-start"
    OWN_START = "own-start"
    OLD_START = "old-start"
    BLOW_UP = "blow-up"
    INPUT_SCALE = "input-scale"
    REPLY = "reply"
    WEIGHTS = "weights"
    EVALUATION = "evaluation"
    DAMAGE = "damage"
    DECLINE = "decline"
    ROUND = "round"
    END = "end"


@dataclass(frozen=True)
class Evidence:
    """A measurement behind a problem.

    Attributes
    ----------
    name, value
        What was measured, and the measurement.
    expected
        What it is compared with.
    is_limit
        Whether `expected` is the most that is allowed, and not a usual value.
    whose
        Where a usual value comes from, in words that it completes.
    """

    name: str
    value: Number
    expected: Number
    is_limit: bool = False
    whose: str = "a sound run has"

    def __post_init__(self) -> None:
        for part in ("value", "expected"):  # as plain numbers that a log can hold
            number = max(-LARGEST, min(LARGEST, float(getattr(self, part))))
            object.__setattr__(self, part, float(f"{number:.6g}"))

    def __str__(self) -> str:
        what = "the limit is" if self.is_limit else self.whose
        return f"{self.name}: {self.value:z.3g} ({what} {self.expected:z.3g})"


@dataclass(frozen=True)
class Alert:
    """The news that a problem has been confirmed, or that its cause has been found.

    Attributes
    ----------
    kind
        What the alert is about.
    client
        The client's name, or `None` for the run.
    message
        What happened, in words.
    cause
        What seems to have caused it, or `None` if nothing shows that.
    classes
        For `relabelled`, the pairs of class numbers (from, to). A swap is two pairs.
    cost
        The public accuracy without this client in the average, less that with it.
    evidence
        The measurements that raised it.
    """

    kind: AlertKind
    client: str | None
    message: str
    cause: Cause | None = None
    classes: tuple[tuple[Count, Count], ...] = ()
    cost: SignedShare | None = None
    evidence: tuple[Evidence, ...] = ()

    @property
    def is_of_drift(self) -> bool:
        """Whether a client's updates differ, from its past or from its peers'."""
        return self.kind.is_of_drift

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Problem:
    """Something that is wrong now.

    Attributes
    ----------
    client, kind, cause
        As in an `Alert`.
    since
        The round in which it began.
    confirmed
        False if it is only suspected, and so raises no alert.
    message, evidence
        As in an `Alert`.
    check
        Which check found it.
    as_of
        The last round that showed it.
    classes
        As in an `Alert`.
    status
        For a failure, the status of the client or the round.
    """

    client: str | None
    kind: AlertKind
    cause: Cause | None
    since: RoundNumber
    confirmed: bool
    message: str
    evidence: tuple[Evidence, ...] = ()
    check: str = ""
    as_of: RoundNumber = 0
    classes: tuple[tuple[Count, Count], ...] = ()
    status: Status | None = None

    @property
    def is_of_drift(self) -> bool:
        """Whether a client's updates differ, from its past or from its peers'."""
        return self.kind.is_of_drift

    @property
    def term(self) -> str:
        """The glossary's word for it."""
        return self.status or self.kind

    @property
    def alert(self) -> Alert:
        """The alert that tells of it."""
        return Alert(
            self.kind, self.client, self.message, self.cause, self.classes, None, self.evidence
        )

    def __str__(self) -> str:
        return self.message
