"""A log once it is read: its header, its rounds and the run's health as of now."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flwr_nmi.records.bands import THRESHOLDS, check_thresholds
from flwr_nmi.records.reports import RoundReport, read_time
from flwr_nmi.records.statuses import Health, RunState


@dataclass
class Log:
    """A log as read so far. `torn_line` is the number of an unfinished last line.

    `has_a_writer` is `None` where that is unknown, and for a format whose writers did not always
    record an end.
    """

    path: Path
    header: dict[str, Any]
    rounds: list[RoundReport] = field(default_factory=list)
    torn_line: int | None = None
    has_a_writer: bool | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.header["settings"])

    @property
    def tags(self) -> dict[str, Any]:
        """The run's tags, with its strategy's name unless it has a tag "strategy" itself."""
        name = _mapping_at(self.header, "strategy").get("name")
        return ({"strategy": name} if name else {}) | _mapping_at(self.header, "tags")

    @property
    def strategy_options(self) -> dict[str, Any]:
        return _mapping_at(_mapping_at(self.header, "strategy"), "options")

    @property
    def thresholds(self) -> Sequence[float]:
        return check_thresholds(self.settings.get("thresholds", THRESHOLDS))

    @property
    def class_names(self) -> list[str]:
        names = self.settings.get("class_names")
        return [str(name) for name in names] if isinstance(names, list) else []

    @property
    def reference(self) -> str | None:
        """What the clients were really compared with: `nmi_mod` overrides the setting."""
        used = (report.reference for report in reversed(self.rounds) if report.reference)
        return next(used, self.settings.get("reference"))

    @property
    def age_seconds(self) -> float:
        """The time since the last round or, if that has no time, since the file last changed."""
        logged = read_time(self.rounds[-1].time) if self.rounds else None
        return time.time() - (logged.timestamp() if logged else self.path.stat().st_mtime)

    def health(self, max_age: float | None = None) -> tuple[Health, str]:
        """Return the last round's verdict and its reason, unless the run has stopped unseen.

        An unfinished run has stopped if its process is gone, or its last round is over `max_age`
        seconds old.
        """
        health = Health.CANNOT_TELL
        reason = "No round has finished yet"
        if self.rounds:
            health = self.rounds[-1].health or Health.CANNOT_TELL
            reason = self.rounds[-1].health_reason or "the log gives no reason"
        for sign in self._signs_of_a_stop(max_age):
            reason = f"{sign}; {reason}" if health is Health.NEEDS_ATTENTION else sign
            health = Health.NEEDS_ATTENTION
        return health, reason

    def _signs_of_a_stop(self, max_age: float | None) -> Iterator[str]:
        end = self.rounds[-1].end if self.rounds else None
        if self.rounds and end is None and self.has_a_writer is False:
            number = self.rounds[-1].round
            yield f"the run's process is gone, and recorded no end after round {number}"
        has_finished = end is not None and end.state is RunState.FINISHED
        if max_age is not None and not has_finished and (age := self.age_seconds) > max_age:
            yield f"the run has not finished, and has logged no round for {age:,.0f} s"

    @property
    def warning(self) -> str | None:
        if self.torn_line is None:
            return None
        return f"line {self.torn_line} of {self.path} is unfinished (a live or killed run): skipped"


def _mapping_at(header: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := header.get(key), dict) else {}
