"""Every number that is measured for a client, each defined once.

The scorer, the alerts, the client mod, the log and the CSV all follow from `SIGNALS`. To add one,
append it here and give `ClientScore` a field of the same name. Reading a log imports this
module, so it imports neither NumPy nor torch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_args

from flwr_nmi.records.reports import ClientScore
from flwr_nmi.runtime.text import show_nmi

_DECIMALS = 5  # more would only lengthen the log


@dataclass(frozen=True)
class AlertScale:
    """How alerts watch a signal. The values were chosen on the validation study's tuning seeds.

    Parameters
    ----------
    to_drift : function
        Puts the signal on a log scale that rises with drift.
    noise : float
        How far a healthy client moves on that scale between two rounds, as a rule.
    weight : float
        Its weight in the test for a shift of the whole federation.
    """

    to_drift: Callable[[float], float]
    noise: float
    weight: float = 0.0


@dataclass(frozen=True)
class Signal:
    """One number about a client in a round.

    Parameters
    ----------
    name, title, meaning : str
        Its field of `ClientScore`, its name in a sentence, and what it tells.
    reads : {"embeddings", "update", "outputs", "profile"}
        The part of a `Comparison` that `measure` is given. Embeddings are set against the
        reference model's, and all else against the starting model.
    measure : function
        Computes it, or gives `None` where it is undefined.
    scale : AlertScale, optional
        Without one, alerts do not watch it.
    quote : function, optional
        Formats it for an alert's sentence. Without one, it is not quoted.
    """

    name: str
    title: str
    meaning: str
    reads: Literal["embeddings", "update", "outputs", "profile"]
    measure: Callable[[Any], float | None]
    scale: AlertScale | None = None
    quote: Callable[[float], str] | None = None

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The range that its field of `ClientScore` allows."""
        annotated, _ = get_args(ClientScore.__annotations__[self.name])
        return get_args(annotated)[1].ge, get_args(annotated)[1].le

    @property
    def from_start(self) -> bool:
        """Whether it is the same whatever the other clients did to the aggregate."""
        return self.reads != "embeddings"


SIGNALS = (
    Signal(
        "nmi",
        title="NMI",
        meaning="how alike the client's model and the reference model group the public data",
        reads="embeddings",
        measure=lambda pair: pair.overlap.nmi(pair.average),
        scale=AlertScale(lambda nmi: math.log(1.01 - nmi), noise=0.2, weight=0.5),
        quote=show_nmi,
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
        meaning="how alike the two embeddings are, with no clustering",
        reads="embeddings",
        measure=lambda pair: pair.reference_gram.cka(pair.client_gram),
        scale=AlertScale(lambda cka: math.log(1.001 - cka), noise=0.3, weight=0.5),
    ),
    Signal(
        "update_norm",
        title="update norm",
        meaning="how far local training moved the parameters",
        reads="update",
        measure=lambda update: update.norm,
        scale=AlertScale(lambda norm: math.log(norm + 1e-12), noise=0.11, weight=1.0),
        quote="{:.3g}".format,
    ),
    Signal(
        "output_shift",
        title="output shift",
        meaning="how much local training changed the predictions",
        reads="outputs",
        measure=lambda pair: pair.client.shift(pair.start),
        scale=AlertScale(lambda shift: math.log(shift + 0.02), noise=0.2),
    ),
    Signal(
        "reversal",
        title="reversal",
        meaning="whether local training undid what the model knew (1) or reinforced it (-1)",
        reads="outputs",
        measure=lambda pair: pair.client.reversal(pair.start),
        # Fisher's transform stretches both ends: early on, healthy clients crowd near -1.
        scale=AlertScale(lambda value: math.atanh(value / 1.01), noise=0.15, weight=1.0),
        quote="{:.2f}".format,
    ),
    Signal(
        "unexplained_shift",
        title="unexplained shift",
        meaning="how much the predictions changed, beyond what the client's label mix explains",
        reads="profile",
        measure=lambda profile: round(profile.unexplained, _DECIMALS),
        scale=AlertScale(lambda shift: math.log(shift + 0.05), noise=0.09),
    ),
    Signal(
        "entropy_change",
        title="entropy change",
        meaning="whether local training left the model less sure (above 0) or more (below)",
        reads="profile",
        measure=lambda profile: round(profile.entropy_change, _DECIMALS),
        scale=AlertScale(lambda change: math.asinh(change / 0.1), noise=0.15),
    ),
    Signal(
        "first_layer_share",
        title="first layer's share",
        meaning="how much of the change in the first and last layers lies in the first",
        reads="update",
        measure=lambda update: (share := update.first_layer_share) and round(share, _DECIMALS),
        scale=AlertScale(lambda share: math.log((share + 0.01) / (1.01 - share)), noise=0.08),
    ),
)
