"""The wrapper for Flower's legacy strategy API."""

from collections.abc import Container, Set
from dataclasses import replace

from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from flwr_nmi.flower.client_name import without_added_scalars
from flwr_nmi.flower.errors import TIMED_OUT, failure, from_exception
from flwr_nmi.flower.payload import Payload, from_parameters
from flwr_nmi.flower.round_replies import Reply
from flwr_nmi.flower.wrapper import Wrapper
from flwr_nmi.records.reports import ClientScore
from flwr_nmi.records.statuses import Status

Evaluated = tuple[ClientProxy, EvaluateRes]
Results = list[tuple[ClientProxy, FitRes]]
Failures = list[tuple[ClientProxy, FitRes] | BaseException]

_ONLY_THE_SUM = ClientScore(
    Status.NOT_MEASURABLE,
    "the server sees one model for all clients, as under secure aggregation; "
    "score on the clients, with mods=[secaggplus_mod, nmi_mod(monitor)]",
)
_LATE_OR_RAISED = replace(
    TIMED_OUT, reason="no reply in time, or an error; Flower does not say whose an error is"
)
_LATE_OR_OFFLINE = replace(TIMED_OUT, reason="no reply in time, or its node is offline")
_RAISED = ClientScore(Status.FAILED, "an error reply")


