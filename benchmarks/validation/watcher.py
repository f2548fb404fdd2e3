"""The findings on the clients' behaviour, for rounds that come from no live model."""

from dataclasses import dataclass, field, replace

from flwr_nmi import RoundReport
from flwr_nmi.findings.attendance import Attendance, observe_departures
from flwr_nmi.findings.behaviour.circumstances import Circumstances
from flwr_nmi.findings.behaviour.detector import BehaviourMemory, judge_behaviour
from flwr_nmi.measuring.measurements import Profiles
from flwr_nmi.records.verdict import RunTotals, with_verdict
from flwr_nmi.rounds.assembly import with_news
from flwr_nmi.tracker import Tracker


@dataclass
class Watcher:
    sensitivity: float = 1.0
    tracker: Tracker = field(default_factory=Tracker)
    attendance: Attendance = field(default_factory=Attendance)
    behaviour: BehaviourMemory = field(default_factory=BehaviourMemory)
    totals: RunTotals = field(default_factory=RunTotals)

    def review(self, scores: RoundReport, profiles: Profiles | None = None) -> RoundReport:
        self.attendance = self.attendance.after(scores.clients)
        departures = observe_departures(self.attendance, self.tracker)
        tracker, first_news = self.tracker.update(scores.round, departures)
        found = judge_behaviour(
            self.behaviour, scores, profiles or Profiles(), tracker, Circumstances(self.sensitivity)
        )
        self.behaviour = found.memory
        self.tracker, news = tracker.update(scores.round, found.observations)
        report = replace(scores, unjudged=found.unjudged)
        report = with_news(report, self.tracker, first_news + news, found.has_judged)
        self.totals = self.totals.after(report)
        return with_verdict(report, self.totals, alerts_on=self.sensitivity > 0)
