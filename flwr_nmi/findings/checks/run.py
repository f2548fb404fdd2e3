"""Run the checks on the whole run, and name the root cause once."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from flwr_nmi.findings.checks import progress, public_data, server, training
from flwr_nmi.findings.checks.faults import Fault
from flwr_nmi.findings.checks.progress import ROUNDS_TO_STOP, Progress, RunView, Standing
from flwr_nmi.findings.checks.replies import CHECKS, ReplyChecks
from flwr_nmi.findings.quality import GUESSING
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.metrics.outputs import Grade
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.figures import Figures, mean_figures
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.records.statuses import Status
from flwr_nmi.tracker import CERTAIN, Observation, Tracker

RunCheck = Callable[[RunView], Fault | None]

# In order, as an earlier fault can cause a later one. These read the weights, and prove a fault.
DIRECT_CHECKS: tuple[RunCheck, ...] = (
    server.variance_is_negative,
    server.model_is_not_updated,
    server.aggregate_is_not_sent,
    server.weights_are_scaled,
    server.step_goes_backwards,
    server.statistics_do_not_follow,
    server.step_drowns_the_updates,
    lambda run: run.replies.common,
    training.nobody_trains,
    training.replies_are_identical,
    training.weights_are_rounded,
    training.training_breaks_the_model,
)
# These read the outcome, which one client's data can spoil as well.
OUTCOME_CHECKS: tuple[RunCheck, ...] = (
    lambda run: run.rescaling,
    public_data.labels_are_in_another_order,
    public_data.clients_do_far_better,
    training.loss_runs_away,
)

_DEAD_ENDS = (Status.COLLAPSED, Status.NON_FINITE)
_UNSEEN = (
    "whether the model learns at all is not checked, as that takes public labels for the whole "
    "model, or an accuracy or a loss from the clients"
)
_STAND_IN = "harm, damage and groups cannot be checked with stand-in data"
_WEIGHT_CHECKS = "aggregation, wrong-start, identical-replies and growing weights"


@dataclass(frozen=True)
class RunMemory:
    """What the run's checks carry on. `evaluations` and `rescaling` are as in a `RunView`."""

    rounds: int = 0
    progress: Progress = field(default_factory=Progress)
    evaluations: tuple[Figures, ...] = ()
    rescaling: Fault | None = None

    def with_evaluation(self, report: RoundReport) -> "RunMemory":
        means = mean_figures(report)
        if means is None or means.are_from_training:
            return self
        return replace(self, evaluations=(*self.evaluations[:1], means.means))


@dataclass(frozen=True)
class RunChecks:
    """What the checks found of the run.

    `unchecked` says which checks cannot be made, and `unjudged` why it is too early to judge.
    """

    memory: RunMemory
    observations: Sequence[Observation] = ()
    unchecked: str | None = None
    unjudged: str | None = None


def check_run(
    memory: RunMemory,
    now: Measurements,
    tracker: Tracker,
    replies: ReplyChecks,
    grade: Grade | None,
) -> RunChecks:
    """Run every check on the run as a whole.

    `grade` is the aggregate's, if there are labels and we hold the whole model.
    """
    if not now.settings.sensitivity:
        return RunChecks(RunMemory(), tracker.dismissed(tuple(Cause)))
    standing = _standing(memory, now, grade)
    if standing:
        before = memory.progress
        if tracker.root_causes - {Cause.NOT_LEARNING}:  # the model gets time to learn anew
            before = replace(before, recent=())
        memory = replace(memory, rounds=memory.rounds + 1, progress=before.after(standing))
    run = RunView(
        now, tracker, memory.progress, grade, memory.evaluations, replies, memory.rescaling
    )
    if standing and _is_time_to_rescale(memory, run):
        memory = replace(memory, rescaling=public_data.try_other_scales(run))
        run = replace(run, rescaling=memory.rescaling)
    unchecked = [
        _why_unchecked(now),
        now.scorer.backend.unchecked if now.clients else None,
        _UNSEEN if now.scores.is_measured and not standing else None,
        _STAND_IN if now.settings.stand_in else None,
    ]
    return RunChecks(
        memory,
        list(_observe_faults(run)),
        unchecked="; ".join(filter(None, unchecked)) or None,
        unjudged=_why_unjudged(run, standing),
    )


def _why_unjudged(run: RunView, standing: Standing | None) -> str | None:
    if run.now.scores.is_unchanged:
        return "no client changed the model"
    if standing is None or standing.has_learned or run.tracker.is_damaged:
        return None
    if standing.skill is None:
        what = "shows no progress"
    elif standing.skill < GUESSING:
        what = "has learned nothing yet"
    else:
        what = "has learned little yet"
    if run.grade or run.now.settings.per_client:
        return f"the model {what}: {standing}"
    return f"the model {what}, by the clients' own figures"  # a mean may be of a single client


def _standing(memory: RunMemory, now: Measurements, grade: Grade | None) -> Standing | None:
    reader = now.output_reader
    if grade:
        is_multilabel = grade.accuracy is not None and reader.choices is None
        return progress.by_labels(grade, reader.choices, is_multilabel)
    if now.aggregate.problem or not now.scores.is_measured:
        return None
    means: Figures = {}
    if memory.evaluations:
        means = memory.evaluations[-1]
    elif trained := mean_figures(now.scores):
        means = trained.means
    return progress.by_clients(means, reader.choices, memory.progress.first_loss)


