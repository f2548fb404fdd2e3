"""What the two strategy wrappers share."""

import logging
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

from flwr.app import Metadata
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp.strategy import Strategy

from flwr_nmi.flower.client_name import NAME_KEY
from flwr_nmi.flower.limits import (
    check_allows_quarantine,
    describe_strategy,
    fewest_replies,
    layers_of,
    privacy_wrapper,
)
from flwr_nmi.flower.replies import TIMED_OUT, Payload
from flwr_nmi.flower.scoring_mod import read_score
from flwr_nmi.monitor import DriftMonitor
from flwr_nmi.records.reports import ClientScore, RoundReport, Status
from flwr_nmi.rounds.names import Presence
from flwr_nmi.rounds.quarantine import Quarantine, QuarantineChoice
from flwr_nmi.rounds.screening import FAILED, Screening
from flwr_nmi.runtime.flags import check_flags
from flwr_nmi.runtime.guard import logger
from flwr_nmi.runtime.text import describe, printable, show_name
from flwr_nmi.views import console

Names = Mapping[str, str]
Inner = TypeVar("Inner")
Result = TypeVar("Result", bound=tuple[Any, Any])

_APIS = {
    LegacyStrategy: "legacy API (flwr.server.strategy); wrap it in LegacyNMIStrategy",
    Strategy: "Message API (flwr.serverapp.strategy); wrap it in NMIStrategy",
}
BYPASSED = (
    "rounds are aggregated without the monitor, so nothing is measured. The server must call "
    "aggregate_fit or aggregate_train on the wrapper, and a strategy's own start() must call "
    "them on self; or call monitor.observe where the app aggregates"
)
_MOST_ERRORS_SHOWN = 3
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


@dataclass(frozen=True)
class Reply:
    """One client's reply in either API: its weights, or why there are none to score."""

    node: str
    outcome: Payload | ClientScore
    num_examples: Any = None
    scalars: Mapping[str, Any] = field(default_factory=dict)
    is_silence: bool = False  # the node itself said nothing
    metrics: Mapping[str, Any] = field(default_factory=dict)
    error_words: str | None = None  # for the console alone
    is_summed: bool = False  # secure aggregation has put the sum in place of its weights


@dataclass(frozen=True)
class OpenRound:
    """A round that is configured, and not yet aggregated."""

    number: int
    sampled: frozenset[str]
    presence: Presence
    headers: Sequence[Metadata]  # of the messages that were sent, which get their ids later


