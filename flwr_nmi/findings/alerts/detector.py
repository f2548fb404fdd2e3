"""Watch how each client behaves: against its own past, its peers and the public labels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.findings.alerts.baselines import Baselines, ZScores
from flwr_nmi.findings.alerts.diagnosis import Diagnosis, diagnose
from flwr_nmi.findings.alerts.missing_classes import restores_classes, usual_prior
from flwr_nmi.findings.alerts.readings import NAMES, read
from flwr_nmi.findings.alerts.score import Alarm
from flwr_nmi.findings.alerts.shifts import Medians, observe_shift, surprise, typical
from flwr_nmi.findings.alerts.turns import TurnVerdict, allowance_for_noise, judge_turns
from flwr_nmi.findings.checks.replies import CHECKS, REPLIES
from flwr_nmi.findings.finding import Finding, Observed
from flwr_nmi.measuring.measurements import Measurements, Profiles
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.records.causes import symptom
from flwr_nmi.records.reports import AlertKind, Check, ClientScore, RoundReport, Status
from flwr_nmi.runtime.text import sentence, show_class, show_name
from flwr_nmi.tracker import Observation, Track, Tracker

_MOST_CHANGES = 2  # of labels, in one sentence


@dataclass(frozen=True)
class BehaviourMemory:
    """`accepted` clients stand apart for a harmless reason."""

    baselines: Baselines = field(default_factory=Baselines)
    diagnoses: Mapping[str, Diagnosis] = field(default_factory=dict)
    accepted: tuple[str, ...] = ()
    figures: Medians = field(default_factory=dict)
    reference: str | None = None
    prior: Floats | None = None
    rounds: int = 0


@dataclass(frozen=True)
class BehaviourDetector:
    """`sensitivity` divides every threshold. With `run_is_suspect`, nothing is confirmed."""

    tracker: Tracker
    sensitivity: float = 1.0
    class_names: Sequence[str] = ()
    run_is_suspect: bool = False

    def observe(
        self, past: BehaviourMemory, report: RoundReport, profiles: Profiles
    ) -> Observed[BehaviourMemory]:
        if not (clients := _comparable(report, past.reference)):
            return past, report, []
        suspects = {
            t.last.client
            for t in self.tracker.tracks
            if t.last.check == Check.BEHAVIOUR or (t.is_open and t.last.check in CHECKS)
        }
        readings = read(clients, profiles.clients, past.baselines.clients)
        z_scores = ZScores(past.baselines, readings, suspects)
        pairs = {name: own for name, own in profiles.pairs.items() if name in clients}
        strictness = self._strictness(len(clients), past.rounds)
        turns = judge_turns(z_scores, pairs, strictness, past.rounds) if self.sensitivity else {}
        observations, diagnoses = self._observe_clients(past, turns, profiles, report.round)
        memory = replace(
            self._learn(past, z_scores, observations, report.round),
            diagnoses=diagnoses,
            figures=typical(clients.values()),
            reference=report.reference if report.status is Status.OK else past.reference,
            prior=usual_prior(past.prior, profiles.prior, is_calm=not suspects),
        )
        if not self.sensitivity:
            return memory, report, self.tracker.dismissed((Check.BEHAVIOUR, Check.SHIFT))
        if len(clients.keys() - suspects) >= 2:
            observations.append(self._observe_shift(past, memory, z_scores, report.round))
        unjudged = _why_unjudged(memory, turns)
        report = replace(report, unjudged=unjudged, open_alerts=None if unjudged else 0)
        return memory, report, observations

    def _strictness(self, clients: int, rounds: int) -> float:
        turns = clients * max(rounds, th.USUAL_ROUNDS)
        allowance = 1 + th.STRICTER_BY * math.log(max(turns / th.USUAL_TURNS, 1))
        return allowance / (self.sensitivity or 1)

    def _observe_clients(
        self,
        past: BehaviourMemory,
        turns: Mapping[str, TurnVerdict],
        profiles: Profiles,
        number: int,
    ) -> tuple[list[Observation], dict[str, Diagnosis]]:
        """The highest level first."""
        tracks, observations = self.tracker.of_check(Check.BEHAVIOUR), []
        diagnoses = {name: past.diagnoses[name] for name in tracks if name in past.diagnoses}
        explained = {seen.client for seen in self.tracker.confirmed if seen.check in CHECKS}
        for name, turn in turns.items():
            if name in past.accepted:
                turn = replace(turn, outlier=None)
            is_mixed_up = turn.fails_the_labels and turn.labels and turn.labels.pair
            if turn.suspicion and not is_mixed_up and restores_classes(name, profiles, past.prior):
                harmless = replace(turn.suspicion, harm=0.0)
                turn = replace(turn, suspicion=harmless, outlier=None, labels=None)
                if name in diagnoses:
                    diagnoses[name] = replace(diagnoses[name], harm=0.0)
            track = tracks.get(name)
            step = _go_on if track and track.is_open else _begin
            seen, diagnosis = step(name, track, diagnoses.get(name), turn, number)
            if seen and diagnosis:
                diagnoses[name] = diagnosis
                since = track.since if track else number
                seen = _described(seen, diagnosis, turn, since, number, self.class_names)
                seen = replace(seen, confirmed=not (self.run_is_suspect or name in explained))
            observations += [seen] if seen else []
        return sorted(observations, key=lambda seen: -seen.level), diagnoses

    def _learn(
        self,
        past: BehaviourMemory,
        z_scores: ZScores,
        observations: Sequence[Observation],
        number: int,
    ) -> BehaviourMemory:
        """Add the round to the baselines of all who are not under suspicion after it."""
        names, before = z_scores.readings.names, self.tracker.of_check(Check.BEHAVIOUR)
        after = self.tracker.update(RoundReport(number, Status.OK), observations)[0].of_check(
            Check.BEHAVIOUR
        )
        normal = [seen.client or "" for seen in observations if seen.ending == "accepted"]
        ended = (name for name, track in before.items() if track.is_open and name not in after)
        renewed = {*normal, *(name for name in ended if _has_no_usable_past(before[name], number))}
        is_trusted = np.array([name not in after for name in names])
        baselines = z_scores.learned(
            past.rounds, is_trusted, np.array([name in renewed for name in names])
        )
        accepted = tuple(
            n for n in dict.fromkeys([*past.accepted, *normal]) if n in baselines.clients
        )
        return replace(past, baselines=baselines, accepted=accepted, rounds=past.rounds + 1)

    def _observe_shift(
        self, past: BehaviourMemory, memory: BehaviourMemory, z_scores: ZScores, number: int
    ) -> Observation:
        measured = compress(NAMES, np.isfinite(z_scores.common))
        rise = surprise({name: memory.baselines.common[name] for name in measured})
        strictness = allowance_for_noise(z_scores) / self.sensitivity
        track = self.tracker.get(None, Check.SHIFT)
        seen = observe_shift(track, number, rise, strictness, memory.figures, past.figures)
        return replace(seen, confirmed=not self.run_is_suspect)


Step = tuple[Observation | None, Diagnosis | None]  # a diagnosis only if something was found


def _begin(
    name: str, track: Track | None, before: Diagnosis | None, turn: TurnVerdict, number: int
) -> Step:
    raised = [a for a in (turn.changed, turn.outlier, turn.by_labels) if a and a.level > 1]
    if not raised or turn.suspicion is None:
        return Observation(name, Check.BEHAVIOUR) if track else None, None
    had_sound_turns = raised[0] is turn.by_labels and turn.earlier_turns >= th.SOUND_TURNS
    has_changed = raised[0] is turn.changed or had_sound_turns
    kind = AlertKind.CLIENT_CHANGED if has_changed else AlertKind.CLIENT_OUTLIER
    diagnosis = replace(diagnose(before, turn.suspicion), by_labels=turn.fails_the_labels)
    seen = Observation(name, Check.BEHAVIOUR, max(alarm.level for alarm in raised), kind)
    seen = replace(seen, cause=diagnosis.cause, turns_to_open=min(a.turns_to_open for a in raised))
    return seen, replace(diagnosis, harm=1.0) if diagnosis.by_labels else diagnosis


def _go_on(
    name: str, track: Track | None, before: Diagnosis | None, turn: TurnVerdict, number: int
) -> Step:
    """A further suspect turn may show the cause, or that the client does no harm."""
    assert track
    by_labels, told = bool(before and before.by_labels), track.last.cause
    if (alarm := _alarm_of_today(track, by_labels, turn, number)) is None:
        return None, None
    if alarm.level < th.CALM or turn.suspicion is None:
        is_unmended = by_labels and turn.labels is not None and not turn.labels.is_mended
        is_calm = alarm.level < th.CALM and not is_unmended
        return Observation(name, Check.BEHAVIOUR) if is_calm else None, None
    is_far_worse = alarm.alerts_at_once and alarm.level > th.ESCALATION * max(track.last.level, 1)
    if is_far_worse and not track.last.is_harmful:  # a mild change must not hide a fault
        return _begin(name, None, None, turn, number)
    diagnosis = diagnose(before, turn.suspicion)
    diagnosis = replace(diagnosis, by_labels=by_labels or turn.fails_the_labels)
    cause = diagnosis.cause or told
    is_cleared = turn.labels is not None and turn.labels.is_good and not diagnosis.is_harmful
    if diagnosis.by_labels:
        diagnosis = replace(diagnosis, harm=1.0) if turn.labels else diagnosis
        # A cause that the labels have shown stands, and no harmless one can explain them.
        if (by_labels and told) or (cause and not cause.is_harmful):
            cause = told
    elif (diagnosis.is_benign or is_cleared) and diagnosis.turns >= th.TURNS_TO_BE_NORMAL:
        return Observation(name, Check.BEHAVIOUR, ending="accepted"), None
    return Observation(name, Check.BEHAVIOUR, alarm.level, track.last.kind, cause=cause), diagnosis


def _has_no_usable_past(track: Track, number: int) -> bool:
    """Ignore the baseline if it may include the fault, or has been frozen for too long."""
    return track.last.kind is AlertKind.CLIENT_OUTLIER or number - track.since >= th.STALE_ROUNDS


def _alarm_of_today(track: Track, by_labels: bool, turn: TurnVerdict, number: int) -> Alarm | None:
    """A client is set against its own past only while that is fresh, and was sound."""
    if by_labels and turn.labels:
        return turn.labels.alarm
    alarm = turn.changed or turn.outlier
    if turn.outlier and track.last.kind is AlertKind.CLIENT_OUTLIER:
        alarm = turn.outlier
    elif turn.outlier and turn.changed and _has_no_usable_past(track, number):
        # It must still stand apart from its peers, by as much as a change needs.
        level = turn.outlier.level * th.AGAINST_ITS_PEERS[0] / th.AGAINST_ITS_PAST[0]
        alarm = replace(turn.outlier, level=min(level, turn.changed.level))
    return max(filter(None, (alarm, turn.by_labels)), key=lambda each: each.level, default=None)


def _described(
    seen: Observation,
    diagnosis: Diagnosis,
    turn: TurnVerdict,
    since: int,
    number: int,
    class_names: Sequence[str],
) -> Observation:
    """What seems wrong, and then the measurement of round `number` that shows it."""
    classes = diagnosis.classes if seen.cause is diagnosis.cause else ()
    what = _relabelling(classes, class_names) if classes else symptom(seen.cause)
    if seen.cause is None and diagnosis.by_labels:
        what = "its labels or its inputs seem to be wrong"
    how = (
        "changed in"
        if seen.kind is AlertKind.CLIENT_CHANGED
        else "stands apart from its peers since"
    )
    message = f"{show_name(seen.client or '')} {how} round {since}: {what}."
    if evidence := turn.strongest.evidence if turn.strongest else ():
        first, labels = evidence[0], turn.labels
        figure = f"the {first.name} is {first.value:z.3g}, where {first.expected:g} is usual"
        if labels and evidence is labels.alarm.evidence:
            pair = " from ".join(show_class(label, class_names) for label in labels.pair or ())
            told = f"{pair or 'its own classes apart'} with an AUC of {first.value:.2f}"
            figure = f"its model tells {told}, where a sound one reaches {first.expected:.2f}"
        message += " " + sentence(figure if number == since else f"in round {number}, {figure}")
    return replace(
        seen, message=message, evidence=evidence, classes=classes, is_harmful=diagnosis.is_harmful
    )


def _relabelling(pairs: Sequence[tuple[int, int]], class_names: Sequence[str]) -> str:
    changes = []
    for place, (old, new) in enumerate(pairs):
        first, second = show_class(old, class_names), show_class(new, class_names)
        if (new, old) not in pairs:
            changes.append(f"label {first} as {second}")
        elif (new, old) not in pairs[:place]:
            changes.append(f"swap {first} and {second}")
    more = ", among others" if len(changes) > _MOST_CHANGES else ""
    return f"it seems to {', and to '.join(changes[:_MOST_CHANGES])}{more}"


def _why_unjudged(memory: BehaviourMemory, turns: Mapping[str, TurnVerdict]) -> str | None:
    if memory.rounds < th.FIRST_VERDICT:
        return f"it takes {th.FIRST_VERDICT} scored rounds to judge the clients"
    if len(turns) == 1 and len(memory.baselines.clients.names) == 1:
        return "one client alone has nobody to be compared with"
    if not any(turn.changed or turn.outlier or turn.labels for turn in turns.values()):
        return "no client had a past, or enough peers, to be compared with"
    return None


def _comparable(report: RoundReport, usual_reference: str | None) -> dict[str, ClientScore]:
    """The measured clients, less any signal against another reference than the usual one."""
    is_usual = usual_reference in (None, report.reference)
    apart = report.scored_apart if is_usual else report.clients
    unknown: dict[str, Any] = {signal.name: None for signal in SIGNALS if not signal.from_start}
    return {
        name: replace(score, **unknown) if name in apart else score
        for name, score in report.clients.items()
        if score.is_measured
    }


def _find(
    memory: BehaviourMemory, now: Measurements, report: RoundReport
) -> Observed[BehaviourMemory]:
    is_suspect = bool(now.tracker.root_causes or REPLIES.memory_in(now.memories).common)
    detector = BehaviourDetector(
        now.tracker, now.settings.sensitivity, now.settings.class_names, is_suspect
    )
    return detector.observe(memory, report, now.profiles)


BEHAVIOUR = Finding(
    "behaviour",
    "watch the clients",
    BehaviourMemory,
    _find,
    before_aggregation=True,
    decides_health=True,
)
