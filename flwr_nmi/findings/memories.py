"""What the findings carry from one round to the next."""

from dataclasses import dataclass, field

from flwr_nmi.findings.attendance import Attendance
from flwr_nmi.findings.behaviour.detector import BehaviourMemory
from flwr_nmi.findings.calibration import CalibrationMemory
from flwr_nmi.findings.checks.run import RunMemory
from flwr_nmi.findings.decline import Achievements
from flwr_nmi.findings.evaluations import EvaluationMemory
from flwr_nmi.findings.groups import GroupMemory
from flwr_nmi.findings.heterogeneity.finding import HeterogeneityMemory
from flwr_nmi.findings.quality import QualityMemory
from flwr_nmi.findings.restarts import ModelMarks


@dataclass(frozen=True)
class Memories:
    """Each finding's memory, under its key in the saved state.

    A memory is saved and restored by its type hints. One that a state lacks starts empty.
    """

    attendance: Attendance = field(default_factory=Attendance)
    behaviour: BehaviourMemory = field(default_factory=BehaviourMemory)
    quality: QualityMemory = field(default_factory=QualityMemory)
    achievements: Achievements = field(default_factory=Achievements)
    evaluations: EvaluationMemory = field(default_factory=EvaluationMemory)
    run_checks: RunMemory = field(default_factory=RunMemory)
    restarts: ModelMarks = field(default_factory=ModelMarks)
    calibration: CalibrationMemory = field(default_factory=CalibrationMemory)
    groups: GroupMemory = field(default_factory=GroupMemory)
    heterogeneity: HeterogeneityMemory = field(default_factory=HeterogeneityMemory)