class Wrapper(Generic[Inner]):
    """Attributes that the wrapper lacks are read from, and set on, the inner strategy."""

    _wraps: type

    def __init__(
        self,
        strategy: Inner,
        monitor: DriftMonitor,
        quarantine: Quarantine | None = None,
        background: bool = False,
    ) -> None:
        if not isinstance(strategy, self._wraps):
            if api := next(
                (api for kind, api in _APIS.items() if isinstance(strategy, kind)), None
            ):
                raise TypeError(f"{type(strategy).__name__} is from the {api}")
            raise TypeError(
                f"strategy must be a Strategy instance, like FedAvg(); got {strategy!r}"
            )
        if not isinstance(monitor, DriftMonitor):
            raise TypeError(f"monitor must be a DriftMonitor(model, data); got {monitor!r:.60}")
        if isinstance(strategy, Wrapper):
            raise TypeError("strategy is monitored already; wrap it once, outermost")
        if quarantine is not None:
            if not isinstance(quarantine, Quarantine):
                raise TypeError(f"quarantine must be Quarantine() or None; got {quarantine!r:.60}")
            check_allows_quarantine(strategy)
        check_flags(background=background)
        if background and quarantine:
            raise ValueError(
                "background=True cannot be used with quarantine, which must score a round before "
                "it is aggregated; leave one of them out"
            )
        if background and (reason := monitor.why_not_in_the_background):
            monitor.guard.warn_once(f"rounds are scored in the foreground, as {reason}")
            background = False
        self._quarantine = quarantine
        self._wants_background = background
        self._in_background = False
        self._late_metrics: dict[int, dict[str, float]] = {}
        self._sent: Payload | None = None
        self._open: OpenRound | None = None
        self._announced, self._rounds_seen = False, 0
        self.monitor = monitor
        with monitor.guard("record the strategy"):
            monitor.record_strategy(*describe_strategy(strategy))
        self.strategy = strategy  # last: from here on, new attributes go to the strategy

    def __getattr__(self, name: str) -> Any:
        if "strategy" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.strategy, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "strategy" in vars(self) and name not in vars(self):
            setattr(self.strategy, name, value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.strategy!r})"

    def wait(self) -> None:
        """Return once every round is recorded, and its callbacks have run."""
        self.monitor.background.wait()

    def _inner_option(self, name: str, default: Any) -> Any:
        """An attribute of the strategy, looking through wrappers such as the DP ones."""
        holders = (layer for layer in layers_of(self.strategy) if hasattr(layer, name))
        return getattr(next(holders, None), name, default)

    def _announce(self) -> None:
        self._announced = True
        for line in console.settings_lines(self.monitor.describe(), self.monitor.log_path):
            logger.info("%s", line)

    def _open_round(
        self, number: int, sampled: Iterable[object], connected: Names | None, *headers: Metadata
    ) -> None:
        """`connected` has each node's registered name, which may be empty."""
        if nodes := frozenset(map(str, sampled)):
            presence = Presence(connected, registered=connected or {})
            self._open = OpenRound(number, nodes, presence, headers)

    def _begin_round(self, number: int, read: Callable[[], Payload]) -> None:
        sent = None
        with self.monitor.guard("keep the starting model"):
            sent = read()
            self._close_missed_round(sent, next_round=number)
        self._sent, self._rounds_seen = sent, self._rounds_seen + 1

    def _close_open_round(self, read: Callable[[], Payload]) -> None:
        if self._open:
            with self.monitor.guard("close a round"):
                self._close_missed_round(read())

    def _close_missed_round(self, current: Payload | None, next_round: int | None = None) -> None:
        """Log a round that is still open when the run moves on, with the model as it now is."""
        missed, self._open = self._open, None
        self.monitor.background.catch_up()
        if missed is None or (next_round is not None and next_round <= missed.number):
            return  # the round is tried again, or was interrupted and a new run has begun
        self.wait()
        is_halted = current is not None and self._sent is not None and current.raw == self._sent.raw
        self.monitor.guard.warn_once(f"if no round halted, {BYPASSED}" if is_halted else BYPASSED)
        if self.monitor.is_due(missed.number):
            names = self.monitor.name_nodes(dict.fromkeys(missed.sampled)).values()
            status, reason = Status.NOT_MEASURABLE, "the round was aggregated without the monitor"
            if is_halted:
                status, reason = Status.FAILED, _HALTED
            self._show(self.monitor.record_missed(missed.number, status, reason, sorted(names)))

    def _name(self, replies: Sequence[Reply], opened: OpenRound | None) -> dict[str, Reply]:
        """Every sampled client's reply or silence, by name."""
        self.wait()  # so that no more than one round is ever in hand
        missing = opened.sampled - {reply.node for reply in replies} if opened else ()
        replies = [*replies, *(Reply(node, TIMED_OUT, is_silence=True) for node in sorted(missing))]
        # Replies arrive in any order, and the order breaks ties between clients.
        replies.sort(key=lambda reply: (str(reply.scalars.get(NAME_KEY)), reply.node))
        silent = {reply.node for reply in replies if reply.is_silence}
        presence = replace(opened.presence if opened else Presence(), silent=silent)
        names = self.monitor.name_nodes(_claimed_names(replies), presence)
        named = {names[reply.node]: reply for reply in replies if reply.node in names}
        self._show_errors((show_name(n), r.error_words) for n, r in named.items() if r.error_words)
        return named

    def _show_errors(self, errors: Iterable[tuple[str, str]]) -> None:
        """Print who raised what. These words never reach a report."""
        if self.monitor.settings.per_client:
            for who, words in islice(errors, _MOST_ERRORS_SHOWN):
                logger.warning("NMI: %s raised: %s", who, words)

    def _aggregate(
        self,
        server_round: int,
        replies: Mapping[str, Reply] | None,
        without: Callable[[Container[str]], Result],
        failures: int = 0,
    ) -> tuple[Result, Screening | None]:
        """`without(nodes)` aggregates all other replies. It is given the nodes in quarantine.

        `failures` is how many failures the strategy is told of.
        """
        nodes: set[str] = set()
        screening = Screening(FAILED) if self._quarantine else None
        if self._quarantine and replies is not None:
            with self.monitor.guard("choose whom to leave out"):
                names, screening = self._screen(server_round, replies, self._quarantine, failures)
                nodes = {replies[name].node for name in names}
        try:
            if nodes and screening:
                if result := _try_without(nodes, without):
                    return result, screening
                screening = replace(screening, choice=_STRATEGY_NEEDS_ALL)
            return without(()), screening
        except Exception as error:
            with suppress(Exception), self.monitor.guard("record a failed aggregation"):
                self._observe(server_round, _with_odd_ones_marked(replies or {}), None, None, error)
            raise

    def _screen(
        self, server_round: int, replies: Mapping[str, Reply], quarantine: Quarantine, failures: int
    ) -> tuple[list[str], Screening]:
        if any(reply.is_summed for reply in replies.values()):
            self.monitor.guard.warn_once(_SUMMED)
            return [], Screening(QuarantineChoice(reason=_SUMMED))
        weights, options = self._monitor_arguments(replies)
        fewest = fewest_replies(self.strategy, failures)
        return self.monitor.screen(server_round, weights, quarantine, fewest=fewest, **options)

    def _observe(
        self,
        server_round: int,
        replies: Mapping[str, Reply],
        aggregate: Payload | None,
        screening: Screening | None,
        error: Exception | None = None,
    ) -> dict[str, float]:
        """Score a round now or in the background, and return the metrics that are known by now."""
        if not self._announced:
            self._announce()
        weights, options = self._monitor_arguments(replies)
        has_failure = any(score.status is Status.FAILED for score in options["reported"].values())
        if aggregate is None and error is None and has_failure and privacy_wrapper(self.strategy):
            options["not_aggregated"] = _SKIPPED_FOR_PRIVACY

        def score() -> dict[str, float]:
            report = self.monitor.observe(
                server_round, aggregate, weights, screening=screening, error=error, **options
            )
            return self._tell(report, screening)

        if self._wants_background and not self._in_background:
            self.monitor.guard.warn_once(_NOTHING_WAITS)
        if not self._in_background or error is not None:
            return score()
        self._in_order("report a round", lambda: self._late_metrics.update({server_round: score()}))
        return {}

    def _in_order(self, task: str, work: Callable[[], object]) -> None:
        """Do the work now or, in the background, after the round in hand."""
        guarded = self.monitor.guard(task)(work)
        self.monitor.background.submit(guarded) if self._in_background else guarded()

    def _tell(self, report: RoundReport, screening: Screening | None) -> dict[str, float]:
        """Show a round in Flower's log, and return its metrics."""
        if report.status is Status.SKIPPED:
            if count := len(screening.left_out) if screening else 0:
                logger.warning(
                    "NMI round %d: not scored; %d still quarantined.", report.round, count
                )
            return {"nmi-quarantined": count} if count else {}
        self._show(report)
        return report.metrics()

    def _monitor_arguments(
        self, replies: Mapping[str, Reply]
    ) -> tuple[dict[str, Payload], dict[str, Any]]:
        """The weights to score, and the monitor's other arguments."""
        header = self.monitor.describe()
        outcomes = {
            name: read_score(reply.scalars, header) or reply.outcome
            for name, reply in replies.items()
        }
        return {name: o for name, o in outcomes.items() if isinstance(o, Payload)}, {
            "previous_weights": self._sent,
            "num_examples": {name: reply.num_examples for name, reply in replies.items()},
            "metrics": {name: reply.metrics for name, reply in replies.items()},
            "reported": {name: o for name, o in outcomes.items() if isinstance(o, ClientScore)},
        }

    def _record_evaluations(self, server_round: int, replies: Sequence[Reply]) -> None:
        self.monitor.background.catch_up()
        add = partial(self._add_evaluations, server_round, replies)
        self._in_order("record the evaluations", add)

    def _add_evaluations(self, server_round: int, replies: Sequence[Reply]) -> None:
        names = self.monitor.name_nodes(_claimed_names(replies))
        evaluations = {names[reply.node]: reply.metrics for reply in replies if reply.node in names}
        history = self.monitor.history
        shown = len(history[-1].alerts) if history else 0
        self.monitor.record_evaluations(server_round, evaluations)
        for alert in history[-1].alerts[shown:] if history else ():
            logger.warning("NMI round %d: %s", history[-1].round, printable(alert.message))

    @contextmanager
    def _with_background_rounds(self) -> Iterator[None]:
        """Allow rounds to be scored in the background, and wait for the last of them."""
        self._in_background = self._wants_background
        try:
            yield
        finally:
            self._in_background = False
        self.wait()

    @contextmanager
    def _recording_errors(self) -> Iterator[None]:
        """Record an exception as the run's end, and let it go on as it is."""
        try:
            yield
        except BaseException as error:
            # Even under strict=True, the app must get its own exception and not one of ours.
            with suppress(Exception), self.monitor.guard("record the run's end"):
                self.monitor.record_end(error)
            raise

    def _show(self, report: RoundReport) -> None:
        is_fine = report.is_measured and not report.status.is_fault
        before = next(iter(self.monitor.history[-2:-1]), None)
        for line in console.round_lines(report, before):
            logger.log(logging.INFO if is_fine else logging.WARNING, "%s", line)
        for line in console.alert_lines(report) + console.quarantine_lines(report):
            logger.warning("%s", line)
        for line in console.watching_lines(report):
            logger.info("%s", line)


