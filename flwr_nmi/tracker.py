"""The one way in which trouble opens and closes: detectors observe, and the tracker remembers.

Only a check that ran and found nothing closes its problem, unless the client has left. A check
that could not be made gives no observation, so a restart, a broken model or another problem
closes nothing.
"""

from collections.abc import Container, Iterable, Mapping, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from flwr_nmi.records.causes import Cause
from flwr_nmi.records.problems import Alert, AlertKind, Check, Evidence, Problem
from flwr_nmi.records.ranges import LARGEST
from flwr_nmi.records.statuses import Status
from flwr_nmi.records.verdict import by_urgency
from flwr_nmi.runtime.text import show_name

SOUND_TURNS = 2  # before a client's fault, for it to be called a change
CERTAIN = LARGEST  # the level of a plain fact, which has no threshold

TURNS_TO_CLOSE = 2  # in a row with nothing found; one is enough for what showed only once
# A problem closes only below this fraction of its threshold, so a borderline case cannot flicker.
CLOSE_BELOW_FRACTION = 0.8

Ending = Literal["recovered", "departed", "accepted"]


@dataclass(frozen=True)
class Observation:
    """What one check saw of one client, or of the run, in one round. By default that is nothing.

    From `kind` to `status`, its fields are those of the `Problem` that it opens. `ending` says why
    nothing was found: a departure, or a change that is accepted as normal, closes that at once.
    """

    client: str | None
    check: str
    level: float = 0.0  # the measurement over its threshold: above 1, something was found
    kind: AlertKind = AlertKind.RUN_FAULT
    message: str = ""
    evidence: tuple[Evidence, ...] = ()
    cause: Cause | None = None
    classes: tuple[tuple[int, int], ...] = ()
    status: Status | None = None
    confirmed: bool = True  # false for a suspicion, as when another problem may explain it
    is_retraction: bool = False  # what confirmed the problem has turned out to prove nothing
    is_harmful: bool = False  # the client's reply spoils the average
    turns_to_open: int = 1  # observations in a row
    turns_to_close: int | None = None
    ending: Ending = "recovered"


_FIELDS_OF_A_PROBLEM = Problem.__dataclass_fields__.keys() & Observation.__dataclass_fields__.keys()


@dataclass(frozen=True)
class Track:
    """What a check last found, which is a problem once it `is_open`.

    It was found `turns` times, and the last `calm_turns` checks have not found it.
    """

    last: Observation
    since: int
    as_of: int
    turns: int = 1
    calm_turns: int = 0
    is_open: bool = True

    @property
    def is_confirmed(self) -> bool:
        return self.is_open and self.last.confirmed

    @property
    def problem(self) -> Problem:
        shared = {name: getattr(self.last, name) for name in _FIELDS_OF_A_PROBLEM}
        return Problem(since=self.since, as_of=self.as_of, **shared)

    @classmethod
    def of(cls, problem: Problem, is_harmful: bool = False) -> "Track":
        """Open a track for a problem that is known from a log alone."""
        shared = {name: getattr(problem, name) for name in _FIELDS_OF_A_PROBLEM}
        last = Observation(level=CERTAIN, is_harmful=is_harmful, **shared)
        return cls(last, problem.since, problem.as_of, turns=TURNS_TO_CLOSE)


@dataclass(frozen=True)
class News:
    """The alerts that were raised, and the clients whose confirmed problem has closed."""

    alerts: tuple[Alert, ...] = ()
    recovered: tuple[str, ...] = ()
    departed: tuple[str, ...] = ()

    def __add__(self, later: "News") -> "News":
        return News(
            self.alerts + later.alerts,
            self.recovered + later.recovered,
            self.departed + later.departed,
        )


