"""Suspect a client that behaves unusually, and confirm that only on evidence of harm."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.findings.behaviour.alarms import (
    BY_ANSWERS,
    BY_LABELS,
    BY_LOSS,
    Alarm,
    HarmTest,
    by_common_level,
    by_labels,
    by_score,
    own_losses,
    plain_faults,
)
from flwr_nmi.findings.behaviour.baselines import Baselines, ZScores, read
from flwr_nmi.findings.checks.replies import CHECKS, REPLIES
from flwr_nmi.findings.checks.run import RUN_CHECKS
from flwr_nmi.findings.finding import Finding, Observed
from flwr_nmi.measuring.measurements import Measurements, Profiles
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.reports import AlertKind, Check, ClientScore, RoundReport, Status
from flwr_nmi.runtime.text import sentence, show_class
from flwr_nmi.tracker import Observation, Track, Tracker, follow

_NOTHING = Alarm(0.0)


@dataclass(frozen=True)
class BehaviourMemory:
    """`accepted` clients stand apart, and do no harm. `prior` is the model's usual prediction."""

    baselines: Baselines = field(default_factory=Baselines)
    accepted: tuple[str, ...] = ()
    reference: str | None = None
    prior: Floats | None = None
    rounds: int = 0


@dataclass(frozen=True)
class Turn:
    """All that one round shows of a client. A part is `None` if it could not be measured.

    A model near chance proves nothing by itself, nor does harm to classes that the model lacks.
    """

    plain: Alarm | None
    labels: Alarm | None
    changed: Alarm | None
    outlier: Alarm | None
    harm: Alarm | None
    own_loss: Alarm | None
    has_a_past: bool
    teaches_a_class: bool
    model_is_near_chance: bool

    @property
    def fails_the_labels(self) -> bool:
        return (self.labels or _NOTHING).level > th.CALM

    @property
    def proof(self) -> Alarm | None:
        """What confirms a suspicion. Strong grounds are evidence too, so they need less harm."""
        if self.model_is_near_chance and not self.fails_the_labels:
            return None
        if self.plain or self.teaches_a_class:
            return self.plain
        is_strong = (self.labels or _NOTHING).level > 1 or (self.changed or _NOTHING).at_once
        needed = th.LESS_HARM if is_strong else 1
        found = (self.harm, needed), (self.own_loss, 1)
        return next((alarm for alarm, limit in found if alarm and alarm.level > limit), None)

    def harm_is_under(self, level: float) -> bool:
        is_low = self.harm is not None and self.harm.level < level
        return is_low and not (self.proof or self.fails_the_labels)


