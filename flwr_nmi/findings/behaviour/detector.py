"""Suspect a client that behaves unusually, and confirm that only on evidence of harm."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flwr_nmi.findings.behaviour.alarms import NOTHING, Alarm
from flwr_nmi.findings.behaviour.baselines import Baselines, ZScores
from flwr_nmi.findings.behaviour.circumstances import Circumstances
from flwr_nmi.findings.behaviour.inputs import compare_inputs
from flwr_nmi.findings.behaviour.readings import read
from flwr_nmi.findings.behaviour.shift import observe_shift
from flwr_nmi.findings.behaviour.steps import confirm, explain, has_no_usable_past, suspect
from flwr_nmi.findings.behaviour.turns import Turn, gather_turns
from flwr_nmi.findings.behaviour.unusual import by_common_level
from flwr_nmi.findings.checks.replies import CHECKS
from flwr_nmi.findings.client_table import ClientTable
from flwr_nmi.measuring.measurements import Profiles
from flwr_nmi.measuring.signals import SIGNALS
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.records.problems import Check
from flwr_nmi.records.reports import ClientScore, RoundReport
from flwr_nmi.records.statuses import Status
from flwr_nmi.tracker import Observation, Track, Tracker, follow


@dataclass(frozen=True)
class BehaviourMemory:
    """What the detector carries from round to round.

    `accepted` clients stand apart, and do no harm. `prior` is the model's usual prediction.
    """

    baselines: Baselines = field(default_factory=Baselines)
    accepted: tuple[str, ...] = ()
    reference: str | None = None
    prior: Floats | None = None
    rounds: int = 0
    inputs: ClientTable = field(default_factory=ClientTable)


@dataclass(frozen=True)
class Behaviour:
    """What was found of the clients. `unjudged` says why they could not be judged."""

    memory: BehaviourMemory
    observations: Sequence[Observation] = ()
    has_judged: bool = False
    unjudged: str | None = None


def judge_behaviour(
    past: BehaviourMemory,
    scores: RoundReport,
    profiles: Profiles,
    tracker: Tracker,
    circumstances: Circumstances,
) -> Behaviour:
    """Judge each measured client, and the clients as a whole, and learn from the round."""
    clients = _comparable(scores, past.reference)
    if not clients:
        return Behaviour(past)
    number = scores.round
    sensitivity = circumstances.sensitivity
    suspects = {
        track.last.client
        for track in tracker.tracks
        if track.last.check == Check.BEHAVIOUR or (track.is_open and track.last.check in CHECKS)
    }
    readings = read(clients, profiles.clients, past.baselines.clients)
    z_scores = ZScores(past.baselines, readings, suspects)
    novelty, inputs = compare_inputs(clients, past.inputs, past.rounds)
    turns = {}
    if sensitivity:
        turns = gather_turns(
            z_scores,
            scores,
            profiles,
            novelty,
            circumstances,
            past.rounds,
            past.accepted,
            past.prior,
        )
    found = (_observe(name, turn, tracker, number, circumstances) for name, turn in turns.items())
    observations = sorted(filter(None, found), key=lambda seen: -seen.level)
    memory = replace(
        _learn(past, z_scores, tracker, observations, number),
        reference=scores.reference if scores.status is Status.OK else past.reference,
        inputs=inputs,
        prior=_usual_prior(past.prior, profiles.prior, is_calm=not suspects),
    )
    if not sensitivity:
        return Behaviour(memory, tracker.dismissed((Check.BEHAVIOUR, Check.SHIFT)))
    if len(clients.keys() - suspects) >= 2:
        alarm = by_common_level(memory.baselines.common, z_scores, 1 / sensitivity)
        observations.append(
            observe_shift(
                alarm,
                scores.clients,
                circumstances.test,
                tracker,
                number,
                circumstances.run_is_suspect,
            )
        )
    unjudged = _why_unjudged(memory, turns)
    return Behaviour(memory, observations, unjudged is None, unjudged)


def _observe(
    name: str, turn: Turn, tracker: Tracker, number: int, circumstances: Circumstances
) -> Observation | None:
    """Take one client's turn through the three steps: suspect, confirm and explain."""
    track = tracker.get(name, Check.BEHAVIOUR)
    sign = suspect(turn, track, number)
    if not isinstance(sign, Alarm):
        return Observation(name, Check.BEHAVIOUR, ending=sign) if sign and track else None
    # A fault that a check has found in its reply may explain how it behaves.
    reply_faults = filter(None, (tracker.get(name, check) for check in CHECKS))
    is_explained = any(fault.is_confirmed for fault in reply_faults)
    ruling = confirm(turn, track, may_confirm=not (circumstances.run_is_suspect or is_explained))
    said = explain(turn, track, sign, ruling, circumstances.class_names)
    is_unlike_its_past = (turn.changed or NOTHING).level > 1
    is_a_change = is_unlike_its_past or (turn.has_a_past and sign is not turn.outlier)
    return replace(
        tracker.drift_observation(name, Check.BEHAVIOUR, number, is_a_change, said.text),
        level=sign.level,
        evidence=said.evidence,
        cause=said.cause,
        classes=said.classes,
        confirmed=ruling.is_confirmed,
        is_retraction=not ruling.is_confirmed,
        is_harmful=ruling.contradicts,
        turns_to_open=1 if sign.at_once else 2,
    )


