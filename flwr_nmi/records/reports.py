"""What the monitor reports. What was not measured is `None`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated

from msgspec import Meta

from flwr_nmi.records.bands import Band, BandChange
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import Alert, Evidence, Problem
from flwr_nmi.records.ranges import LARGEST, Count, Number, RoundNumber, Share, SignedShare, Size
from flwr_nmi.records.statuses import Health, RunState, Status
from flwr_nmi.runtime.flags import check_flags
from flwr_nmi.runtime.text import metric_key, plural

WITHHELD = "(withheld)"  # stands for any client, with per_client=False
ENOUGH_SAMPLES = 10  # of a class in the public data, for its recall to mean something


class Difference(StrEnum):
    """What differs between the clients, besides their mix of labels."""

    SIZES = "sizes"
    INPUTS = "inputs"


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
        """Return whether `other` is the same end, whenever it was recorded."""
        return other is not None and (self.state, self.reason) == (other.state, other.reason)


@dataclass(frozen=True, slots=True)
class ClientScore:
    """One client in one round. What was not measured is `None`.

    Attributes
    ----------
    status, reason
        Whether it was scored and, if not, why not.
    is_silent
        Whether it failed by sending no reply at all.
    num_examples, metrics
        The count and the other numbers that it sent with its weights.
    band
        How far its data lies from the federation's.
    skew, label_mix
        How far its estimated mix of labels lies from the federation's and, with
        `label_mix=True`, that mix.
    prediction_nmi
        The NMI between its model's predictions and the reference model's.
    nmi, ami, cka
        How alike its features and the reference model's are, at the first watched layer.
    layers
        The NMI at each layer, where several are watched.
    peer_nmi
        Its NMI with each other client, in rounds of up to 20. This depends on who else took
        part, so it does not count when scores are compared for equality.
    update_norm
        The Euclidean distance of its parameters from the starting model's.
    first_layer_share
        How far its first trained layer moved, as a share of that and the last together.
    input_novelty
        How far its update points to inputs unlike the public ones.
    output_shift, unexplained_shift
        How far its outputs moved, and how far once its mix of labels is taken out.
    entropy_change
        The change in its outputs' entropy, once its mix of labels is taken out.
    reversal
        How far its training undid what the starting model had learned, from -1 to 1.
    harm
        How much worse its training made the model on data like its own. Below 0 is a gain.
    """

    status: Status
    reason: str | None = None
    is_silent: bool = False
    num_examples: Count | None = None
    metrics: Mapping[str, Number] | None = None

    band: Band | None = None
    skew: Share | None = None
    label_mix: tuple[Share, ...] | None = None

    prediction_nmi: Share | None = None
    nmi: Share | None = None
    ami: Annotated[float, Meta(ge=-LARGEST, le=1)] | None = None
    cka: SignedShare | None = None
    layers: Mapping[str, Share | None] | None = None
    peer_nmi: Mapping[str, Share] | None = field(default=None, compare=False)

    update_norm: Size | None = None
    first_layer_share: Share | None = None
    input_novelty: Size | None = None
    output_shift: Share | None = None
    unexplained_shift: Share | None = None
    entropy_change: SignedShare | None = None
    reversal: SignedShare | None = None
    harm: Annotated[float, Meta(ge=-2, le=LARGEST)] | None = None

    @property
    def is_measured(self) -> bool:
        """Whether alerts have any signal to use. Head-only training has outputs, but no NMI."""
        return self.status is Status.OK or self.output_shift is not None


@dataclass(frozen=True)
class RoundReport:
    """One round. What was not measured is `None`.

    Attributes
    ----------
    round
        Flower's round number, counted on after a restart.
    status, reason
        Whether the round was scored and, if not, why not.
    clients, counts
        Each client's `ClientScore` by name, and how many have each status.
    self_scored
        The clients that sent their own score.
    band, band_reason
        How heterogeneous the clients' data is, and what that rests on or why there is no band.
    band_change
        A lasting change of the band, in the round that tells of it.
    band_is_of_features
        Whether the band is of the old kind: the published table's band of `nmi`. Only a round
        that an earlier release logged has one.
    skew, skew_interval, skew_band, skew_reason
        The label skew, an interval that holds it about nine times in ten, its band, and what
        qualifies it or why there is none.
    skew_bounds
        The skews at which the bands from `low` to `extreme` begin, for this federation.
    skew_is_lower_bound
        Whether the true skew may be higher, as an earlier release could say.
    differences
        What else differs between the clients, each with its evidence in words.
    groups
        The groups of like clients, the largest first.
    prediction_nmi, nmi
        The clients' mean NMI on predictions and on features.
    nmi_min, nmi_max, nmi_std, nmi_weighted
        The spread of the NMI on features, and its mean weighted by `num_examples`.
    layers
        The mean NMI at each layer, where several are watched.
    global_nmi
        The NMI between the new global model and the one before.
    reference
        What the clients were compared with: "aggregated" or "previous".
    watches_outputs
        Whether the features are the outputs, as the default layer is not trained.
    accuracy, balanced_accuracy, auc, loss
        The new global model's figures on the public data, if that has labels.
    figures
        The task's own figures, such as "r2", "dice" or "perplexity".
    recall, class_samples, weak_classes
        Each class's recall and public samples, and up to three classes with the lowest recall.
    is_unbalanced
        Whether the public classes are so unequal that balanced accuracy says more.
    accuracy_reason
        Why these figures are not those of the clients' models, as under FedBN.
    evaluations
        Each client's own numbers from evaluating this model.
    served_worst
        The clients that the model serves worst by those numbers, each with the reason.
    health, health_reason
        The verdict on the run, and why.
    problems
        All that is open after this round, the most pressing first.
    alerts, open_alerts
        The new alerts, and how many are open.
    ongoing, underserved, run_faults
        The clients with an open alert, those that the model has failed, and the run's open
        causes, each with the round in which that began.
    damage, damage_evidence
        Why the global model counts as damaged, and the measurement behind that.
    recovered, departed
        The clients whose trouble ended in this round, by recovery or as they have left.
    unjudged, unchecked
        Why there is too little evidence for a verdict, and which checks could not run.
    quarantine_is_on, quarantined, returned
        Whether quarantine is on, who was left out of this aggregate, and who is back in it.
    quarantine_reason
        Why a harmful client was not left out.
    restarted, model_was_reset
        Whether this is the first round after a resume, and whether the model then began anew.
    seconds, calibration_seconds
        The monitor's time, and the part of it that was spent on simulated clients.
    time, end
        When the round ended, in UTC, and in a run's last round how the run did. Neither counts
        when reports are compared for equality.
    not_recorded
        What the round lacks, in words, if an earlier release logged it.
    """

    round: RoundNumber
    status: Status
    reason: str | None = None
    clients: Mapping[str, ClientScore] = field(default_factory=dict)
    counts: Mapping[str, Count] = field(default_factory=dict)
    self_scored: tuple[str, ...] = ()

    band: Band | None = None
    band_reason: str | None = None
    band_change: BandChange | None = None
    band_is_of_features: bool = False
    skew: Share | None = None
    skew_interval: tuple[Share, Share] | None = None
    skew_band: Band | None = None
    skew_reason: str | None = None
    skew_bounds: tuple[Share, ...] = ()
    skew_is_lower_bound: bool = False
    differences: Mapping[Difference, str] = field(default_factory=dict)
    groups: tuple[tuple[str, ...], ...] = ()

    prediction_nmi: Share | None = None
    nmi: Share | None = None
    nmi_min: Share | None = None
    nmi_max: Share | None = None
    nmi_std: Share | None = None
    nmi_weighted: Annotated[float, Meta(ge=0, le=1 + 1e-9)] | None = None
    layers: Mapping[str, Share | None] | None = None
    global_nmi: Share | None = None
    reference: str | None = None
    watches_outputs: bool = False

    accuracy: Share | None = None
    balanced_accuracy: Share | None = None
    auc: Share | None = None
    loss: Size | None = None
    figures: Mapping[str, Number] = field(default_factory=dict)
    recall: tuple[Share | None, ...] | None = None
    class_samples: tuple[Count, ...] = ()
    weak_classes: tuple[WeakClass, ...] = ()
    is_unbalanced: bool = False
    accuracy_reason: str | None = None
    evaluations: Mapping[str, Mapping[str, Number]] = field(default_factory=dict)
    served_worst: Mapping[str, str] = field(default_factory=dict)

    health: Health | None = None
    health_reason: str | None = None
    problems: tuple[Problem, ...] = ()
    alerts: tuple[Alert, ...] = ()
    open_alerts: Count | None = None
    ongoing: Mapping[str, RoundNumber] = field(default_factory=dict)
    underserved: Mapping[str, RoundNumber] = field(default_factory=dict)
    run_faults: Mapping[Cause, RoundNumber] = field(default_factory=dict)
    damage: str | None = None
    damage_evidence: Evidence | None = None
    recovered: tuple[str, ...] = ()
    departed: tuple[str, ...] = ()
    unjudged: str | None = None
    unchecked: str | None = None

    quarantine_is_on: bool = False
    quarantined: tuple[str, ...] = ()
    returned: tuple[str, ...] = ()
    quarantine_reason: str | None = None

    restarted: bool = False
    model_was_reset: bool = False
    seconds: Size = 0.0
    calibration_seconds: Size | None = None
    time: str | None = field(default=None, compare=False)
    end: RunEnd | None = field(default=None, compare=False)
    not_recorded: str | None = None

    @property
    def has_died(self) -> bool:
        """Whether the run ended in this round, with an exception."""
        return self.end is not None and self.end.state is RunState.DIED

    @property
    def scored_apart(self) -> frozenset[str]:
        """The clients whose NMI and CKA are against another model than the round's reference."""
        return frozenset(self.self_scored if self.reference == "aggregated" else ())

    @property
    def is_measured(self) -> bool:
        """Whether any client was measured."""
        return self.nmi is not None or any(score.is_measured for score in self.clients.values())

    @property
    def is_unchanged(self) -> bool:
        """Whether every measured client sent back the very model that it was given."""
        return {score.update_norm for score in self.clients.values() if score.is_measured} == {0}

    @property
    def data_difference(self) -> Difference | None:
        """What differs in the clients' samples themselves, if there is evidence of anything."""
        return next((kind for kind in self.differences if kind is not Difference.SIZES), None)

    def group_numbers(self) -> dict[str, int]:
        """Number the groups.

        Returns
        -------
        dict of str to int
            Each grouped client's group, counted from 1.
        """
        return {name: number for number, group in enumerate(self.groups, 1) for name in group}

    def held_after(self, held: Iterable[str]) -> tuple[str, ...]:
        """Tell who is in quarantine after this round.

        Parameters
        ----------
        held : iterable of str
            The clients that were in quarantine before it. One that was not sampled stays there.

        Returns
        -------
        tuple of str
            Their names, in the order in which they came.
        """
        released = {*self.returned, *self.departed}
        staying = (name for name in held if name not in released)
        return tuple(dict.fromkeys((*staying, *self.quarantined)))

    def metrics(self) -> dict[str, float]:
        """Pick the few numbers that join Flower's own metrics.

        Returns
        -------
        dict of str to float
            Keys such as "nmi-band" and "nmi-mean". What was not measured is left out.
        """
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
        """Flatten the round for an experiment tracker.

        Parameters
        ----------
        clients : bool
            Whether to add each client's NMI, under "nmi-client/NAME".

        Returns
        -------
        dict of str to float
            The `metrics`, and more. What was not measured is left out.
        """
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


def read_time(time: str | None) -> datetime | None:
    """Read an ISO 8601 time, in UTC. One without an offset is taken to be in UTC already."""
    try:
        moment = datetime.fromisoformat(time or "")
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (OverflowError, ValueError):
        return None
