"""The first half of a round under quarantine: assess the replies before they are aggregated."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from flwr_nmi.backend.payloads.reader import Weights
from flwr_nmi.measuring.global_models import GlobalModel, read_aggregate, read_start
from flwr_nmi.measuring.replies import Replies
from flwr_nmi.measuring.scorer import Scorer
from flwr_nmi.records.statuses import UnscorableError
from flwr_nmi.rounds.quarantine import Quarantine, QuarantineChoice, find_broken, select_left_out
from flwr_nmi.rounds.scheduling import pick_clients
from flwr_nmi.rounds.state import MonitorState
from flwr_nmi.rounds.steps import Assessment, assess

FAILED = QuarantineChoice(reason="nobody was left out, as the monitor failed")


@dataclass(frozen=True)
class Screening:
    """What quarantine did before aggregation. Without quarantine it is empty.

    There is no `assessment` in a round that `every` leaves out, or if the monitor failed.
    """

    choice: QuarantineChoice | None = None
    assessment: Assessment | None = None
    seconds: float = 0.0

    @property
    def left_out(self) -> tuple[str, ...]:
        return self.choice.left_out if self.choice else ()

    def finish_assessment(
        self,
        scorer: Scorer,
        state: MonitorState,
        replies: Replies,
        previous_weights: Weights | None,
        global_weights: Weights | None,
    ) -> tuple[Assessment, GlobalModel]:
        """Read the aggregate, and assess the clients if that has not been done."""
        backend = scorer.backend
        last = state.last_global
        done = self.assessment
        start = done.measurements.start if done else read_start(backend, previous_weights, last)
        aggregate = read_aggregate(backend, global_weights, start, last)
        against = None if self.choice else aggregate  # quarantine always uses the starting model
        return done or assess(scorer, state, start, replies, against), aggregate


def screen(
    scorer: Scorer,
    state: MonitorState,
    start: GlobalModel,
    replies: Replies,
    quarantine: Quarantine,
    fewest: int,
    is_due: bool,
) -> Screening:
    """Choose whom to leave out.

    Every payload is read, and a round with a broken one is scored even if `every` would skip it.
    """
    failures = scorer.guard.failures
    picked: list[str] = []
    if is_due:
        _, picked = pick_clients(state.turns, replies.weights, scorer.settings.max_clients)
    unreadable = _find_unreadable(scorer, start, replies, replies.weights.keys() - picked)
    assessment = None
    harmful = state.tracker.harmful
    doubt = None
    if is_due or unreadable:
        tracks = state.tracker.tracks
        watched = (track.last.client for track in tracks if track.last.kind.is_of_drift)
        assessment = assess(scorer, state, start, replies, also={*unreadable, *watched})
        broken, doubt = find_broken(assessment.measurements.scores.clients, replies)
        harmful = {**assessment.findings.tracker.harmful, **dict.fromkeys(broken, math.inf)}
    if scorer.guard.failures > failures:
        return Screening(FAILED, assessment)
    empty = [name for name, size in replies.num_examples.items() if size == 0]
    choice = select_left_out(harmful, replies.offered, quarantine.max_share, fewest, empty)
    return Screening(replace(choice, reason=choice.reason or doubt), assessment)


def _find_unreadable(
    scorer: Scorer, start: GlobalModel, replies: Replies, names: Iterable[str]
) -> Sequence[str]:
    base = scorer.base_of(start, against=start)
    broken = []
    for name in names:
        try:
            scorer.backend.load_reply(replies.weights[name](), base)
        except UnscorableError:
            broken.append(name)
    return broken
