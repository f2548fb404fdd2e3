"""What the monitor reports. What was not measured is `None`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from itertools import pairwise
from typing import Annotated

from msgspec import Meta

from flwr_nmi.records.causes import Cause
from flwr_nmi.runtime.flags import check_flags
from flwr_nmi.runtime.text import metric_key, plural

THRESHOLDS = (0.8, 0.6, 0.4, 0.2)
WITHHELD = "(withheld)"  # stands for any client, with per_client=False
ENOUGH_SAMPLES = 10  # of a class in the public data, for its recall to mean something

# The ranges that a log, or a client that scores itself, may claim. NaN is in none of them.
LARGEST = 1e300
Share = Annotated[float, Meta(ge=0, le=1)]
SignedShare = Annotated[float, Meta(ge=-1, le=1)]
Size = Annotated[float, Meta(ge=0, le=LARGEST)]
Number = Annotated[float, Meta(ge=-LARGEST, le=LARGEST)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
RoundNumber = Annotated[int, Meta(ge=-(2**53), le=2**53)]


class Band(StrEnum):
    """How heterogeneous the clients' data is, or how far one client's lies from the rest."""

    IID = "iid"
    LOW = "low"
    MODERATE = "moderate"
    HIGH = "high"
    EXTREME = "extreme"

    @property
    def level(self) -> int:
        """0 for IID to 4 for extreme."""
        return list(Band).index(self)

    @property
    def split_name(self) -> str:
        """The split of the labels that gives this band."""
        return "random" if SKEWS[self] is None else f"Dirichlet {SKEWS[self]:g}"


# The Dirichlet concentration of the label split that each band of skew is named after.
SKEWS = {Band.IID: None, Band.LOW: 5.0, Band.MODERATE: 1.0, Band.HIGH: 0.3, Band.EXTREME: 0.1}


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


class AlertKind(StrEnum):
    """What an alert is about. docs/reading.md describes each."""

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


class Difference(StrEnum):
    """What differs between the clients, besides their mix of labels."""

    SIZES = "sizes"
    INPUTS = "inputs"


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


def check_thresholds(thresholds: Sequence[float]) -> tuple[float, ...]:
    """Return the lower bounds of iid, low, moderate and high, or raise `ValueError`."""
    try:
        bounds = tuple(float(bound) for bound in thresholds)
    except (TypeError, ValueError):
        bounds = ()
    falling = all(upper > lower for upper, lower in pairwise(bounds))
    if not (len(bounds) == len(THRESHOLDS) and falling and bounds[0] <= 1 and bounds[-1] >= 0):
        raise ValueError(
            f"thresholds must be four falling numbers in [0, 1], like {THRESHOLDS}; "
            f"got {thresholds!r}"
        )
    return bounds


def band(nmi: float, thresholds: Sequence[float] = THRESHOLDS) -> Band:
    """Read an NMI off the published table. A report's `band` rests on more than this.

    Examples
    --------
    >>> band(0.8), band(0.55)
    (<Band.IID: 'iid'>, <Band.MODERATE: 'moderate'>)
    """
    if not 0 <= nmi <= 1:
        raise ValueError(f"nmi must be a number in [0, 1] and not NaN; got {nmi!r}")
    return list(Band)[sum(nmi < bound for bound in check_thresholds(thresholds))]


@dataclass(frozen=True)
class Evidence:
    """A measurement behind a problem.

    Attributes
    ----------
    name : what was measured
    value : the measurement
    expected : what it is compared with
    is_limit : whether `expected` is the most that is allowed
    whose : where `expected` comes from, in words that it completes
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
    """One finding, in words. The fields are described in docs/log-format.md."""

    kind: AlertKind
    client: str | None
    message: str
    cause: Cause | None = None
    classes: tuple[tuple[Count, Count], ...] = ()
    cost: SignedShare | None = None
    evidence: tuple[Evidence, ...] = ()

    @property
    def is_of_drift(self) -> bool:
        return self.kind.is_of_drift

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Problem:
    """Something that is wrong now. The fields are described in docs/log-format.md."""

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
        return self.kind.is_of_drift

    @property
    def term(self) -> str:
        """The glossary's word for it."""
        return self.status or self.kind

    @property
    def alert(self) -> Alert:
        return Alert(
            self.kind, self.client, self.message, self.cause, self.classes, None, self.evidence
        )

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class WeakClass:
    """A class that the model finds least often. Both names are ready to be shown."""

    name: str
    recall: Share
    samples: Count
    taken_for: str | None = None
    is_missed: bool = False  # it is all but never found, though it has enough public samples

    @property
    def is_uncertain(self) -> bool:
        return self.samples < ENOUGH_SAMPLES

    def __str__(self) -> str:
        mistake = f", mostly taken for {self.taken_for}" if self.taken_for else ""
        found = f"{self.recall:.0%} of its {plural(self.samples, 'public sample')} found"
        doubt = ", too few to trust" if self.is_uncertain else ""
        return f"{self.name} ({found}{mistake}{doubt})"


