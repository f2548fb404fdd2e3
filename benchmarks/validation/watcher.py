"""The findings on the clients' behaviour, for rounds that come from no live model."""

from dataclasses import dataclass, field

from flwr_nmi import RoundReport
from flwr_nmi.findings.behaviour.detector import BehaviourDetector, BehaviourMemory
from flwr_nmi.findings.failures import Attendance, take_attendance
from flwr_nmi.measuring.measurements import Profiles
from flwr_nmi.records.verdict import RunTotals, with_verdict
from flwr_nmi.tracker import Observation, Tracker


@dataclass
class Watcher:
    """Its parts are never changed in place, so a shallow copy is a checkpoint."""

    sensitivity: float = 1.0
    tracker: Tracker = field(default_factory=Tracker)
    attendance: Attendance = field(default_factory=Attendance)
    behaviour: BehaviourMemory = field(default_factory=BehaviourMemory)
    totals: RunTotals = field(default_factory=RunTotals)

    def review(self, report: RoundReport, profiles: Profiles | None = None) -> RoundReport:
        self.attendance, report, departures = take_attendance(self.attendance, self.tracker, report)
        report = self.note(report, departures)
        detector = BehaviourDetector(self.tracker, self.sensitivity)
        self.behaviour, report, found = detector.observe(
            self.behaviour, report, profiles or Profiles()
        )
        self.totals = self.totals.after(report)
        return self.note(report, found)

    def note(self, report: RoundReport, observations: list[Observation]) -> RoundReport:
        self.tracker, report = self.tracker.update(report, observations)
        return with_verdict(report, self.totals, alerts_on=self.sensitivity > 0)