_FIRST_RESCALING = 4  # other scales are tried in this scored round, in twice this, and so on


def _is_time_to_rescale(memory: RunMemory, run: RunView) -> bool:
    if run.grade is None or memory.rounds < _FIRST_RESCALING or memory.rounds.bit_count() > 1:
        return False
    classes = run.now.output_reader.choices
    is_worse_than_a_guess = classes is not None and run.grade.loss > math.log(classes)
    is_explained = bool(run.tracker.root_causes - {Cause.PUBLIC_DATA})
    is_bad = public_data.could_be_mended(run.grade) or is_worse_than_a_guess
    return memory.rescaling is not None or (is_bad and not is_explained)


def _observe_faults(run: RunView) -> Iterator[Observation]:
    """Yield each fault that is found, and clear each earlier one that could have shown.

    While the model does badly, the first cause may explain the others, which are then only
    suspected.
    """
    faults = _faults(run)
    tracker = run.tracker
    roots = set(tracker.root_causes) - {Cause.NOT_LEARNING}
    for cause, (fault, is_of_a_client) in faults.items():
        may_follow = is_of_a_client or bool(run.is_going_badly and roots - {cause})
        since = tracker.since(None, cause, run.now.scores.round)
        message = f"The run has been at fault since round {since}: {fault.text}."
        found = Observation(
            None, cause, CERTAIN, message=message, evidence=fault.evidence, cause=cause
        )
        yield replace(found, confirmed=not may_follow, turns_to_open=fault.turns)
        if not may_follow and cause is not Cause.IDENTICAL_REPLIES:
            roots.add(cause)
    for track in tracker.tracks:
        seen = track.last
        if seen.client is not None or seen.cause is None or seen.cause in faults:
            continue
        may_be_hidden = track.is_confirmed and faults and run.is_going_badly
        if not track.is_open and seen.confirmed and run.now.scores.status in _DEAD_ENDS:
            yield replace(seen, turns_to_open=1)  # no further round could show it again
        elif _could_show(seen.cause, run) and not may_be_hidden:
            yield Observation(None, seen.check)


_DOMINANT = 0.5  # of the weight in the mean: the model may be as one client's data makes it


def _faults(run: RunView) -> dict[Cause, tuple[Fault, bool]]:
    """Return the first fault of each cause, and whether a client may have caused it."""
    now = run.now
    open_tracks = (track for track in run.tracker.tracks if track.is_open)
    aggregated = [track for track in open_tracks if track.last.client not in now.left_out]
    suspects = [track for track in aggregated if track.last.kind.is_of_drift]
    at_fault = [track.last for track in suspects if track.is_confirmed]
    is_spoiled = any(seen.is_harmful and seen.check in CHECKS for seen in at_fault)
    found = [(check(run), is_spoiled) for check in DIRECT_CHECKS]
    is_dominated = bool(now.updates and now.updates.shares.max() > _DOMINANT)
    found += [(check(run), bool(suspects) or is_dominated) for check in OUTCOME_CHECKS]
    is_explained = bool(at_fault or run.tracker.is_damaged or run.tracker.run_faults)
    found.append((_not_learning(run), is_explained))
    faults: dict[Cause, tuple[Fault, bool]] = {}
    for fault, is_of_a_client in found:
        if fault:
            faults.setdefault(fault.cause, (fault, is_of_a_client))
    return faults


def _could_show(cause: Cause, run: RunView) -> bool:
    """Return whether the checks for a cause could be made. A broken model hides every cause."""
    now = run.now
    progress = run.progress
    if now.aggregate.problem or not run.now.scores.is_measured:
        return False
    match cause:
        case Cause.AGGREGATION:
            return server.step_of(run) is not None
        case Cause.WRONG_START | Cause.DIVERGED:
            return cause in run.replies.checked
        case Cause.IDENTICAL_REPLIES:
            return now.updates is not None and len(now.updates.names) > 1
        case Cause.PUBLIC_DATA:
            return run.grade is not None
        case Cause.NOT_LEARNING:
            return len(progress.recent) == ROUNDS_TO_STOP or not progress.is_near_chance
    return now.start.snapshot is not None


def _not_learning(run: RunView) -> Fault | None:
    if not run.progress.has_stopped:
        return None
    standing = run.progress.recent[-1]
    ruled_out = "the server's step, the clients' starting models, stalls and divergence"
    if run.grade:
        ruled_out = f"{ruled_out}, or in the public data's scale and label order"
    looked = "" if _why_unchecked(run.now) else f"; no fault shows in {ruled_out}"
    text = f"the model has made no progress for {ROUNDS_TO_STOP} rounds, as {standing}{looked}"
    return Fault(Cause.NOT_LEARNING, text, (standing.figure,))


def _why_unchecked(now: Measurements) -> str | None:
    if now.replies.reported and not now.replies.weights and now.replies.offered:
        why = "the server sees no client's weights, as under secure aggregation"
        return f"{_WEIGHT_CHECKS} cannot be checked, since {why}"
    if now.replies.weights and len(now.clients) < len(now.replies.weights):
        return "aggregation cannot be checked, since max_clients leaves some replies unread"
    return None