@dataclass(frozen=True)
class RunEnd:
    """How and when a run ended. `reason` is what it died of, or why it finished early."""

    state: RunState
    time: str
    reason: str | None = None

    def repeats(self, other: "RunEnd | None") -> bool:
        return other is not None and (self.state, self.reason) == (other.state, other.reason)


@dataclass(frozen=True)
class BandChange:
    """The federation's band has gone from `before` to `after` in round `since`, and stayed so."""

    before: Band
    after: Band
    since: RoundNumber

    def __str__(self) -> str:
        verb = "rose" if self.after.level > self.before.level else "fell"
        return (
            f"Heterogeneity {verb} from {self.before} to {self.after} in round {self.since}, "
            "and has stayed there."
        )


@dataclass(frozen=True, slots=True)
class ClientScore:
    """One client in one round. The fields are described in docs/log-format.md."""

    status: Status
    reason: str | None = None
    nmi: Share | None = None
    ami: Annotated[float, Meta(ge=-LARGEST, le=1)] | None = None
    cka: SignedShare | None = None
    update_norm: Size | None = None
    band: Band | None = None
    num_examples: Count | None = None
    output_shift: Share | None = None
    reversal: SignedShare | None = None
    layers: Mapping[str, Share | None] | None = None
    unexplained_shift: Share | None = None
    entropy_change: SignedShare | None = None
    first_layer_share: Share | None = None
    skew: Share | None = None
    label_mix: tuple[Share, ...] | None = None
    metrics: Mapping[str, Number] | None = None
    # It depends on who else took part, which a score does not.
    peer_nmi: Mapping[str, Share] | None = field(default=None, compare=False)
    is_silent: bool = False
    harm: Annotated[float, Meta(ge=-2, le=LARGEST)] | None = None
    prediction_nmi: Share | None = None
    input_novelty: Size | None = None

    @property
    def is_measured(self) -> bool:
        """Whether alerts have any signal to use. Head-only training has outputs, but no NMI."""
        return self.status is Status.OK or self.output_shift is not None


