"""Run the findings in their order, and hand each what it needs of the earlier ones."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from flwr_nmi.findings.attendance import observe_departures
from flwr_nmi.findings.behaviour.circumstances import circumstances_of
from flwr_nmi.findings.behaviour.detector import Behaviour, judge_behaviour
from flwr_nmi.findings.calibration import Calibrated, calibrate
from flwr_nmi.findings.checks.replies import ReplyChecks, check_replies
from flwr_nmi.findings.checks.run import RunChecks, check_run
from flwr_nmi.findings.cost import Cost, find_costs
from flwr_nmi.findings.decline import Decline, find_decline
from flwr_nmi.findings.differences import compare_peers, find_differences
from flwr_nmi.findings.evaluations import find_served, judge_evaluations
from flwr_nmi.findings.failures import observe_failures
from flwr_nmi.findings.groups import Groups, find_groups
from flwr_nmi.findings.heterogeneity.finding import Clues, Heterogeneity, find_heterogeneity
from flwr_nmi.findings.memories import Memories
from flwr_nmi.findings.quality import Quality, judge_model
from flwr_nmi.findings.restarts import Restart, find_reset
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.records.reports import Difference, RoundReport
from flwr_nmi.runtime.guard import Guard
from flwr_nmi.tracker import News, Observation, Tracker


@dataclass(frozen=True)
class ClientFindings:
    """What is found before aggregation, so that quarantine can act on it.

    `failure` says why a finding that the verdict rests on could not be made.
    """

    memories: Memories
    tracker: Tracker
    news: News
    failure: str | None
    replies: ReplyChecks
    behaviour: Behaviour


@dataclass(frozen=True)
class RoundFindings:
    """All that is found in a round. `failure` is as in `ClientFindings`."""

    memories: Memories
    tracker: Tracker
    news: News
    failure: str | None
    behaviour: Behaviour
    quality: Quality
    run: RunChecks
    restart: Restart
    calibration: Calibrated
    groups: Groups
    differences: Mapping[Difference, str]
    heterogeneity: Heterogeneity
    peer_nmi: Mapping[str, Mapping[str, float]]
    costs: Mapping[str, Cost]


@dataclass
class _Ledger:
    """Collects what the findings of one step observe, and which of them failed."""

    guard: Guard
    number: int
    tells_causes: bool
    tracker: Tracker
    news: News = field(default_factory=News)
    failure: str | None = None

    def note(self, observations: Iterable[Observation]) -> None:
        self.tracker, news = self.tracker.update(self.number, observations, self.tells_causes)
        self.news += news

    @contextmanager
    def needed_for_the_verdict(self, task: str) -> Iterator[None]:
        """Guard a finding without which the run cannot be called healthy."""
        try:
            yield
        except Exception as error:
            self.failure = self.guard.handle(task, error)


def judge_clients(past: Memories, tracker: Tracker, now: Measurements) -> ClientFindings:
    """Make the findings that need no aggregate.

    Each finding is guarded by itself. One that fails keeps its memory, and costs no other.
    """
    guard = now.scorer.guard
    ledger = _Ledger(guard, now.scores.round, now.settings.per_client, tracker)

    attendance = past.attendance
    if now.scores.clients:
        with guard("see who has left"):
            attendance = attendance.after(now.scores.clients)
            ledger.note(observe_departures(attendance, ledger.tracker))

    replies = ReplyChecks()
    with ledger.needed_for_the_verdict("check the replies"):
        replies = check_replies(now, ledger.tracker, attendance)
        ledger.note(replies.observations)

    behaviour = Behaviour(past.behaviour)
    with ledger.needed_for_the_verdict("watch the clients"):
        circumstances = circumstances_of(
            now,
            ledger.tracker,
            most_replies_fail=replies.common is not None,
            is_near_chance=past.run_checks.progress.is_near_chance,
            served=find_served(past.evaluations),
        )
        behaviour = judge_behaviour(
            past.behaviour, now.scores, now.profiles, ledger.tracker, circumstances
        )
        ledger.note(behaviour.observations)

    memories = replace(past, attendance=attendance, behaviour=behaviour.memory)
    return ClientFindings(memories, ledger.tracker, ledger.news, ledger.failure, replies, behaviour)


def judge_round(clients: ClientFindings, now: Measurements) -> RoundFindings:
    """Make the findings that need the aggregate. They are guarded as in `judge_clients`."""
    past = clients.memories
    guard = now.scorer.guard
    ledger = _Ledger(
        guard,
        now.scores.round,
        now.settings.per_client,
        clients.tracker,
        clients.news,
        clients.failure,
    )

    quality = Quality(past.quality)
    with ledger.needed_for_the_verdict("judge the global model"):
        quality = judge_model(past.quality, now, ledger.tracker, bool(clients.behaviour.unjudged))
        ledger.note(quality.observations)

    decline = Decline(past.achievements)
    if grade := quality.usable_grade:
        with ledger.needed_for_the_verdict("compare the model with its past"):
            names = now.settings.class_names
            decline = find_decline(
                past.achievements, grade, quality.classes, names, ledger.tracker, ledger.number
            )
            ledger.note(decline.observations)

    run = RunChecks(past.run_checks)
    with ledger.needed_for_the_verdict("check the run"):
        run = check_run(past.run_checks, now, ledger.tracker, clients.replies, quality.usable_grade)
        ledger.note(run.observations)

    with ledger.needed_for_the_verdict("look for failures"):
        ledger.note(observe_failures(now, ledger.tracker))

    tracker = ledger.tracker
    restart = Restart(past.restarts)
    with guard("see whether the model was restored"):
        restart = find_reset(past.restarts, now)

    calibration = Calibrated(past.calibration)
    with guard("calibrate"):
        calibration = calibrate(past.calibration, now)

    groups = Groups(past.groups)
    if not now.settings.stand_in:
        with guard("look for groups"):
            groups = find_groups(past.groups, now.scores, now.profiles, tracker)

    differences: Mapping[Difference, str] = {}
    with guard("compare the clients' data"):
        differences = find_differences(now, tracker)

    heterogeneity = Heterogeneity(past.heterogeneity)
    with guard("read the heterogeneity"):
        clues = Clues(
            has_groups=bool(groups.members),
            inputs_differ=Difference.INPUTS in differences,
            calibrated=calibration.memory.latest if now.scorer.simulator else None,
        )
        heterogeneity = find_heterogeneity(past.heterogeneity, now, tracker, clues)

    peer_nmi: Mapping[str, Mapping[str, float]] = {}
    with guard("compare the clients with each other"):
        peer_nmi = compare_peers(now)

    costs: Mapping[str, Cost] = {}
    with guard("work out what a client costs"):
        costs = find_costs(now, tracker, ledger.news.alerts, quality)

    return RoundFindings(
        memories=replace(
            past,
            quality=quality.memory,
            achievements=decline.memory,
            run_checks=run.memory,
            restarts=restart.marks,
            calibration=calibration.memory,
            groups=groups.memory,
            heterogeneity=heterogeneity.memory,
        ),
        tracker=tracker,
        news=ledger.news,
        failure=ledger.failure,
        behaviour=clients.behaviour,
        quality=quality,
        run=run,
        restart=restart,
        calibration=calibration,
        groups=groups,
        differences=differences,
        heterogeneity=heterogeneity,
        peer_nmi=peer_nmi,
        costs=costs,
    )


def judge_evaluation(
    past: Memories, tracker: Tracker, report: RoundReport, guard: Guard
) -> tuple[Memories, list[Observation]]:
    """Take in the clients' evaluations, which `report` has been given after it was finished."""
    memories = replace(
        past, attendance=replace(past.attendance, evaluated=tuple(report.evaluations))
    )
    with guard("compare the clients' own figures"):
        judged = judge_evaluations(past.evaluations, tracker, report)
        run_checks = past.run_checks.with_evaluation(report)
        memories = replace(memories, evaluations=judged.memory, run_checks=run_checks)
        return memories, judged.observations
    return memories, []
