"""One monitored run in either of Flower's APIs: its open round, quarantine and background work."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from flwr.app import Metadata
from flwr.app.exception import AppExitException

from flwr_nmi.flower import limits, printing
from flwr_nmi.flower.payload import Payload
from flwr_nmi.flower.round_replies import (
    OpenRound,
    Reply,
    claimed_names,
    with_odd_ones_marked,
    with_silences,
)
from flwr_nmi.flower.scoring_mod import read_score
from flwr_nmi.monitor import DriftMonitor, internals_of
from flwr_nmi.records.reports import ClientScore, RoundReport
from flwr_nmi.records.statuses import Status
from flwr_nmi.rounds.names import Presence
from flwr_nmi.rounds.quarantine import Quarantine, QuarantineChoice
from flwr_nmi.rounds.screening import FAILED, Screening
from flwr_nmi.runtime.flags import check_flags
from flwr_nmi.runtime.guard import logger
from flwr_nmi.runtime.text import describe, show_name

Metrics = dict[str, float]
Result = TypeVar("Result", bound=tuple[Any, Any])

# In flwr 1.22, a strategy's own errors do not derive from `Exception`.
_STRATEGY_ERRORS = (Exception, AppExitException)

_BYPASSED = (
    "rounds are aggregated without the monitor, so nothing is measured. The server must call "
    "aggregate_fit or aggregate_train on the wrapper, and a strategy's own start() must call "
    "them on self; or call monitor.observe where the app aggregates"
)
_SUMMED = "quarantine is refused, as secure aggregation has summed the replies already"
_STRATEGY_NEEDS_ALL = QuarantineChoice(
    reason="nobody was left out, as the strategy could not aggregate without them"
)
_SKIPPED_FOR_PRIVACY = (
    "the model is unchanged, as differential privacy skips a round in which a client fails"
)
_NOTHING_WAITS = (
    "rounds are scored in the foreground, as only NMIStrategy.start knows when the run ends, and "
    "the last round would otherwise be lost"
)
_HALTED = "the round never reached aggregation, as when SecAgg+ halts for lack of clients"


class Session:
    """The state of one monitored run, which both wrappers share.

    A wrapper translates Flower's calls into these methods, in the order in which they stand here.
    `sent` is the model from which the clients start the current round.
    """

    def __init__(
        self,
        strategy: object,
        monitor: DriftMonitor,
        quarantine: Quarantine | None,
        background: bool,
    ) -> None:
        _check_options(strategy, monitor, quarantine, background)
        self._strategy = strategy
        self._monitor = monitor
        self._quarantine = quarantine
        internals = internals_of(monitor)
        self.guard = internals.guard
        self._background = internals.background
        self._per_client = internals.per_client
        if background and (reason := internals.why_not_in_the_background):
            self.guard.warn_once(f"rounds are scored in the foreground, as {reason}")
            background = False
        self._wants_background = background
        self._in_background = False
        self._late_metrics: dict[int, Metrics] = {}
        self.sent: Payload | None = None
        self._open: OpenRound | None = None
        self._has_announced = False
        self._has_seen_a_round = False
        with self.guard("record the strategy"):
            monitor.record_strategy(*limits.describe_strategy(strategy))

    def begin_run(self) -> None:
        """Forget an earlier run, which may have been interrupted."""
        self._open = None
        self._has_seen_a_round = False

    def announce(self) -> None:
        """Print the monitor's settings."""
        self._has_announced = True
        with self.guard("log its settings"):
            printing.print_settings(self._monitor)

    @contextmanager
    def recording_errors(self) -> Iterator[None]:
        """Record an exception as the run's end, and let it go on as it is."""
        try:
            yield
        except BaseException as error:
            # Even under strict=True, the app must get its own exception and not one of ours.
            with suppress(Exception), self.guard("record the run's end"):
                self._monitor.record_end(error)
            raise

    @contextmanager
    def with_background_rounds(self) -> Iterator[None]:
        """Allow rounds to be scored in the background, and wait for the last of them."""
        self._in_background = self._wants_background
        try:
            yield
        finally:
            self._in_background = False
        self.wait()

    def begin_round(self, number: int, read_model: Callable[[], Payload]) -> None:
        """Keep the round's starting model, after recording any round that is still open."""
        sent = None
        with self.guard("keep the starting model"):
            sent = read_model()
            self._record_missed_round(sent, next_round=number)
        self.sent = sent
        self._has_seen_a_round = True

    def open_round(
        self,
        number: int,
        sampled: Iterable[object],
        connected: Mapping[str, str] | None,
        headers: Sequence[Metadata] = (),
    ) -> None:
        """Note who was sampled. `connected` has each node's registered name, which may be empty."""
        if nodes := frozenset(map(str, sampled)):
            presence = Presence(connected, registered=connected or {})
            self._open = OpenRound(number, nodes, presence, headers)

    def take_open_round(self) -> OpenRound | None:
        """Return the round whose replies have come, and close it."""
        opened = self._open
        self._open = None
        self._has_seen_a_round = True
        return opened

    def name_replies(self, replies: Sequence[Reply], opened: OpenRound | None) -> dict[str, Reply]:
        """Return every sampled client's reply or silence, by name."""
        self.wait()  # so that no more than one round is ever in hand
        replies = with_silences(replies, opened)
        silent = {reply.node for reply in replies if reply.is_silence}
        presence = replace(opened.presence if opened else Presence(), silent=silent)
        names = self._monitor.name_nodes(claimed_names(replies), presence)
        named = {names[reply.node]: reply for reply in replies if reply.node in names}
        self.show_errors(
            (show_name(name), reply.error_words)
            for name, reply in named.items()
            if reply.error_words
        )
        return named

    def show_errors(self, errors: Iterable[tuple[str, str]]) -> None:
        """Print who raised what, unless the clients' names and values are withheld."""
        if self._per_client:
            printing.print_errors(errors)

    def aggregate(
        self,
        number: int,
        replies: Mapping[str, Reply] | None,
        without: Callable[[Container[str]], Result],
        failures: int = 0,
    ) -> tuple[Result, Screening | None]:
        """Have the strategy aggregate all the replies but those of the nodes in quarantine.

        `without(nodes)` calls the strategy, which is told of so many `failures`.
        """
        nodes: set[str] = set()
        screening = Screening(FAILED) if self._quarantine else None
        if self._quarantine and replies is not None:
            with self.guard("choose whom to leave out"):
                names, screening = self._screen(number, replies, self._quarantine, failures)
                nodes = {replies[name].node for name in names}
        try:
            if nodes and screening:
                if result := _try_without(nodes, without):
                    return result, screening
                screening = replace(screening, choice=_STRATEGY_NEEDS_ALL)
            return without(()), screening
        except _STRATEGY_ERRORS as error:
            with suppress(Exception), self.guard("record a failed aggregation"):
                self.observe(number, with_odd_ones_marked(replies or {}), None, None, error)
            raise

    def observe(
        self,
        number: int,
        replies: Mapping[str, Reply],
        aggregate: Payload | None,
        screening: Screening | None,
        error: BaseException | None = None,
    ) -> Metrics:
        """Score a round now or in the background, and return the metrics that are known by now."""
        if not self._has_announced:
            self.announce()
        weights, options = self._monitor_arguments(replies)
        has_failure = any(score.status is Status.FAILED for score in options["reported"].values())
        is_skipped = aggregate is None and error is None and has_failure
        if is_skipped and limits.privacy_wrapper(self._strategy):
            options["not_aggregated"] = _SKIPPED_FOR_PRIVACY

        def score() -> Metrics:
            report = self._monitor.observe(
                number, aggregate, weights, screening=screening, error=error, **options
            )
            return self._tell(report, screening)

        if self._wants_background and not self._in_background:
            self.guard.warn_once(_NOTHING_WAITS)
        if not self._in_background or error is not None:
            return score()
        self._in_order("report a round", lambda: self._late_metrics.update({number: score()}))
        return {}

    def close_missed_round(self, read_model: Callable[[], Payload]) -> None:
        """Record a round that has gone on to evaluation without being aggregated by us."""
        if self._open:
            with self.guard("close a round"):
                self._record_missed_round(read_model())

    def record_evaluations(self, number: int, replies: Sequence[Reply]) -> None:
        """Add the clients' evaluations to a round, once that has been scored."""
        self._background.catch_up()
        self._in_order("record the evaluations", partial(self._add_evaluations, number, replies))

    def take_late_metrics(self) -> dict[int, Metrics]:
        """Return the metrics of each round that was scored in the background."""
        late = {number: metrics for number, metrics in self._late_metrics.items() if metrics}
        self._late_metrics = {}
        return late

    def end_run(self) -> None:
        """Record that the run has finished, or warn if no round of it was seen."""
        self._record_missed_round(None)
        if self._has_seen_a_round:
            self._monitor.record_end()
        else:
            self.guard.warn_once(f"no round was seen. If there were any, {_BYPASSED}")

    def wait(self) -> None:
        self._background.wait()

    def _record_missed_round(self, current: Payload | None, next_round: int | None = None) -> None:
        """Log a round that is still open when the run moves on, with the model as it now is."""
        missed = self._open
        self._open = None
        self._background.catch_up()
        if missed is None or (next_round is not None and next_round <= missed.number):
            return  # the round is tried again, or was interrupted and a new run has begun
        self.wait()
        if current is not None and self.sent is not None and current.raw == self.sent.raw:
            self.guard.warn_once(f"if no round halted, {_BYPASSED}")
            status = Status.FAILED
            reason = _HALTED
        else:
            self.guard.warn_once(_BYPASSED)
            status = Status.NOT_MEASURABLE
            reason = "the round was aggregated without the monitor"
        if self._monitor.is_due(missed.number):
            names = self._monitor.name_nodes(dict.fromkeys(missed.sampled)).values()
            self._show(self._monitor.record_missed(missed.number, status, reason, sorted(names)))

    def _screen(
        self, number: int, replies: Mapping[str, Reply], quarantine: Quarantine, failures: int
    ) -> tuple[list[str], Screening]:
        if any(reply.is_summed for reply in replies.values()):
            self.guard.warn_once(_SUMMED)
            return [], Screening(QuarantineChoice(reason=_SUMMED))
        weights, options = self._monitor_arguments(replies)
        fewest = limits.fewest_replies(self._strategy, failures)
        return self._monitor.screen(number, weights, quarantine, fewest=fewest, **options)

    def _monitor_arguments(
        self, replies: Mapping[str, Reply]
    ) -> tuple[dict[str, Payload], dict[str, Any]]:
        """Return the weights to score, and the monitor's other arguments."""
        header = self._monitor.describe()
        weights: dict[str, Payload] = {}
        reported: dict[str, ClientScore] = {}
        for name, reply in replies.items():
            outcome = read_score(reply.scalars, header) or reply.outcome
            if isinstance(outcome, Payload):
                weights[name] = outcome
            else:
                reported[name] = outcome
        return weights, {
            "previous_weights": self.sent,
            "num_examples": {name: reply.num_examples for name, reply in replies.items()},
            "metrics": {name: reply.metrics for name, reply in replies.items()},
            "reported": reported,
        }

    def _in_order(self, task: str, work: Callable[[], object]) -> None:
        """Do the work now or, in the background, after the round in hand."""
        guarded = self.guard(task)(work)
        if self._in_background:
            self._background.submit(guarded)
        else:
            guarded()

    def _tell(self, report: RoundReport, screening: Screening | None) -> Metrics:
        """Show a round in Flower's log, and return its metrics."""
        if report.status is not Status.SKIPPED:
            self._show(report)
            return report.metrics()
        if screening and screening.left_out:
            printing.print_skipped_round(report.round, len(screening.left_out))
            return {"nmi-quarantined": len(screening.left_out)}
        return {}

    def _show(self, report: RoundReport) -> None:
        history = self._monitor.history
        printing.print_round(report, before=history[-2] if len(history) > 1 else None)

    def _add_evaluations(self, number: int, replies: Sequence[Reply]) -> None:
        names = self._monitor.name_nodes(claimed_names(replies))
        evaluations = {names[reply.node]: reply.metrics for reply in replies if reply.node in names}
        if history := self._monitor.history:
            shown = len(history[-1].alerts)
            self._monitor.record_evaluations(number, evaluations)
            printing.print_late_alerts(history[-1].round, history[-1].alerts[shown:])


def _check_options(strategy: object, monitor: object, quarantine: object, background: bool) -> None:
    if not isinstance(monitor, DriftMonitor):
        raise TypeError(f"monitor must be a DriftMonitor(model, data); got {monitor!r:.60}")
    if quarantine is not None:
        if not isinstance(quarantine, Quarantine):
            raise TypeError(f"quarantine must be Quarantine() or None; got {quarantine!r:.60}")
        limits.check_allows_quarantine(strategy)
    check_flags(background=background)
    if background and quarantine:
        raise ValueError(
            "background=True cannot be used with quarantine, which must score a round before "
            "it is aggregated; leave one of them out"
        )


def _try_without(nodes: set[str], without: Callable[[Container[str]], Result]) -> Result | None:
    """Return the aggregate without these nodes, or `None` if the strategy gives none."""
    try:
        result = without(nodes)
        return None if result[0] is None else result
    except _STRATEGY_ERRORS as error:
        logger.warning("NMI: without those in quarantine, the strategy raised %s.", describe(error))
        return None
