"""A round's input, checked and keyed by the names that the monitor uses."""

import json
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from flwr_nmi.backend.payloads.reader import Weights
from flwr_nmi.records.figures import Figures, as_float, bounded
from flwr_nmi.records.reports import ClientScore
from flwr_nmi.records.serialization import from_data, to_line
from flwr_nmi.records.statuses import Status
from flwr_nmi.runtime.text import MAX_REASON, describe, printable

_MOST_LAYERS = 1_000


@dataclass(frozen=True)
class Replies:
    """What came back in one round: weights to score, and outcomes that are already settled.

    `impossible_counts` are the claims of `num-examples` that cannot be a count.
    """

    round: int
    weights: Mapping[str, Callable[[], Weights]] = field(default_factory=dict)
    reported: Mapping[str, ClientScore] = field(default_factory=dict)
    num_examples: Mapping[str, int | None] = field(default_factory=dict)
    metrics: Mapping[str, Figures] = field(default_factory=dict)
    impossible_counts: Mapping[str, float] = field(default_factory=dict)

    @property
    def self_scored(self) -> tuple[str, ...]:
        return tuple(sorted(name for name, score in self.reported.items() if score.is_measured))

    def with_claims(self, name: str, score: ClientScore) -> ClientScore:
        """Return a client's score, with what it said of itself."""
        size = self.num_examples[name]
        return replace(
            score,
            num_examples=score.num_examples if size is None else size,
            metrics=self.metrics.get(name) or score.metrics,
        )

    @property
    def averaging_sizes(self) -> dict[str, float]:
        """The weight that FedAvg gives each payload, or 1 for all if any is unknown."""
        claimed = {name: self.num_examples[name] for name in self.weights}
        is_known = None not in claimed.values()
        return {name: float(size or 0) if is_known else 1.0 for name, size in claimed.items()}

    @cached_property
    def offered(self) -> Set[str]:
        """The clients that gave the strategy something to aggregate, in the order given."""
        settled = (n for n, score in self.reported.items() if score.status is not Status.FAILED)
        return dict.fromkeys([*self.weights, *settled]).keys()


def gather(
    number: int,
    weights: Mapping[str, Weights],
    reported: Mapping[str, ClientScore] | None,
    num_examples: Mapping[str, float | None] | None,
    metrics: Mapping[str, Mapping[str, Any]] | None = None,
    key: Callable[[str], str] = str,
) -> Replies:
    """Check a round's input, without looking any weights up.

    `key` gives what stands for a client's name from here on.
    """
    if not isinstance(weights, Mapping):
        raise TypeError(f"client_weights must map names to weights; got {type(weights).__name__}")
    reported = reported or {}
    claims = {name: as_float(claim) for name, claim in (num_examples or {}).items()}
    impossible = {
        key(name): claim
        for name, claim in claims.items()
        if claim is not None and _as_size(claim) is None
    }
    return Replies(
        number,
        weights={key(name): partial(weights.__getitem__, name) for name in weights},
        reported={key(name): _checked(score) for name, score in reported.items()},
        num_examples={key(name): _as_size(claims.get(name)) for name in (*weights, *reported)},
        metrics={key(name): bounded(sent) for name, sent in (metrics or {}).items()},
        impossible_counts=impossible,
    )


def _as_size(claim: float | None) -> int | None:
    return round(claim) if claim is not None and 0 <= claim < 2**53 else None


def _checked(score: ClientScore) -> ClientScore:
    """Return a score from outside the monitor, within the limits of the log."""
    try:
        if len(score.layers or ()) > _MOST_LAYERS:
            raise ValueError(f"it has more than {_MOST_LAYERS} layers")
        score = replace(score, metrics=bounded(score.metrics) or None)
        score = from_data(ClientScore, json.loads(to_line(score)))
    except (TypeError, ValueError) as error:
        return ClientScore(Status.INCOMPATIBLE, f"its score is not valid ({describe(error)})")
    is_long = score.reason and len(score.reason) > MAX_REASON
    return replace(score, reason=printable(score.reason or "")) if is_long else score