@dataclass(frozen=True)
class BehaviourDetector:
    """`sensitivity` divides every threshold. With `run_is_suspect`, nothing is confirmed."""

    tracker: Tracker
    sensitivity: float = 1.0
    test: HarmTest = BY_LABELS
    class_names: Sequence[str] = ()
    run_is_suspect: bool = False
    model_is_near_chance: bool = False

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
        turns = self._turns(past, z_scores, report, profiles) if self.sensitivity else {}
        explained = {seen.client for seen in self.tracker.confirmed if seen.check in CHECKS}
        found = (self._observe(n, turn, report.round, n in explained) for n, turn in turns.items())
        observations = sorted(filter(None, found), key=lambda seen: -seen.level)
        memory = replace(
            self._learn(past, z_scores, observations, report.round),
            reference=report.reference if report.status is Status.OK else past.reference,
            prior=_usual_prior(past.prior, profiles.prior, is_calm=not suspects),
        )
        if not self.sensitivity:
            return memory, report, self.tracker.dismissed((Check.BEHAVIOUR, Check.SHIFT))
        if len(clients.keys() - suspects) >= 2:
            observations.append(self._observe_shift(memory, z_scores, report))
        unjudged = _why_unjudged(memory, turns)
        report = replace(report, unjudged=unjudged, open_alerts=None if unjudged else 0)
        return memory, report, observations

    def _turns(
        self, past: BehaviourMemory, z_scores: ZScores, report: RoundReport, profiles: Profiles
    ) -> dict[str, Turn]:
        readings, names = z_scores.readings, z_scores.readings.names
        count = len(names) * max(past.rounds, th.USUAL_ROUNDS)
        strictness = 1 + th.STRICTER_BY * math.log(max(count / th.USUAL_TURNS, 1))
        strictness /= self.sensitivity
        sizes = dict(zip(names, np.exp(readings.log_sizes), strict=True))
        labels = by_labels(
            {n: profiles.pairs[n] for n in names if n in profiles.pairs}, sizes, strictness
        )
        strictness *= th.EARLY_STRICTNESS if past.rounds < th.EARLY_ROUNDS else 1
        strictness *= _allowance_for_noise(z_scores)
        changed = by_score(z_scores, True, strictness, past.accepted)
        outliers = by_score(z_scores, False, strictness, past.accepted)
        if not past.rounds:  # the usual spread between clients is not yet known
            outliers = {name: replace(alarm, at_once=False) for name, alarm in outliers.items()}
        # A classifier's loss says little: it goes by how many classes a client holds, and which.
        plain, losses = plain_faults(z_scores), own_losses(report) if self.test is BY_LOSS else {}
        harm, turns = self.test.judge(report.clients), {}
        for name, earlier in zip(names, z_scores.turns.max(axis=1), strict=True):
            # With two classes, labels that are the wrong way round look like teaching the rarer.
            is_flipped = readings.classes == 2 and labels.get(name, _NOTHING).level > th.CALM
            turn = Turn(
                plain=plain.get(name),
                labels=labels.get(name),
                changed=changed.get(name),
                outlier=outliers.get(name),
                harm=harm.get(name),
                own_loss=losses.get(name),
                has_a_past=earlier >= th.SOUND_TURNS,
                teaches_a_class=not is_flipped and _teaches_a_class(name, profiles, past.prior),
                model_is_near_chance=self.model_is_near_chance,
            )
            is_accepted = name in past.accepted and turn.outlier and not turn.proof
            turns[name] = replace(turn, outlier=_NOTHING) if is_accepted else turn
        return turns

    def _observe(
        self, name: str, turn: Turn, number: int, is_explained: bool
    ) -> Observation | None:
        track = self.tracker.get(name, Check.BEHAVIOUR)
        is_open, is_confirmed = bool(track and track.is_open), bool(track and track.is_confirmed)
        counts_harm = self.test.stands_alone or is_confirmed
        scores = [turn.changed, turn.outlier]
        if track and is_open:
            scores = [_score_while_open(track, turn, number)]
        measured = [turn.plain, turn.labels, *scores, turn.harm if counts_harm else None]
        if not (found := list(filter(None, measured))):
            return None
        alarm = max(found, key=lambda a: (a.level > 1, a is turn.plain, a.at_once, a.level))
        if is_confirmed and turn.harm_is_under(1 if turn.teaches_a_class else -th.SLIGHT_HARM):
            return Observation(name, Check.BEHAVIOUR)
        if alarm.level <= (th.CALM if is_open else 1):
            return Observation(name, Check.BEHAVIOUR) if track else None
        is_due = track and not is_confirmed and track.turns >= th.TURNS_TO_LAPSE
        if is_due and turn.harm_is_under(th.SLIGHT_HARM):
            return Observation(name, Check.BEHAVIOUR, ending="accepted")
        has_changed = (turn.changed or _NOTHING).level > 1
        has_changed |= turn.has_a_past and alarm is not turn.outlier
        confirmed = bool(turn.proof) and not (self.run_is_suspect or is_explained)
        # A cause is named only of a confirmed problem, and then stays.
        is_confirmed |= confirmed
        causes = (turn.plain, turn.labels) if is_confirmed else ()
        explanation = next((each for each in causes if each and each.cause), None)
        latest = explanation or (track.last if track else _NOTHING)
        text = self._describe(turn, alarm, latest.classes, is_confirmed)
        evidence = (*(turn.proof or alarm).evidence, *(explanation or alarm).evidence)
        return replace(
            self.tracker.of_drift(name, Check.BEHAVIOUR, number, has_changed, text),
            level=alarm.level,
            evidence=tuple(dict.fromkeys(evidence)),
            cause=latest.cause,
            classes=latest.classes,
            confirmed=confirmed,
            is_harmful=is_confirmed and latest.cause is not Cause.STALLED,
            turns_to_open=1 if alarm.at_once else 2,
        )

    def _describe(
        self, turn: Turn, alarm: Alarm, swapped: Sequence[tuple[int, int]], is_confirmed: bool
    ) -> str:
        text = f"{(turn.proof or alarm).text}."
        if swapped:
            pair = " and ".join(show_class(label, self.class_names) for label in swapped[0])
            return f"{text} Its model mixes up {pair}, as if their labels were swapped."
        return text if is_confirmed or turn.proof else f"{text} {_no_harm(turn.harm is not None)}"

    def _learn(
        self,
        past: BehaviourMemory,
        z_scores: ZScores,
        observations: Sequence[Observation],
        number: int,
    ) -> BehaviourMemory:
        """Add the round to the baselines of all who are not under suspicion after it."""
        names, before = z_scores.readings.names, self.tracker.of_check(Check.BEHAVIOUR)
        after: dict[str | None, Track | None] = dict(before.items())
        after |= {s.client: follow(after.get(s.client), s, number) for s in observations}
        normal = [seen.client or "" for seen in observations if seen.ending == "accepted"]
        ended = (name for name, track in before.items() if track.is_open and not after[name])
        renewed = {*normal, *(name for name in ended if _has_no_usable_past(before[name], number))}
        is_trusted = np.array([not after.get(name) for name in names])
        baselines = z_scores.learned(
            past.rounds, is_trusted, np.array([n in renewed for n in names])
        )
        accepted = (n for n in dict.fromkeys([*past.accepted, *normal]) if n in baselines.clients)
        return replace(past, baselines=baselines, accepted=tuple(accepted), rounds=past.rounds + 1)

    def _observe_shift(
        self, memory: BehaviourMemory, z_scores: ZScores, report: RoundReport
    ) -> Observation:
        strictness = _allowance_for_noise(z_scores) / self.sensitivity
        alarm = by_common_level(memory.baselines.common, z_scores, strictness)
        track = self.tracker.get(None, Check.SHIFT)
        if alarm.level <= 1 or (track and track.is_open):  # the new level needs time to settle
            return Observation(None, Check.SHIFT)
        harms = [score.harm for score in report.clients.values() if score.harm is not None]
        is_harmful = median(harms or [0]) > self.test.limit
        what = (
            "Their training now works against the model." if is_harmful else _no_harm(bool(harms))
        )
        since = track.since if track else report.round
        return Observation(
            None,
            Check.SHIFT,
            alarm.level,
            AlertKind.FEDERATION_SHIFTED,
            f"{sentence(f'{alarm.text} in round {since}')} {what}",
            alarm.evidence,
            confirmed=is_harmful and not self.run_is_suspect,
            turns_to_open=1 if alarm.at_once else 2,
            turns_to_close=th.SHIFT_ROUNDS if is_harmful else th.TURNS_TO_CLOSE,
        )