def _try_without(nodes: set[str], without: Callable[[Container[str]], Result]) -> Result | None:
    try:
        return result if (result := without(nodes))[0] is not None else None
    except Exception as error:
        logger.warning("NMI: without those in quarantine, the strategy raised %s.", describe(error))
        return None


def _claimed_names(replies: Sequence[Reply]) -> dict[str, object]:
    return {reply.node: reply.scalars.get(NAME_KEY) for reply in replies}


def _with_odd_ones_marked(replies: Mapping[str, Reply]) -> dict[str, Reply]:
    """Strategies need the same keys in every reply, so one that differs from most is the cause.

    The monitor itself finds wrong shapes.
    """
    keys = {
        name: {
            *map("the array {!r}".format, reply.outcome),
            *map("the metric {!r}".format, reply.metrics),
        }
        for name, reply in replies.items()
        if isinstance(reply.outcome, Payload)
    }
    marked, counts = dict(replies), Counter(key for own in keys.values() for key in own)
    for name, own in keys.items():
        lacking = [
            f"lacks {key}" for key, n in counts.items() if 2 * n > len(keys) and key not in own
        ]
        extra = [f"has {key}" for key in own if 2 * counts[key] < len(keys)]
        if differences := sorted(lacking + extra):
            reason = printable(f"unlike most replies, it {differences[0]}")
            marked[name] = replace(replies[name], outcome=ClientScore(Status.INCOMPATIBLE, reason))
    return marked
