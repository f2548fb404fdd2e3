"""A round's input, checked and keyed by the names that the monitor uses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Real

from flwr_nmi.findings.summary import checked
from flwr_nmi.records import ClientScore, Status
from flwr_nmi.weights.reader import Weights


@dataclass(frozen=True)
class Replies:
    """What came back in one round: weights to score, and outcomes that are already settled."""

    round: int
    weights: Mapping[str, Callable[[], Weights]]
    reported: Mapping[str, ClientScore]
    num_examples: Mapping[str, int | None]

    @cached_property
    def offered(self) -> set[str]:
        """The clients that gave the strategy something to aggregate."""
        settled = (
            name for name, score in self.reported.items() if score.status is not Status.FAILED
        )
        return {*self.weights, *settled}


def gather(
    number: int,
    weights: Mapping[str, Weights],
    reported: Mapping[str, ClientScore],
    num_examples: Mapping[str, float | None],
    key: Callable[[str], str] = str,
) -> Replies:
    """`key` gives what stands for a client's name from here on. No weights are looked up yet."""
    if not isinstance(weights, Mapping):
        raise TypeError(f"client_weights must map names to weights; got {type(weights).__name__}")
    return Replies(
        number,
        {key(name): partial(weights.__getitem__, name) for name in weights},
        {key(name): checked(score) for name, score in reported.items()},
        {key(name): _as_size(num_examples.get(name)) for name in (*weights, *reported)},
    )


def _as_size(claim: object) -> int | None:
    if isinstance(claim, Real) and 0 <= float(claim) < 2**53:
        return round(float(claim))
    return None
