"""The wrapper for Flower's Message API."""

import copy
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp.strategy import Result, Strategy

from flwr_nmi.flower.client_name import scalars_of
from flwr_nmi.flower.replies import failure, from_content, from_record, unreachable
from flwr_nmi.flower.round_replies import Reply
from flwr_nmi.flower.wrapper import Wrapper

Aggregate = tuple[ArrayRecord | None, MetricRecord | None]

_STEPS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")


class NMIStrategy(Wrapper[Strategy], Strategy):
    """Monitors any `flwr.serverapp.strategy.Strategy`, and leaves its training as it is.

    Put it outermost, around a differential-privacy wrapper too.

    Parameters
    ----------
    strategy : Strategy
        The strategy that the app has. Its attributes can be read and set on the wrapper.
    monitor : DriftMonitor
        Scores and records each round.
    quarantine : Quarantine, optional
        Keeps the replies of harmful clients from the strategy. Nothing else changes the aggregate.
    background : bool
        Have `start` score each round while the clients work on the next.

    Raises
    ------
    TypeError
        If the strategy is of Flower's other API, or is monitored already.
    ValueError
        If `quarantine` is asked for beside `background`, or beside central differential privacy.
    """

    _wraps = Strategy

    def start(self, *args: Any, **kwargs: Any) -> Result:
        """Run the inner strategy's own `start` with these arguments, and return its result."""
        session = self._session
        session.begin_run()
        with (
            session.recording_errors(),
            rerouted(self.strategy, self, ("summary", *_STEPS)),
            session.with_background_rounds(),
        ):
            result = self.strategy.start(*args, **kwargs)
        with session.guard("close the last round"):
            by_round = getattr(result, "train_metrics_clientapp", {})
            for number, ours in session.take_late_metrics().items():
                by_round[number] = MetricRecord({**ours, **by_round.get(number, {})})
            session.end_run()
        return result

    def summary(self) -> None:
        """Log the strategy's summary, and then the monitor's settings."""
        own_method(self.strategy, "summary")()
        self._session.announce()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, *args: Any, **kwargs: Any
    ) -> Iterable[Message]:
        """Return the strategy's messages, and note the starting model and who was sampled."""
        session = self._session
        session.begin_round(server_round, lambda: from_record(arrays))
        configure = own_method(self.strategy, "configure_train")
        messages = list(configure(server_round, arrays, *args, **kwargs))
        with session.guard("note the sampled clients"):
            grid = next((a for a in (*args, *kwargs.values()) if hasattr(a, "get_node_ids")), None)
            headers = [message.metadata for message in messages]
            sampled = (header.dst_node_id for header in headers)
            session.open_round(server_round, sampled, _connected(grid) if grid else None, headers)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message], *args: Any, **kwargs: Any
    ) -> Aggregate:
        """Score the round, and return the strategy's aggregate with the `nmi-*` metrics added."""
        session = self._session
        messages = list(replies)
        opened = session.take_open_round()
        kept = None
        with session.guard("read the replies"):  # before the strategy empties or clips them
            headers = opened.headers if opened else ()
            addressees = {m.message_id: m.dst_node_id for m in headers if m.message_id}
            found = (self._keep(message, addressees) for message in messages)
            kept = session.name_replies([reply for reply in found if reply], opened)

        def without(nodes: Container[str]) -> Aggregate:
            rest = messages
            if nodes:  # copies, as the strategy may empty them and then be asked again
                rest = [_copy(m) for m in messages if str(m.metadata.src_node_id) not in nodes]
            aggregate: Callable[..., Aggregate] = own_method(self.strategy, "aggregate_train")
            return aggregate(server_round, rest, *args, **kwargs)

        result, screening = session.aggregate(server_round, kept, without)
        if kept is None:
            return result
        with session.guard("report a round"):
            arrays, metrics = result
            payload = None if arrays is None else from_record(arrays)
            if ours := session.observe(server_round, kept, payload, screening):
                return arrays, MetricRecord({**ours, **(metrics or {})})
        return result

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, *args: Any, **kwargs: Any
    ) -> Iterable[Message]:
        """Return the strategy's messages."""
        self._session.close_missed_round(lambda: from_record(arrays))
        configure = own_method(self.strategy, "configure_evaluate")
        return cast(Iterable[Message], configure(server_round, arrays, *args, **kwargs))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message], *args: Any, **kwargs: Any
    ) -> MetricRecord | None:
        """Record each client's own figures, and return the strategy's aggregate of them."""
        messages = list(replies)
        with self._session.guard("record the evaluations"):  # before the strategy edits them
            found = (self._keep(message, {}) for message in messages if message.has_content())
            self._session.record_evaluations(server_round, [reply for reply in found if reply])
        aggregate = own_method(self.strategy, "aggregate_evaluate")
        return cast(MetricRecord | None, aggregate(server_round, messages, *args, **kwargs))

    def _keep(self, message: Message, addressees: Mapping[str, int]) -> Reply | None:
        node = str(message.metadata.src_node_id)
        if message.has_error():
            reason = message.error.reason or ""
            if message.metadata.src_node_id != SUPERLINK_NODE_ID:
                failed = failure(reason)
                return Reply(node, failed.score, error_words=failed.words)
            # The SuperLink answers for a node that is offline, or whose message expired.
            addressee = addressees.get(message.metadata.reply_to_message_id)
            outcome = unreachable(reason).score
            return None if addressee is None else Reply(str(addressee), outcome, is_silence=True)
        content = message.content
        key = self._inner_option("weighted_by_key", "num-examples")
        metrics = {k: v for record in content.metric_records.values() for k, v in record.items()}
        payload = from_content(content, self._inner_option("arrayrecord_key", "arrays"))
        return Reply(node, payload, metrics.get(key), scalars_of(content), metrics=metrics)


def _connected(grid: Any) -> dict[str, str]:
    """Return each node's id, and the name that it was registered with, where Flower gives one."""
    if not hasattr(grid, "get_nodes"):
        return dict.fromkeys(map(str, grid.get_node_ids()), "")
    return {str(node.node_id): getattr(node, "name", "") for node in grid.get_nodes()}


def _copy(message: Message) -> Message:
    """Return new records around the same bytes."""
    twin = copy.copy(message)
    if message.has_content():
        arrays = {key: ArrayRecord(dict(r)) for key, r in message.content.array_records.items()}
        twin.content = RecordDict({**message.content, **arrays})
    return twin


@dataclass(frozen=True)
class _Redirect:
    original: Callable[..., Any]
    target: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.target(*args, **kwargs)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A strategy that checkpoints itself saves its own method, and not the monitor."""
        return self.original.__reduce__()


@contextmanager
def rerouted(strategy: object, wrapper: object, names: Iterable[str]) -> Iterator[None]:
    """Let a strategy run its own `start()` while its calls to itself pass through `wrapper`.

    Apps override `start()` for logging and checkpoints, which Flower's own loop would skip. The
    named methods are shadowed on this one instance, and every trace is removed afterwards.
    """
    attributes = vars(strategy)
    redirects = {name: _Redirect(getattr(strategy, name), getattr(wrapper, name)) for name in names}
    shadowed = {name: attributes[name] for name in redirects if name in attributes}
    attributes.update(redirects)
    try:
        yield
    finally:
        for name in redirects:
            attributes.pop(name, None)
        attributes.update(shadowed)


def own_method(strategy: object, name: str) -> Callable[..., Any]:
    """Return the strategy's method itself, rerouted or not."""
    method: Callable[..., Any] = getattr(strategy, name)
    return method.original if isinstance(method, _Redirect) else method
