"""The wrapper for Flower's Message API."""

from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from flwr_nmi.flower.envelope import scalars_of
from flwr_nmi.flower.payloads import from_content, from_record
from flwr_nmi.flower.rerouting import own_method, rerouted
from flwr_nmi.flower.wrapper import Reply, Wrapper, failure
from flwr_nmi.monitor import DriftMonitor

Aggregate = tuple[ArrayRecord | None, MetricRecord | None]


class NMIStrategy(Wrapper[Strategy], Strategy):
    """Monitors any `flwr.serverapp.strategy.Strategy`, and leaves its training as it is.

    Put it outermost, around a differential-privacy wrapper too.
    """

    def __init__(self, strategy: Strategy, monitor: DriftMonitor) -> None:
        if isinstance(strategy, LegacyStrategy):
            raise TypeError(
                f"{type(strategy).__name__} is from the legacy API (flwr.server.strategy); "
                "wrap it in LegacyNMIStrategy"
            )
        if not isinstance(strategy, Strategy):
            raise TypeError(
                f"strategy must be a Strategy instance, like FedAvg(); got {strategy!r}"
            )
        super().__init__(strategy, monitor)

    def start(self, *args: Any, **kwargs: Any) -> Result:
        """Run the inner strategy's own `start`, whatever it takes, with its rounds monitored."""
        with rerouted(self.strategy, self, ("summary", "configure_train", "aggregate_train")):
            return self.strategy.start(*args, **kwargs)

    def summary(self) -> None:
        own_method(self.strategy, "summary")()
        with self.monitor.guard("log its settings"):
            self._announce()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, *args: Any, **kwargs: Any
    ) -> Iterable[Message]:
        self._sent = None
        with self.monitor.guard("keep the starting model"):
            self._sent = from_record(arrays)
        configure: Callable[..., Iterable[Message]] = own_method(self.strategy, "configure_train")
        return configure(server_round, arrays, *args, **kwargs)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message], *args: Any, **kwargs: Any
    ) -> Aggregate:
        messages, kept = list(replies), None
        with self.monitor.guard("read the replies"):  # before the strategy empties or clips them
            kept = [self._keep(message) for message in messages]
        aggregate = own_method(self.strategy, "aggregate_train")
        result: Aggregate = aggregate(server_round, messages, *args, **kwargs)
        with self.monitor.guard("report a round"):
            arrays, metrics = result
            payload = None if arrays is None else from_record(arrays)
            if kept is not None and (ours := self._observe(server_round, kept, payload)):
                return arrays, MetricRecord({**ours, **(metrics or {})})
        return result

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def _keep(self, message: Message) -> Reply:
        node = str(message.metadata.src_node_id)
        if message.has_error():
            return Reply(node, failure(message.error.reason or ""))
        content, key = message.content, self._inner_option("weighted_by_key", "num-examples")
        size = next((r[key] for r in content.metric_records.values() if key in r), None)
        payload = from_content(content, self._inner_option("arrayrecord_key", "arrays"))
        return Reply(node, payload, size, scalars_of(content))
