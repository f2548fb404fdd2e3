"""What a check on the run gets to see."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.findings.checks.progress import Progress
from flwr_nmi.findings.checks.replies import Fault
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.metrics.outputs import Grade
from flwr_nmi.records.figures import Figures
from flwr_nmi.records.reports import RoundReport


@dataclass(frozen=True)
class RunView:
    """A round, with what is known of the run so far."""

    now: Measurements
    report: RoundReport
    progress: Progress
    grade: Grade | None  # the aggregate's, if there are labels and we hold the whole model
    evaluations: tuple[Figures, ...]  # the clients' mean figures, at first and most recently
    common: Fault | None  # what most clients' replies showed
    rescaling: Fault | None  # what the last trial of other input scales showed

    @property
    def is_going_badly(self) -> bool:
        is_broken = self.report.status.is_fault and self.now.aggregate.problem is not None
        return is_broken or self.progress.is_near_chance or bool(self.report.damage)

    @cached_property
    def trails_the_clients(self) -> bool:
        """Whether the aggregate is worse than the mean of the clients' outputs.

        That mean stands in for their averaged weights, and takes no further pass.
        """
        now, whole = self.now, self.now.aggregate.output
        if now.updates is None or whole is None or self.grade is None:
            return False
        outputs = [now.clients[name].outputs for name in now.updates.names]
        kept = [each for each in outputs if each is not None and each.shape == whole.shape]
        if len(kept) < len(outputs):
            return False
        together = now.scorer.backend.grade(np.tensordot(now.updates.shares, np.array(kept), 1))
        return together is not None and together.skill > self.grade.skill + th.TRAILING
