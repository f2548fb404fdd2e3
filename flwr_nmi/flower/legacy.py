"""The wrapper for Flower's legacy strategy API."""

from dataclasses import replace

from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy
from flwr.serverapp.strategy import Strategy as MessageStrategy

from flwr_nmi.flower.envelope import without_ours
from flwr_nmi.flower.payloads import Payload, from_parameters
from flwr_nmi.flower.wrapper import Reply, Wrapper, failure
from flwr_nmi.monitor import DriftMonitor
from flwr_nmi.records import ClientScore, Status

Results = list[tuple[ClientProxy, FitRes]]
Failures = list[tuple[ClientProxy, FitRes] | BaseException]

_BLIND = ClientScore(
    Status.NOT_MEASURABLE,
    "the server sees one model for all clients, as under secure aggregation; "
    "score on the clients, with mods=[secaggplus_mod, nmi_mod(monitor)]",
)


class LegacyNMIStrategy(Wrapper[Strategy], Strategy):
    """Monitors any `flwr.server.strategy.Strategy`, and leaves its training as it is.

    Put it outermost, around a differential-privacy wrapper too.
    """

    def __init__(self, strategy: Strategy, monitor: DriftMonitor) -> None:
        if isinstance(strategy, MessageStrategy):
            raise TypeError(
                f"{type(strategy).__name__} is from the Message API (flwr.serverapp.strategy); "
                "wrap it in NMIStrategy"
            )
        if not isinstance(strategy, Strategy):
            raise TypeError(
                f"strategy must be a Strategy instance, like FedAvg(); got {strategy!r}"
            )
        self._sampled: set[str] = set()
        super().__init__(strategy, monitor)

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        with self.monitor.guard("log its settings"):
            self._announce()
        return self.strategy.initialize_parameters(client_manager)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        self._sent = None
        with self.monitor.guard("keep the starting model"):
            self._sent = self._payload(parameters)
        instructions = self.strategy.configure_fit(server_round, parameters, client_manager)
        with self.monitor.guard("note the sampled clients"):
            self._sampled = {str(proxy.cid) for proxy, _ in instructions or ()}
        return instructions

    def aggregate_fit(
        self, server_round: int, results: Results, failures: Failures
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        kept = None
        with self.monitor.guard("read the replies"):  # before the strategy clips them
            kept = self._keep_results(results) + self._keep_failures(results, failures)
            results = [(proxy, _as_without_mods(result)) for proxy, result in results]
        aggregate = self.strategy.aggregate_fit(server_round, results, failures)
        with self.monitor.guard("report a round"):
            parameters, metrics = aggregate
            payload = None if parameters is None else self._payload(parameters)
            if kept is not None and (ours := self._observe(server_round, kept, payload)):
                return parameters, {**ours, **(metrics or {})}
        return aggregate

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        return self.strategy.configure_evaluate(server_round, parameters, client_manager)

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        return self.strategy.aggregate_evaluate(server_round, results, failures)

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        return self.strategy.evaluate(server_round, parameters)

    def _payload(self, parameters: Parameters) -> Payload:
        return from_parameters(parameters, self._inner_option("bytes_to_ndarray", None))

    def _keep_results(self, results: Results) -> list[Reply]:
        blind = self._is_blind([result.parameters for _, result in results])
        return [
            Reply(
                str(proxy.cid),
                _BLIND if blind else self._payload(result.parameters),
                result.num_examples,
                dict(result.metrics),
            )
            for proxy, result in results
        ]

    def _is_blind(self, sent: list[Parameters]) -> bool:
        """Secure aggregation hands every client the aggregate, which would score a perfect 1."""
        if len(sent) < 2 or not sent[0].tensors or any(p.tensors != sent[0].tensors for p in sent):
            return False
        nobody_trained = self._sent is not None and [*self._sent.raw.values()] == sent[0].tensors
        return sent[0] is sent[1] or not nobody_trained

    def _keep_failures(self, results: Results, failures: Failures) -> list[Reply]:
        named = [item for item in failures if isinstance(item, tuple)]
        replies = [
            Reply(str(proxy.cid), failure(result.status.message), None, dict(result.metrics))
            for proxy, result in named
        ]
        # An exception does not say whose it is: it belongs to a client that is missing.
        causes = list(dict.fromkeys(_cause(e) for e in failures if isinstance(e, BaseException)))
        missing = self._sampled - {str(proxy.cid) for proxy, _ in (*results, *named)}
        if causes:
            unknown = (f"unknown-{i + 1}" for i in range(len(failures) - len(named)))
            score = causes[0] if len(causes) == 1 else failure("an error reply; see Flower's log")
            replies += [Reply(node, score) for node in missing or unknown]
        return replies


def _cause(error: BaseException) -> ClientScore:
    detail = error.args[0] if len(error.args) == 1 else error
    return failure(getattr(detail, "reason", None) or str(detail) or type(error).__name__)


def _as_without_mods(result: FitRes) -> FitRes:
    """Many apps average every fit metric, and would trip over a name."""
    metrics = without_ours(result.metrics)
    return result if len(metrics) == len(result.metrics) else replace(result, metrics=metrics)
