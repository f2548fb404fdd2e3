"""Judge one turn of each client: by its past, by its peers and, if there are any, by the labels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.findings.alerts.baselines import ZScores
from flwr_nmi.findings.alerts.labels import LabelVerdict, judge_by_labels
from flwr_nmi.findings.alerts.readings import NAMES
from flwr_nmi.findings.alerts.score import (
    AGAINST_ITS_PAST,
    AGAINST_ITS_PEERS,
    Alarm,
    alarms,
    blend,
)
from flwr_nmi.findings.alerts.symptoms import Suspicion, certain, suspect
from flwr_nmi.metrics.pairs import OwnPairs
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.reports import Evidence

_PLAIN_LEVEL = 3.0
_NORM, _FIRST_LAYER = NAMES.index("update_norm"), NAMES.index("first_layer_share")


@dataclass(frozen=True)
class TurnVerdict:
    """An alarm is `None` if the client had no past, or too few peers."""

    changed: Alarm | None
    outlier: Alarm | None
    labels: LabelVerdict | None
    suspicion: Suspicion | None  # if any alarm's level is at least th.CALM
    earlier_turns: int = 0

    @property
    def by_labels(self) -> Alarm | None:
        return self.labels.alarm if self.labels else None

    @property
    def fails_the_labels(self) -> bool:
        return self.labels is not None and self.labels.alarm.level > 1

    @property
    def strongest(self) -> Alarm | None:
        """The alarm that an alert quotes. The labels' is the easiest to check."""
        found = [self.by_labels] if self.fails_the_labels else [self.changed, self.outlier]
        return max(filter(None, found), key=lambda alarm: alarm.level, default=None)


def judge_turns(
    z_scores: ZScores, pairs: Mapping[str, OwnPairs], strictness: float, rounds: int
) -> dict[str, TurnVerdict]:
    """`strictness` multiplies every threshold. `rounds` were scored before this one."""
    sizes = dict(zip(z_scores.readings.names, np.exp(z_scores.readings.log_sizes), strict=True))
    by_labels = judge_by_labels(pairs, sizes, strictness)
    strictness *= th.EARLY_STRICTNESS if rounds < th.EARLY_ROUNDS else 1
    strictness *= allowance_for_noise(z_scores)
    by_past = alarms(blend(z_scores.own, z_scores.peers), AGAINST_ITS_PAST, strictness, "its past")
    by_peers = alarms(z_scores.peers, AGAINST_ITS_PEERS, strictness, "its peers")
    plain, turns, verdicts = _plain_faults(z_scores), z_scores.turns.max(axis=1), {}
    for row, name in enumerate(z_scores.readings.names):
        changed, outlier, labels = by_past[row], by_peers[row], by_labels.get(name)
        if changed and labels and labels.keeps_up:  # one noisy batch can jolt a sound model
            changed = replace(changed, alerts_at_once=False)
        if outlier and not rounds:  # the usual spread between clients is not yet known
            outlier = replace(outlier, alerts_at_once=False)
        if outlier and labels and labels.keeps_up:  # it is unlike its peers, but not wrong
            outlier = Alarm(0.0, alerts_at_once=False)
        verdict = TurnVerdict(changed, outlier, labels, None, int(turns[row]))
        if row in plain:
            verdicts[name] = _with_plain_fault(verdict, *plain[row])
        else:
            verdicts[name] = replace(verdict, suspicion=_suspicion(z_scores, row, verdict))
    return verdicts


def allowance_for_noise(z_scores: ZScores) -> float:
    """With two classes there is one logit, whose readings swing widely among a few clients."""
    readings = z_scores.readings
    is_noisy = readings.classes == 2 and len(readings.names) <= th.FEW_CLIENTS
    return th.TWO_CLASSES_STRICTNESS if is_noisy else 1.0


def _suspicion(z_scores: ZScores, row: int, turn: TurnVerdict) -> Suspicion | None:
    """The labels, where they say anything, decide whether the client does harm."""
    changed, outlier = (alarm.level if alarm else 0.0 for alarm in (turn.changed, turn.outlier))
    by_past, found = changed >= min(outlier, 1), None
    if max(changed, outlier) >= th.CALM:
        found = suspect(z_scores, row, by_past)
    if (labels := turn.labels) is None:
        return found
    if labels.alarm.level >= th.CALM:
        has_sound_past = changed >= th.CALM and turn.earlier_turns > 1
        # A trained model that learns other labels passes through a phase without sharpness.
        has_turned = has_sound_past and labels.pair is not None and labels.alarm.alerts_at_once
        if labels.relabelled and (has_turned or labels.cause is Cause.RELABELLED):
            return Suspicion(certain(Cause.RELABELLED), 1.0, None, labels.relabelled)
        if found and found.harm > 0.5 and has_sound_past:
            return replace(found, harm=1.0)
        return Suspicion(certain(labels.cause), 1.0)
    if found and found.harm > 0.5 and not by_past:  # being unlike the others is no evidence of harm
        return Suspicion(certain(None), 0.0)
    return replace(found, harm=0.0) if found and labels.keeps_up else found


def _plain_faults(z_scores: ZScores) -> dict[int, tuple[Cause, Evidence]]:
    """Faults that need no statistics: the model did not change, or its first layer did not."""
    faults, first_layer = {}, z_scores.readings.values[:, _FIRST_LAYER]
    rows = zip(z_scores.growth(_NORM), z_scores.growth(_FIRST_LAYER), strict=True)
    for row, (norm, share) in enumerate(rows):
        is_new = math.isnan(z_scores.change[row, _NORM])  # a new client may just be very small
        if norm < math.log(th.STALLED) * (2 if is_new else 1):
            faults[row] = Cause.STALLED, Evidence("update norm / its usual one", math.exp(norm), 1)
        elif share < math.log(th.BLANK) and first_layer[row] < math.log(th.BLANK):
            name = "first layer's share of the update / its usual one"
            faults[row] = Cause.INPUTS, Evidence(name, math.exp(share), 1)
    return faults


def _with_plain_fault(turn: TurnVerdict, cause: Cause, evidence: Evidence) -> TurnVerdict:
    alarm = Alarm(_PLAIN_LEVEL, alerts_at_once=True, evidence=(evidence,))
    suspicion = Suspicion(certain(cause), float(cause.is_harmful))
    changed, outlier = turn.changed and alarm, turn.outlier and alarm
    return TurnVerdict(changed, outlier, None, suspicion, turn.earlier_turns)
