"""The wrapper for Flower's Message API."""

import copy
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, cast

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.serverapp.strategy import Result, Strategy

from flwr_nmi.flower.client_name import scalars_of
from flwr_nmi.flower.errors import failure, unreachable
from flwr_nmi.flower.payload import from_content, from_record
from flwr_nmi.flower.rerouting import own_method, rerouted
from flwr_nmi.flower.round_replies import Reply
from flwr_nmi.flower.wrapper import Wrapper

Aggregate = tuple[ArrayRecord | None, MetricRecord | None]

_STEPS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")


class NMIStrategy(Wrapper[Strategy], Strategy):
    """Monitors any `flwr.serverapp.strategy.Strategy`, and leaves its training as it is.

    Put it outermost, around a differential-privacy wrapper too. Its methods take, return and raise
    what the wrapped strategy's do.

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
            arguments = (*args, *kwargs.values())
            grid = next((each for each in arguments if hasattr(each, "get_node_ids")), None)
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
            addressees = {each.message_id: each.dst_node_id for each in headers if each.message_id}
            found = (self._keep(message, addressees) for message in messages)
            kept = session.name_replies([reply for reply in found if reply], opened)

        def without(nodes: Container[str]) -> Aggregate:
            rest = [each for each in messages if str(each.metadata.src_node_id) not in nodes]
            if nodes:  # the strategy may empty them, and then be asked again
                rest = [_copy(message) for message in rest]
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
        """Read a message. `addressees` has the node that each message of ours was sent to."""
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
        records = content.metric_records.values()
        metrics = {name: value for record in records for name, value in record.items()}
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
        records = message.content.array_records
        arrays = {key: ArrayRecord(dict(record)) for key, record in records.items()}
        twin.content = RecordDict({**message.content, **arrays})
    return twin