def _no_harm(is_measured: bool) -> str:
    return "No harm is proven so far." if is_measured else "Harm cannot be measured here."


def _allowance_for_noise(z_scores: ZScores) -> float:
    """With two classes there is one logit, whose readings swing widely among a few clients."""
    readings = z_scores.readings
    is_noisy = readings.classes == 2 and len(readings.names) <= th.FEW_CLIENTS
    return th.TWO_CLASSES_STRICTNESS if is_noisy else 1.0


def _has_no_usable_past(track: Track, number: int) -> bool:
    """Ignore the baseline if it may include the fault, or has been frozen for too long."""
    return track.last.kind is AlertKind.CLIENT_OUTLIER or number - track.since >= th.STALE_ROUNDS


def _score_while_open(track: Track, turn: Turn, number: int) -> Alarm | None:
    """Without a usable past, it must stand apart from its peers, by as much as a change needs."""
    if turn.outlier and _has_no_usable_past(track, number):
        factor = th.AGAINST_ITS_PEERS[0] / th.AGAINST_ITS_PAST[0] if track.is_confirmed else 1
        return replace(turn.outlier, level=turn.outlier.level * factor)
    return turn.changed or turn.outlier


def _usual_prior(before: Floats | None, now: Floats | None, is_calm: bool) -> Floats | None:
    """The model's mean prediction, over the last rounds in which no client was suspect."""
    if before is None or now is None:
        return now if before is None else before
    return before + (now - before) / th.PRIOR_ROUNDS if is_calm else before


def _teaches_a_class(name: str, profiles: Profiles, usual: Floats | None) -> bool:
    """Whether most of what a client moves goes to classes that the model has lost or lacks.

    While a class's only holder is left out, the model forgets that class. So the client deviates
    more and more, even once it is repaired.
    """
    profile, prior = profiles.clients.get(name), profiles.prior
    if profile is None or prior is None or usual is None:
        return False
    gained = np.maximum(profile.share_change, 0)
    is_missing = prior < np.maximum(th.FORGOTTEN * usual, th.UNKNOWN / len(prior))
    return bool(gained[is_missing].sum() > th.MOSTLY_RESTORES * gained.sum())


def _why_unjudged(memory: BehaviourMemory, turns: Mapping[str, Turn]) -> str | None:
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
    backend, settings = now.scorer.backend, now.settings
    test = BY_LOSS if backend.why_no_profile else BY_LABELS if backend.truth else BY_ANSWERS
    common = REPLIES.memory_in(now.memories).common
    is_suspect = bool(common or now.tracker.root_causes or now.start_may_be_spoiled)
    progress = RUN_CHECKS.memory_in(now.memories).progress
    is_near_chance = progress.is_near_chance and test is not BY_LOSS
    detector = BehaviourDetector(
        now.tracker, settings.sensitivity, test, settings.class_names, is_suspect, is_near_chance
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