class LegacyNMIStrategy(Wrapper[Strategy], Strategy):
    """Monitors any `flwr.server.strategy.Strategy`, and leaves its training as it is.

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
        Rounds are scored in the foreground all the same, as this API never says which is the last.

    Raises
    ------
    TypeError
        If the strategy is of Flower's other API, or is monitored already.
    ValueError
        If `quarantine` is asked for beside `background`, or beside central differential privacy.
    """

    _wraps = Strategy

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        """Log the monitor's settings, and return the strategy's starting model."""
        self._session.begin_run()
        self._session.announce()
        return self.strategy.initialize_parameters(client_manager)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Return the strategy's instructions, and note the starting model and who was sampled."""
        session = self._session
        session.begin_round(server_round, lambda: self._payload(parameters))
        with session.recording_errors():
            instructions = self.strategy.configure_fit(server_round, parameters, client_manager)
        with session.guard("note the sampled clients"):
            sampled = (proxy.cid for proxy, _ in instructions or ())
            connected = dict.fromkeys(map(str, client_manager.all()), "")
            session.open_round(server_round, sampled, connected)
        return instructions

    def aggregate_fit(
        self, server_round: int, results: Results, failures: Failures
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        """Score the round, and return the strategy's aggregate with the `nmi-*` metrics added."""
        session = self._session
        opened = session.take_open_round()
        kept = None
        with session.guard("read the replies"):  # before the strategy clips them
            failed = self._keep_failures(results, failures, opened.sampled if opened else set())
            kept = session.name_replies(self._keep_results(results) + failed, opened)
            results = [(proxy, _as_without_mods(result)) for proxy, result in results]

        def without(nodes: Container[str]) -> tuple[Parameters | None, dict[str, Scalar]]:
            rest = [pair for pair in results if str(pair[0].cid) not in nodes] if nodes else results
            return self.strategy.aggregate_fit(server_round, rest, failures)

        aggregate, screening = session.aggregate(server_round, kept, without, len(failures))
        if kept is None:
            return aggregate
        with session.guard("report a round"):
            parameters, metrics = aggregate
            payload = None if parameters is None else self._payload(parameters)
            if ours := session.observe(server_round, kept, payload, screening):
                return parameters, {**ours, **(metrics or {})}
        return aggregate

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Return the strategy's instructions."""
        self._session.close_missed_round(lambda: self._payload(parameters))
        with self._session.recording_errors():
            return self.strategy.configure_evaluate(server_round, parameters, client_manager)

    def aggregate_evaluate(
        self, server_round: int, results: list[Evaluated], failures: list[Evaluated | BaseException]
    ) -> tuple[float | None, dict[str, Scalar]]:
        """Record each client's own figures, and return the strategy's aggregate of them."""
        session = self._session
        with session.guard("record the evaluations"):
            session.record_evaluations(server_round, [_as_reply(*result) for result in results])
        with session.recording_errors():
            return self.strategy.aggregate_evaluate(server_round, results, failures)

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        """Return the strategy's own evaluation of the model."""
        self._session.close_missed_round(lambda: self._payload(parameters))
        with self._session.recording_errors():
            return self.strategy.evaluate(server_round, parameters)

    def _payload(self, parameters: Parameters) -> Payload:
        return from_parameters(parameters, self._inner_option("bytes_to_ndarray", None))

    def _keep_results(self, results: Results) -> list[Reply]:
        is_summed = self._is_secure_aggregation([result.parameters for _, result in results])
        return [
            Reply(
                str(proxy.cid),
                _ONLY_THE_SUM if is_summed else self._payload(result.parameters),
                result.num_examples,
                dict(result.metrics),
                metrics=without_added_scalars(result.metrics),
                is_summed=is_summed,
            )
            for proxy, result in results
        ]

    def _is_secure_aggregation(self, sent: list[Parameters]) -> bool:
        """Return whether every result holds the aggregate, which would score a perfect 1."""
        if len(sent) < 2 or not sent[0].tensors:
            return False
        if any(each.tensors != sent[0].tensors for each in sent):
            return False
        start = self._session.sent
        nobody_trained = start is not None and [*start.raw.values()] == sent[0].tensors
        return sent[0] is sent[1] or not nobody_trained

    def _keep_failures(
        self, results: Results, failures: Failures, sampled: Set[str]
    ) -> list[Reply]:
        named = [item for item in failures if isinstance(item, tuple)]
        replies = []
        for proxy, result in named:
            failed = failure(result.status.message)
            scalars = dict(result.metrics)
            replies.append(
                Reply(str(proxy.cid), failed.score, None, scalars, error_words=failed.words)
            )
        errors = [item for item in failures if isinstance(item, BaseException)]
        if not errors:
            return replies
        missing = sorted(sampled - {str(proxy.cid) for proxy, _ in (*results, *named)})
        if not sampled:  # the server never called configure_fit
            missing = [f"unknown-{number + 1}" for number in range(len(errors))]
        is_secure = self._is_secure_aggregation([result.parameters for _, result in results])
        score = _outcome_of_missing(len(missing), errors, is_secure)
        told = dict.fromkeys(filter(None, (from_exception(error).words for error in errors)))
        self._session.show_errors(("a client that Flower does not name", words) for words in told)
        return replies + [Reply(node, score, is_silence=True) for node in missing]


def _outcome_of_missing(missing: int, errors: list[BaseException], is_secure: bool) -> ClientScore:
    """Return what is true of every missing client, as an exception does not say whose it is."""
    causes = {from_exception(error).score for error in errors}
    if all(cause.is_silent for cause in causes):
        return causes.pop() if len(causes) == 1 and len(errors) >= missing else _LATE_OR_OFFLINE
    if is_secure:
        # SecAgg+ lists an error in training twice. Any other may be from unmasking, and so belong
        # to a client whose result arrived.
        replies = [id(next(iter(error.args), error)) for error in errors]
        errors = [error for index, error in enumerate(errors) if replies[index] in replies[:index]]
    scores = (from_exception(error).score for error in errors)
    raised = [score for score in scores if not score.is_silent]
    if not raised or len(raised) < missing:
        return _LATE_OR_RAISED
    return raised[0] if len(set(raised)) == 1 else _RAISED


def _as_reply(proxy: ClientProxy, result: EvaluateRes) -> Reply:
    metrics = {"loss": result.loss, "num-examples": result.num_examples, **result.metrics}
    return Reply(str(proxy.cid), Payload({}), scalars=result.metrics, metrics=metrics)


def _as_without_mods(result: FitRes) -> FitRes:
    """Drop what the mods added. Many apps average every fit metric, and would fail on a name."""
    metrics = without_added_scalars(result.metrics)
    return result if len(metrics) == len(result.metrics) else replace(result, metrics=metrics)
