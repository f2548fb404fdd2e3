"""Pool the evidence of a client's suspect turns, and name a cause once one stands out."""

from dataclasses import dataclass

import numpy as np

from flwr_nmi.causes import Cause
from flwr_nmi.findings.alerts.evidence import Suspicion
from flwr_nmi.findings.alerts.readings import relabellings
from flwr_nmi.metrics.arrays import Floats

_LEAST_CHANCE = 0.6
_TURNS_POOLED = 3
_BENIGN, _HARMFUL = 0.6, 0.6
# The flow that is needed, as a share of the clearest pair's: to name another pair, and a swap.
_ANOTHER_PAIR, _SWAP = 0.8, 0.25
_MOST_PAIRS = 10
_IS_BENIGN = np.array([cause.is_benign for cause in Cause])


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """The means of a client's last few `Suspicion`s."""

    turns: int
    chances: Floats
    harm: float
    new_flow: Floats | None

    @property
    def cause(self) -> Cause | None:
        return list(Cause)[self.chances.argmax()] if self.chances.max() >= _LEAST_CHANCE else None

    @property
    def is_benign(self) -> bool:
        return bool(self.chances @ _IS_BENIGN >= _BENIGN)

    @property
    def is_harmful(self) -> bool:
        return self.harm >= _HARMFUL

    @property
    def classes(self) -> tuple[tuple[int, int], ...]:
        """The (from, to) pairs of a relabelling, the clearest first."""
        if self.cause is not Cause.RELABELLED or self.new_flow is None:
            return ()
        moved = relabellings(self.new_flow.astype(np.float32))
        sizes, top = moved.max(axis=1), moved.max()
        sources = np.argsort(-sizes, kind="stable")[:_MOST_PAIRS].tolist()
        pairs = [(a, int(moved[a].argmax())) for a in sources if sizes[a] > _ANOTHER_PAIR * top]
        returns = [(b, a) for a, b in pairs if moved[b, a] > _SWAP * top]
        return tuple(dict.fromkeys(pairs + returns))


def diagnose(before: Diagnosis | None, suspicion: Suspicion) -> Diagnosis:
    flow = suspicion.flow
    if before is None:
        return Diagnosis(1, suspicion.chances, suspicion.harm, _compact(flow))
    share = 1 / min(before.turns + 1, _TURNS_POOLED)
    if flow is not None and before.new_flow is not None:
        flow = (1 - share) * before.new_flow + share * flow
    return Diagnosis(
        before.turns + 1,
        (1 - share) * before.chances + share * suspicion.chances,
        (1 - share) * before.harm + share * suspicion.harm,
        _compact(flow),
    )


def _compact(flow: Floats | None) -> Floats | None:
    return None if flow is None else flow.astype(np.float16)