@dataclass(frozen=True)
class Tracker:
    """All that is open, and what has been found too seldom to be open yet.

    It never changes, so what the findings ask once for each client is worked out once and cached.
    """

    tracks: tuple[Track, ...] = ()

    def get(self, client: str | None, check: str) -> Track | None:
        return self._by_key.get((client, check))

    def since(self, client: str | None, check: str, number: int) -> int:
        """Return the round in which a finding of round `number` began."""
        return track.since if (track := self.get(client, check)) else number

    def drift_observation(
        self, client: str, check: str, number: int, has_changed: bool, text: str
    ) -> Observation:
        """Return an observation that a client's updates differ, as `text` describes.

        If the check has found that before, the observation keeps the kind and the round that it
        began with.
        """
        kind = AlertKind.CLIENT_CHANGED if has_changed else AlertKind.CLIENT_OUTLIER
        if track := self.get(client, check):
            kind = track.last.kind
            number = track.since
        how = "changed in" if kind is AlertKind.CLIENT_CHANGED else "has stood apart since"
        message = f"{show_name(client)} {how} round {number}: {text}"
        return Observation(client, check, CERTAIN, kind, message)

    def of_check(self, check: str) -> dict[str, Track]:
        """Return the tracks of this check, by client."""
        return {
            client: track
            for (client, own_check), track in self._by_key.items()
            if own_check == check and client is not None
        }

    def nothing_found(self, check: str, clients: Container[str]) -> list[Observation]:
        """Clear those of `clients` that the check has found something of before."""
        return [Observation(name, check) for name in self.of_check(check) if name in clients]

    def dismissed(self, checks: Container[str]) -> list[Observation]:
        """Return what closes all that these checks have found, for when the user turns them off."""
        found = (track.last for track in self.tracks if track.last.check in checks)
        return [Observation(seen.client, seen.check, ending="accepted") for seen in found]

    @cached_property
    def confirmed(self) -> tuple[Observation, ...]:
        return tuple(track.last for track in self.tracks if track.is_confirmed)

    @cached_property
    def harmful(self) -> Mapping[str, float]:
        """The clients that quarantine may leave out, each with its highest level."""
        found = sorted(self.confirmed, key=lambda seen: seen.level)
        return {
            seen.client: seen.level for seen in found if seen.client is not None and seen.is_harmful
        }

    @cached_property
    def root_causes(self) -> Set[Cause]:
        """The run's faults that distort every client's training, and so may explain any of it."""
        return self.early_signs & {seen.cause for seen in self.confirmed if seen.client is None}

    @cached_property
    def early_signs(self) -> Set[Cause]:
        """The `root_causes`, and those that have yet to show often enough to be open."""
        found = (track.last for track in self.tracks if track.last.confirmed)
        causes = {seen.cause for seen in found if seen.client is None and seen.cause}
        return causes - {Cause.IDENTICAL_REPLIES}

    @cached_property
    def problems(self) -> tuple[Problem, ...]:
        """All that is open, the most pressing first."""
        return by_urgency(track.problem for track in self.tracks if track.is_open)

    @property
    def run_faults(self) -> list[Cause]:
        """The causes of the run's confirmed faults, the most pressing first."""
        of_the_run = (problem for problem in self.problems if problem.client is None)
        return [problem.cause for problem in of_the_run if problem.confirmed and problem.cause]

    @cached_property
    def drifting(self) -> Set[str]:
        """The clients whose updates are confirmed to differ, from their past or their peers'."""
        return {seen.client or "" for seen in self.confirmed if seen.kind.is_of_drift}

    @property
    def is_damaged(self) -> bool:
        return self.get(None, Check.DAMAGE) is not None

    def update(
        self, number: int, observations: Iterable[Observation], tells_causes: bool = True
    ) -> tuple["Tracker", News]:
        """Return the tracker after what was observed in round `number`, and what is new.

        A problem raises an alert when it is confirmed and, with `tells_causes`, when its cause
        changes.
        """
        tracks = dict(self._by_key)
        alerts = []
        recovered = []
        departed = []
        for seen in observations:
            key = seen.client, seen.check
            before = tracks.get(key)
            alerted = before.last if before and before.is_confirmed else None
            if after := follow(before, seen, number):
                tracks[key] = after
                is_new_cause = tells_causes and alerted and seen.cause not in (None, alerted.cause)
                if after.is_confirmed and (not alerted or is_new_cause):
                    alerts.append(after.problem.alert)
                continue
            tracks.pop(key, None)
            if alerted is None or alerted.client is None:
                continue
            if seen.ending == "departed":
                departed.append(alerted.client)
            elif seen.ending == "recovered" and alerted.kind.is_of_drift:
                recovered.append(alerted.client)
        news = News(tuple(alerts), tuple(recovered), tuple(departed))
        return Tracker(tuple(tracks.values())), news

    @cached_property
    def _by_key(self) -> dict[tuple[str | None, str], Track]:
        return {(track.last.client, track.last.check): track for track in self.tracks}


def follow(before: Track | None, seen: Observation, number: int) -> Track | None:
    """Return a track after what was seen in round `number`, or `None` if nothing is left of it."""
    if before and before.is_open:
        return _follow_open_problem(before, seen, number)
    if seen.level <= 1:
        return None
    since = before.since if before else number
    turns = before.turns + 1 if before else 1
    return Track(seen, since, number, turns, is_open=turns >= seen.turns_to_open)


def _follow_open_problem(before: Track, seen: Observation, number: int) -> Track | None:
    """Close a problem or carry it on. Once confirmed, it stays so unless it is retracted."""
    if seen.level < CLOSE_BELOW_FRACTION:
        calm_turns = before.calm_turns + 1
        needed = before.last.turns_to_close or min(TURNS_TO_CLOSE, before.turns)
        if seen.ending != "recovered" or calm_turns >= needed:
            return None
        return replace(before, calm_turns=calm_turns)
    stays_confirmed = before.last.confirmed and not seen.is_retraction
    confirmed = stays_confirmed or (seen.confirmed and seen.level > 1)
    return Track(replace(seen, confirmed=confirmed), before.since, number, before.turns + 1)
