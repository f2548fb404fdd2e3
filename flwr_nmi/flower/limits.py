"""What can be read off a wrapped strategy: its name, and what it allows quarantine to do."""

from itertools import count, islice
from typing import Any

from flwr_nmi.records.ranges import LARGEST

# Classes go by name here, as the two APIs and Flower's versions keep them in different places.
_PRIVATE = ("DifferentialPrivacy", "DPFedAvg")  # how the names of Flower's DP wrappers begin
_MOST_OPTIONS = 32


def layers_of(strategy: Any) -> list[Any]:
    """Return the strategy, and each one that it wraps."""
    layers = [strategy]
    while True:
        inner = getattr(layers[-1], "strategy", None)
        if not _aggregates(inner) or inner in layers:  # an app may use the name for other things
            return layers
        layers.append(inner)


def describe_strategy(strategy: Any) -> tuple[str, dict[str, float]]:
    """Return the names of a strategy and those that it wraps, and their numeric options.

    Options that are text are left out, as they could be secrets.
    """
    layers = layers_of(strategy)
    options = (
        (name, value)
        for layer in layers
        for name, value in vars(layer).items()
        if isinstance(value, int | float) and abs(value) <= LARGEST and not name.startswith("_")
    )
    name = " around ".join(type(layer).__name__ for layer in layers)
    return name, dict(islice(options, _MOST_OPTIONS))


def privacy_wrapper(strategy: Any) -> str | None:
    """Return the name of a differential-privacy wrapper among the strategy's layers, if any."""
    for layer in layers_of(strategy):
        if any(kind.__name__.startswith(_PRIVATE) for kind in type(layer).__mro__):
            return type(layer).__name__
    return None


def check_allows_quarantine(strategy: Any) -> None:
    if wrapper := privacy_wrapper(strategy):
        raise ValueError(
            f"quarantine cannot be used with {wrapper}: a choice made on raw "
            "updates would void its differential privacy guarantee; leave quarantine out"
        )


def fewest_replies(strategy: Any, failures: int) -> int:
    """Return how many sound replies the strategy needs to aggregate."""
    *_, inner = layers_of(strategy)
    options = vars(inner)
    if any(kind.__name__ == "Bulyan" for kind in type(inner).__mro__):
        malicious = options.get("num_malicious_nodes", options.get("num_malicious_clients", 0))
        return int(4 * malicious + 3)
    if 0 < (rate := options.get("completion_rate_fit", 0)) < 1:
        # FaultTolerantFedAvg's own test, from just below the answer: a formula would round wrongly.
        below = max(int(failures * rate / (1 - rate)) - 1, 1)
        return next(n for n in count(below) if n / (n + failures) >= rate)
    # The legacy Krum needs as many as it keeps. MultiKrum selects from however many it gets.
    return int(options.get("num_clients_to_keep") or 1)


def _aggregates(value: object) -> bool:
    return hasattr(value, "aggregate_train") or hasattr(value, "aggregate_fit")
