"""Every number that is measured for a client, each defined once.

The scorer, the client mod, the log and the CSV all follow from `SIGNALS`. To add one,
append it here and give `ClientScore` a field of the same name. Reading a log imports this
module, so it imports neither NumPy nor torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_args

from flwr_nmi.records.reports import ClientScore

_DECIMALS = 5  # more would only lengthen the log


@dataclass(frozen=True)
class Signal:
    """One number about a client in a round.

    `measure` is given the part of a `Comparison` that it `reads`. Embeddings and the predictions'
    NMI are set against the reference model's, and all else against the starting model.
    """

    name: str  # its field of `ClientScore`
    title: str  # its name in a sentence
    meaning: str
    reads: Literal[
        "prediction_nmi", "embeddings", "update", "outputs", "profile", "harm", "novelty"
    ]
    measure: Callable[[Any], float | None]  # `None` where it is undefined

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The range that its field of `ClientScore` allows."""
        annotated, _ = get_args(ClientScore.__annotations__[self.name])
        _, limits = get_args(annotated)
        return limits.ge, limits.le

    @property
    def from_start(self) -> bool:
        """Whether it is the same whatever the other clients did to the aggregate."""
        return self.reads not in ("prediction_nmi", "embeddings")


SIGNALS = (
    Signal(
        "prediction_nmi",
        title="NMI on predictions",
        meaning="how alike the client's model and the reference model predict on the public data",
        reads="prediction_nmi",
        measure=lambda value: value,
    ),
    Signal(
        "nmi",
        title="NMI on features",
        meaning="how alike the client's model and the reference model group the public data",
        reads="embeddings",
        measure=lambda pair: pair.overlap.nmi(pair.average),
    ),
    Signal(
        "ami",
        title="AMI",
        meaning="NMI less what chance alone would give",
        reads="embeddings",
        measure=lambda pair: pair.overlap.ami("max"),
    ),
    Signal(
        "cka",
        title="CKA",
        meaning="how alike the two embeddings are, with no clustering: 0 for unrelated ones",
        reads="embeddings",
        measure=lambda pair: pair.reference_gram.cka(pair.client_gram),
    ),
    Signal(
        "update_norm",
        title="update norm",
        meaning="how far local training moved the parameters",
        reads="update",
        measure=lambda update: update.norm,
    ),
    Signal(
        "output_shift",
        title="output shift",
        meaning="how much local training changed the predictions",
        reads="outputs",
        measure=lambda pair: pair.client.shift(pair.start),
    ),
    Signal(
        "reversal",
        title="reversal",
        meaning="whether local training undid what the model knew (1) or reinforced it (-1)",
        reads="outputs",
        measure=lambda pair: pair.client.reversal(pair.start),
    ),
    Signal(
        "unexplained_shift",
        title="unexplained shift",
        meaning="how much the predictions changed, beyond what the client's label mix explains",
        reads="profile",
        measure=lambda profile: round(profile.unexplained, _DECIMALS),
    ),
    Signal(
        "entropy_change",
        title="entropy change",
        meaning="whether local training left the model less sure (above 0) or more (below)",
        reads="profile",
        measure=lambda profile: round(profile.entropy_change, _DECIMALS),
    ),
    Signal(
        "first_layer_share",
        title="first layer's share",
        meaning="how much of the change in the first and last layers lies in the first",
        reads="update",
        measure=lambda update: (share := update.first_layer_share) and round(share, _DECIMALS),
    ),
    Signal(
        "harm",
        title="harm",
        meaning="how much local training raised the model's error on public data like the client's",
        reads="harm",
        measure=lambda harm: round(harm, _DECIMALS),
    ),
    Signal(
        "input_novelty",
        title="input novelty",
        meaning="how far the client's update points to inputs unlike the public ones",
        reads="novelty",
        measure=lambda novelty: round(novelty, _DECIMALS),
    ),
)
