"""Pool a client's suspect turns into a cause."""

from dataclasses import dataclass

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.findings.alerts.readings import relabellings
from flwr_nmi.findings.alerts.symptoms import Suspicion
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.profile import FLOW_CELLS
from flwr_nmi.records.causes import BY_BEHAVIOUR, Cause

_MOST_PAIRS = 10
_IS_BENIGN = np.array([cause.is_benign for cause in BY_BEHAVIOUR])


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """The means of a client's last few `Suspicion`s, and the latest `relabelled` classes.

    A fault that was shown `by_labels` lasts until they clear the client.
    """

    turns: int
    chances: Floats
    harm: float
    new_flow: Floats | None
    relabelled: tuple[tuple[int, int], ...] = ()
    by_labels: bool = False

    @property
    def cause(self) -> Cause | None:
        return (
            BY_BEHAVIOUR[self.chances.argmax()] if self.chances.max() >= th.LEAST_CHANCE else None
        )

    @property
    def is_benign(self) -> bool:
        return bool(self.chances @ _IS_BENIGN >= th.BENIGN)

    @property
    def is_harmful(self) -> bool:
        return self.harm >= th.HARMFUL

    @property
    def classes(self) -> tuple[tuple[int, int], ...]:
        """The (from, to) pairs of a relabelling, the clearest first."""
        return self.relabelled if self.cause is Cause.RELABELLED else ()


def diagnose(before: Diagnosis | None, suspicion: Suspicion) -> Diagnosis:
    """What the labels have shown is not averaged away."""
    before = before or Diagnosis(0, suspicion.chances, suspicion.harm, None)
    flow, share = suspicion.flow, 1 / min(before.turns + 1, th.CAUSE_TURNS)
    if flow is not None and before.new_flow is not None:
        flow = (1 - share) * before.new_flow + share * flow
    told_share = 1.0 if suspicion.relabelled else share * suspicion.chances.any()
    relabelled = suspicion.relabelled or (before.relabelled if flow is None else _pairs_in(flow))
    return Diagnosis(
        before.turns + 1,
        (1 - told_share) * before.chances + told_share * suspicion.chances,
        (1 - share) * before.harm + share * suspicion.harm,
        flow.astype(np.float16) if flow is not None and flow.size <= FLOW_CELLS else None,
        relabelled[:_MOST_PAIRS],
        before.by_labels,
    )


def _pairs_in(flow: Floats) -> tuple[tuple[int, int], ...]:
    moved = relabellings(flow.astype(np.float32))
    sizes, top = moved.max(axis=1), moved.max()
    sources = np.argsort(-sizes, kind="stable")[:_MOST_PAIRS].tolist()
    pairs = [(a, int(moved[a].argmax())) for a in sources if sizes[a] > th.ANOTHER_PAIR * top]
    returns = [(b, a) for a, b in pairs if moved[b, a] > th.SWAP * top]
    return tuple(dict.fromkeys(pairs + returns))
