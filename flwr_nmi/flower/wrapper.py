"""What the two strategy wrappers share."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from flwr_nmi.flower.envelope import NAME_KEY, read_score
from flwr_nmi.flower.payloads import Payload
from flwr_nmi.guard import logger
from flwr_nmi.monitor import DriftMonitor
from flwr_nmi.records import ClientScore, Status
from flwr_nmi.text import printable
from flwr_nmi.views.console import alert_lines, round_lines, settings_lines

Inner = TypeVar("Inner")


@dataclass(frozen=True)
class Reply:
    """One client's reply in either API: its weights, or why there are none to score."""

    node: str
    outcome: Payload | ClientScore
    num_examples: Any = None
    scalars: Mapping[str, Any] = field(default_factory=dict)


def failure(reason: object) -> ClientScore:
    # Simulated clients send a whole traceback, whose last line says the most.
    lines = str(reason).strip().splitlines() or ["an error reply with no reason"]
    return ClientScore(Status.FAILED, printable(lines[-1]))


class Wrapper(Generic[Inner]):
    """Attributes that the wrapper lacks are read from, and set on, the inner strategy."""

    def __init__(self, strategy: Inner, monitor: DriftMonitor) -> None:
        if not isinstance(monitor, DriftMonitor):
            raise TypeError(f"monitor must be a DriftMonitor(model, data); got {monitor!r:.60}")
        if isinstance(strategy, Wrapper):
            raise TypeError("strategy is monitored already; wrap it once, outermost")
        self._sent: Payload | None = None
        self._announced = False
        self.monitor = monitor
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

    def _inner_option(self, name: str, default: Any) -> Any:
        """An attribute of the strategy, looking through wrappers such as the DP ones."""
        strategy: Any = self.strategy
        while not hasattr(strategy, name) and hasattr(strategy, "strategy"):
            strategy = strategy.strategy
        return getattr(strategy, name, default)

    def _announce(self) -> None:
        self._announced = True
        for line in settings_lines(self.monitor.describe(), self.monitor.log_path):
            logger.info("%s", line)

    def _observe(
        self, server_round: int, replies: Sequence[Reply], aggregate: Payload | None
    ) -> dict[str, float]:
        """Score a round, show it in Flower's log, and return the metrics to add."""
        if not self._announced:
            self._announce()
        names = self.monitor.name_nodes(
            {reply.node: reply.scalars.get(NAME_KEY) for reply in replies}
        )
        if not self.monitor.is_due(server_round):
            return {}
        thresholds = self.monitor.settings.thresholds
        outcomes = {names[r.node]: read_score(r.scalars, thresholds) or r.outcome for r in replies}
        report = self.monitor.observe(
            server_round,
            aggregate,
            {name: o for name, o in outcomes.items() if isinstance(o, Payload)},
            previous_weights=self._sent,
            num_examples={names[reply.node]: reply.num_examples for reply in replies},
            reported={name: o for name, o in outcomes.items() if isinstance(o, ClientScore)},
        )
        is_fine = report.is_measured and not report.status.is_fault
        for line in round_lines(report):
            logger.log(logging.INFO if is_fine else logging.WARNING, "%s", line)
        for line in alert_lines(report):
            logger.warning("%s", line)
        return report.metrics()
