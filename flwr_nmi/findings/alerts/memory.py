"""What the alerts carry from round to round."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from flwr_nmi.findings.alerts.attendance import Attendance
from flwr_nmi.findings.alerts.baselines import Baselines
from flwr_nmi.findings.alerts.episodes import Episode
from flwr_nmi.findings.alerts.sentences import Figures
from flwr_nmi.findings.alerts.shifts import ShiftMemory
from flwr_nmi.metrics.arrays import Floats


@dataclass(frozen=True)
class AlertMemory:
    """`accepted` clients stand apart for a harmless reason. `broken` ones last sent no model."""

    baselines: Baselines = field(default_factory=Baselines)
    attendance: Attendance = field(default_factory=Attendance)
    episodes: Mapping[str, Episode] = field(default_factory=dict)
    accepted: tuple[str, ...] = ()
    broken: tuple[str, ...] = ()
    shift: ShiftMemory = field(default_factory=ShiftMemory)
    figures: Figures = field(default_factory=dict)
    reference: str | None = None
    prior: Floats | None = None
    rounds: int = 0

    @property
    def open(self) -> dict[str, Episode]:
        """By client, the earliest first."""
        found = ((name, episode) for name, episode in self.episodes.items() if episode.is_open)
        return dict(sorted(found, key=lambda item: item[1].since))

    @property
    def suspects(self) -> set[str]:
        """The clients with an open alert that may be a real fault."""
        return {name for name, episode in self.open.items() if not episode.diagnosis.is_benign}

    @property
    def harmful(self) -> dict[str, float]:
        """The clients with an open alert whose updates seem to do harm, and each one's level."""
        unexplained = ((name, e) for name, e in self.open.items() if not e.is_explained)
        return {name: e.level for name, e in unexplained if e.diagnosis.is_harmful}