@dataclass(frozen=True)
class RoundReport:
    """One round. The fields are described in docs/log-format.md."""

    round: RoundNumber
    status: Status
    reason: str | None = None
    nmi: Share | None = None
    band: Band | None = None
    band_reason: str | None = None
    band_change: BandChange | None = None
    band_is_of_features: bool = False
    prediction_nmi: Share | None = None
    nmi_min: Share | None = None
    nmi_max: Share | None = None
    nmi_std: Share | None = None
    nmi_weighted: Annotated[float, Meta(ge=0, le=1 + 1e-9)] | None = None
    global_nmi: Share | None = None
    reference: str | None = None
    layers: Mapping[str, Share | None] | None = None
    counts: Mapping[str, Count] = field(default_factory=dict)
    seconds: Size = 0.0
    calibration_seconds: Size | None = None
    alerts: tuple[Alert, ...] = ()
    ongoing: Mapping[str, RoundNumber] = field(default_factory=dict)
    clients: Mapping[str, ClientScore] = field(default_factory=dict)
    health: Health | None = None
    health_reason: str | None = None
    self_scored: tuple[str, ...] = ()
    restarted: bool = False
    model_was_reset: bool = False
    skew: Share | None = None
    skew_interval: tuple[Share, Share] | None = None
    skew_band: Band | None = None
    skew_reason: str | None = None
    groups: tuple[tuple[str, ...], ...] = ()
    accuracy: Share | None = None
    loss: Size | None = None
    damage: str | None = None
    unjudged: str | None = None
    open_alerts: Count | None = None
    recovered: tuple[str, ...] = ()
    departed: tuple[str, ...] = ()
    quarantined: tuple[str, ...] = ()
    returned: tuple[str, ...] = ()
    quarantine_reason: str | None = None
    quarantine_is_on: bool = False
    time: str | None = field(default=None, compare=False)
    end: RunEnd | None = field(default=None, compare=False)
    balanced_accuracy: Share | None = None
    recall: tuple[Share | None, ...] | None = None
    auc: Share | None = None
    is_unbalanced: bool = False
    weak_classes: tuple[WeakClass, ...] = ()
    accuracy_reason: str | None = None
    evaluations: Mapping[str, Mapping[str, Number]] = field(default_factory=dict)
    served_worst: Mapping[str, str] = field(default_factory=dict)
    underserved: Mapping[str, RoundNumber] = field(default_factory=dict)
    run_faults: Mapping[Cause, RoundNumber] = field(default_factory=dict)
    unchecked: str | None = None
    damage_evidence: Evidence | None = None
    watches_outputs: bool = False
    differences: Mapping[Difference, str] = field(default_factory=dict)
    skew_bounds: tuple[Share, ...] = ()
    skew_is_lower_bound: bool = False
    problems: tuple[Problem, ...] = ()
    figures: Mapping[str, Number] = field(default_factory=dict)
    class_samples: tuple[Count, ...] = ()

    @property
    def has_died(self) -> bool:
        return self.end is not None and self.end.state is RunState.DIED

    @property
    def scored_apart(self) -> frozenset[str]:
        """The clients whose NMI and CKA are against another model than the round's reference."""
        return frozenset(self.self_scored if self.reference == "aggregated" else ())

    @property
    def is_measured(self) -> bool:
        """Whether any client was measured."""
        return self.nmi is not None or any(c.is_measured for c in self.clients.values())

    @property
    def is_unchanged(self) -> bool:
        """Whether every measured client sent back the very model that it was given."""
        return {score.update_norm for score in self.clients.values() if score.is_measured} == {0}

    @property
    def data_difference(self) -> Difference | None:
        """What differs in the clients' samples themselves, if there is evidence of anything."""
        return next((kind for kind in self.differences if kind is not Difference.SIZES), None)

    def group_numbers(self) -> dict[str, int]:
        """Return each grouped client's group, counted from 1."""
        return {name: number for number, group in enumerate(self.groups, 1) for name in group}

    def held_after(self, held: Iterable[str]) -> tuple[str, ...]:
        """Return who is in quarantine after this round.

        A client that was not sampled stays as it was.
        """
        released = {*self.returned, *self.departed}
        staying = (name for name in held if name not in released)
        return tuple(dict.fromkeys((*staying, *self.quarantined)))

    def metrics(self) -> dict[str, float]:
        """Return the few numbers that join Flower's own metrics."""
        return _measured(
            {
                "nmi-band": self.band.level if self.band else None,
                "nmi-predictions": self.prediction_nmi,
                "nmi-mean": self.nmi,
                "nmi-min": self.nmi_min,
                "nmi-max": self.nmi_max,
                "nmi-std": self.nmi_std,
                "nmi-skew": self.skew,
                "nmi-skew-band": self.skew_band.level if self.skew_band else None,
                "nmi-accuracy": self.accuracy,
                "nmi-open-alerts": self.open_alerts,
                "nmi-quarantined": len(self.quarantined) if self.quarantine_is_on else None,
            }
        )

    def scalars(self, *, clients: bool = True) -> dict[str, float]:
        """Return a flat dict for experiment trackers. What was not measured is left out."""
        check_flags(clients=clients)
        values = {
            "nmi-weighted": self.nmi_weighted,
            "nmi-global": self.global_nmi,
            "nmi-loss": self.loss,
            "nmi-balanced-accuracy": self.balanced_accuracy,
            "nmi-auc": self.auc,
            **{f"nmi-{metric_key(name)}": value for name, value in self.figures.items()},
            "nmi-health": self.health.level if self.health else None,
            "nmi-scored": self.counts.get(Status.OK, 0),
            "nmi-alerts": len(self.alerts),
            "nmi-seconds": self.seconds,
        }
        for layer, value in (self.layers or {}).items():
            values[f"nmi-layer/{metric_key(layer)}"] = value
        if clients:
            for name, score in self.clients.items():
                values[f"nmi-client/{metric_key(name)}"] = score.nmi
        return self.metrics() | _measured(values)


def utc_now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def _measured(values: Mapping[str, float | None]) -> dict[str, float]:
    return {key: value for key, value in values.items() if value is not None}


class UnscorableError(ValueError):
    """A model cannot be scored. Carries the status that the report will show."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(status, reason)
        self.status = status
        self.reason = reason

    def __str__(self) -> str:
        return self.reason