def _learn(
    past: BehaviourMemory,
    z_scores: ZScores,
    tracker: Tracker,
    observations: Sequence[Observation],
    number: int,
) -> BehaviourMemory:
    """Add the round to the baselines of all who are not under suspicion after it."""
    names = z_scores.readings.names
    before = tracker.of_check(Check.BEHAVIOUR)
    after: dict[str | None, Track | None] = dict(before.items())
    for seen in observations:
        after[seen.client] = follow(after.get(seen.client), seen, number)
    normal = [seen.client or "" for seen in observations if seen.ending == "accepted"]
    ended = (name for name, track in before.items() if track.is_open and not after[name])
    renewed = {*normal, *(name for name in ended if has_no_usable_past(before[name], number))}
    is_trusted = np.array([not after.get(name) for name in names])
    is_renewed = np.array([name in renewed for name in names])
    baselines = z_scores.learned(past.rounds, is_trusted, is_renewed)
    ever_accepted = dict.fromkeys([*past.accepted, *normal])
    accepted = tuple(name for name in ever_accepted if name in baselines.clients)
    return replace(past, baselines=baselines, accepted=accepted, rounds=past.rounds + 1)


_PRIOR_ROUNDS = 3  # over which the model's usual predictions are averaged


def _usual_prior(before: Floats | None, now: Floats | None, is_calm: bool) -> Floats | None:
    """Return the model's mean prediction, over the last rounds in which no client was suspect."""
    if before is None or now is None:
        return now if before is None else before
    return before + (now - before) / _PRIOR_ROUNDS if is_calm else before


_FIRST_VERDICT = 3  # scored rounds before a run can be healthy: earlier, most faults go unseen


def _why_unjudged(memory: BehaviourMemory, turns: Mapping[str, Turn]) -> str | None:
    if memory.rounds < _FIRST_VERDICT:
        return f"it takes {_FIRST_VERDICT} scored rounds to judge the clients"
    if len(turns) == 1 and len(memory.baselines.clients.names) == 1:
        return "one client alone has nobody to be compared with"
    if not any(turn.changed or turn.outlier or turn.labels for turn in turns.values()):
        return "no client had a past, or enough peers, to be compared with"
    return None


def _comparable(scores: RoundReport, usual_reference: str | None) -> dict[str, ClientScore]:
    """Return the measured clients, less any signal against another reference than the usual one."""
    is_usual = usual_reference in (None, scores.reference)
    apart = scores.scored_apart if is_usual else scores.clients
    unknown: dict[str, Any] = {signal.name: None for signal in SIGNALS if not signal.from_start}
    return {
        name: replace(score, **unknown) if name in apart else score
        for name, score in scores.clients.items()
        if score.is_measured
    }
