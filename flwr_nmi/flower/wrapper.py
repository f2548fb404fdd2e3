"""What the two strategy wrappers share: they stand in for the strategy that they wrap."""

from typing import Any, Generic, TypeVar

from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp.strategy import Strategy

from flwr_nmi.flower.limits import layers_of
from flwr_nmi.flower.session import Session
from flwr_nmi.monitor import DriftMonitor
from flwr_nmi.rounds.quarantine import Quarantine

Inner = TypeVar("Inner")

_APIS = {
    LegacyStrategy: "legacy API (flwr.server.strategy); wrap it in LegacyNMIStrategy",
    Strategy: "Message API (flwr.serverapp.strategy); wrap it in NMIStrategy",
}


class Wrapper(Generic[Inner]):
    """Stands in for a strategy. Attributes that it lacks are read from, and set on, that."""

    _wraps: type

    def __init__(
        self,
        strategy: Inner,
        monitor: DriftMonitor,
        quarantine: Quarantine | None = None,
        background: bool = False,
    ) -> None:
        self._check_can_wrap(strategy)
        self._session = Session(strategy, monitor, quarantine, background)
        self.monitor = monitor
        self.strategy = strategy  # last: from here on, new attributes go to the strategy

    def _check_can_wrap(self, strategy: object) -> None:
        if isinstance(strategy, self._wraps):
            if isinstance(strategy, Wrapper):
                raise TypeError("strategy is monitored already; wrap it once, outermost")
            return
        for kind, api in _APIS.items():
            if isinstance(strategy, kind):
                raise TypeError(f"{type(strategy).__name__} is from the {api}")
        raise TypeError(f"strategy must be a Strategy instance, like FedAvg(); got {strategy!r}")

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
        self._session.wait()

    def _inner_option(self, name: str, default: Any) -> Any:
        """Return an attribute of the strategy, looking through wrappers such as the DP ones."""
        holders = (layer for layer in layers_of(self.strategy) if hasattr(layer, name))
        return getattr(next(holders, None), name, default)
