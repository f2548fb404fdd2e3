"""What the behaviour detector needs to know of the run, beside the clients' scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from flwr_nmi.findings.behaviour.harm import BY_ANSWERS, BY_LABELS, BY_LOSS, HarmTest
from flwr_nmi.findings.checks.replies import start_may_be_spoiled
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.tracker import Tracker


@dataclass(frozen=True)
class Circumstances:
    """The state of the run, as far as it bears on judging a client.

    `sensitivity` divides every threshold. While the `run_is_suspect`, nothing is confirmed.

    `served` says of each client whether the model works there, by that client's own evaluation.
    """

    sensitivity: float = 1.0
    test: HarmTest = BY_LABELS
    class_names: Sequence[str] = ()
    run_is_suspect: bool = False
    model_is_near_chance: bool = False
    model_is_damaged: bool = False
    served: Mapping[str, bool] = field(default_factory=dict)


def circumstances_of(
    now: Measurements,
    tracker: Tracker,
    most_replies_fail: bool,
    is_near_chance: bool,
    served: Mapping[str, bool],
) -> Circumstances:
    reader = now.output_reader
    test = BY_LABELS if reader.truth else BY_ANSWERS
    if reader.why_no_profile:
        test = BY_LOSS
    has_run_fault = most_replies_fail or bool(tracker.root_causes)
    return Circumstances(
        now.settings.sensitivity,
        test,
        now.settings.class_names,
        run_is_suspect=has_run_fault or start_may_be_spoiled(now, tracker),
        model_is_near_chance=is_near_chance and test is not BY_LOSS,
        model_is_damaged=tracker.is_damaged,
        served=served,
    )
