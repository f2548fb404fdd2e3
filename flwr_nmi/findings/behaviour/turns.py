"""Gather all that one round shows of each client."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import numpy as np

from flwr_nmi.findings.behaviour.alarms import NOTHING, Alarm
from flwr_nmi.findings.behaviour.baselines import ZScores
from flwr_nmi.findings.behaviour.circumstances import Circumstances
from flwr_nmi.findings.behaviour.harm import BY_ANSWERS, BY_LOSS, own_losses
from flwr_nmi.findings.behaviour.inputs import Novelty
from flwr_nmi.findings.behaviour.own_classes import by_labels
from flwr_nmi.findings.behaviour.unusual import by_score, plain_faults
from flwr_nmi.measuring.measurements import Profiles
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.tracker import CLOSE_BELOW_FRACTION, SOUND_TURNS


@dataclass(frozen=True)
class Turn:
    """All that one round shows of a client. A part is `None` if it could not be measured."""

    plain: Alarm | None  # a fact that needs no further proof, such as a stall
    labels: Alarm | None  # how its model fares on the public labels of its own classes
    changed: Alarm | None  # its score against its own past
    outlier: Alarm | None  # its score against its peers
    harm: Alarm | None  # how much worse its training makes the model
    own_loss: Alarm | None  # the training loss that it reports, against the others'
    novelty: Novelty | None  # how unlike its peers' its inputs are
    is_served: bool | None  # the model works there, by its own evaluation
    has_a_past: bool  # it has had enough turns for a fault to be called a change
    teaches_a_class: bool  # it mostly teaches classes that the model lacks
    harm_stands_alone: bool  # for this task, harm is a sign by itself
    model_is_near_chance: bool
    model_may_share_its_fault: bool  # the global model may have learned its mistake

    @property
    def fails_the_labels(self) -> bool:
        return (self.labels or NOTHING).level > CLOSE_BELOW_FRACTION

    @property
    def has_changed(self) -> bool:
        signs = (self.changed, self.new_inputs)
        return self.has_a_past and any(sign and sign.level > 1 for sign in signs)

    @property
    def new_inputs(self) -> Alarm | None:
        return self.novelty.alarm if self.novelty and self.has_a_past else None

    def harm_is_under(self, level: float) -> bool:
        """Return whether harm was measured to be under `level`, and nothing else shows any."""
        is_low = self.harm is not None and self.harm.level < level
        has_high_loss = (self.own_loss or NOTHING).level > 1
        return is_low and not (self.plain or self.fails_the_labels or has_high_loss)


_STILL_MIXED_UP = 0.3  # standard deviations by which a pair of its classes is the wrong way round
_USUAL_ROUNDS = 50  # the least length that a run is taken to have
_USUAL_TURNS = 500  # the clients times the rounds that the thresholds are set for
_STRICTER_BY = 0.07  # the rise in the thresholds for each e-fold of turns beyond those
_EARLY_ROUNDS = 5  # the first rounds, which are noisier
_EARLY_STRICTNESS = 1.25  # multiplies the score's thresholds in those rounds


def gather_turns(
    z_scores: ZScores,
    scores: RoundReport,
    profiles: Profiles,
    novelty: Mapping[str, Novelty],
    circumstances: Circumstances,
    rounds: int,
    accepted: Container[str],
    usual_prior: Floats | None,
) -> dict[str, Turn]:
    """Return each client's turn. So many `rounds` have been judged before this one."""
    test = circumstances.test
    readings = z_scores.readings
    names = readings.names
    count = len(names) * max(rounds, _USUAL_ROUNDS)
    strictness = 1 + _STRICTER_BY * math.log(max(count / _USUAL_TURNS, 1))
    strictness /= circumstances.sensitivity
    sizes = dict(zip(names, np.exp(readings.log_sizes), strict=True))
    pairs = {name: profiles.pairs[name] for name in names if name in profiles.pairs}
    labels = by_labels(pairs, sizes, strictness)
    if rounds < _EARLY_ROUNDS:
        strictness *= _EARLY_STRICTNESS
    changed = by_score(z_scores, strictness, accepted, by_past=True)
    outliers = by_score(z_scores, strictness, accepted, by_past=False)
    if not rounds:  # the usual spread between clients is not yet known
        outliers = {name: replace(alarm, at_once=False) for name, alarm in outliers.items()}
    plain = plain_faults(z_scores)
    # A classifier's loss says little: it goes by how many classes a client holds, and which.
    losses = own_losses(scores) if test is BY_LOSS else {}
    harm = test.judge(scores.clients)
    turns = {}
    for name, earlier in zip(names, z_scores.turns.max(axis=1), strict=True):
        outlier = outliers.get(name)
        if outlier and name in accepted and harm.get(name, NOTHING).level <= 1:
            outlier = NOTHING  # it is known to stand apart
        if name in pairs:
            may_share = pairs[name].mixed_up > _STILL_MIXED_UP
        else:  # without labels, harm is measured against the model's own answers
            may_share = test is BY_ANSWERS and circumstances.model_is_damaged
        turns[name] = Turn(
            plain=plain.get(name),
            labels=labels.get(name),
            changed=changed.get(name),
            outlier=outlier,
            harm=harm.get(name),
            own_loss=losses.get(name),
            novelty=novelty.get(name),
            is_served=circumstances.served.get(name),
            has_a_past=earlier >= SOUND_TURNS,
            teaches_a_class=_teaches_a_class(name, profiles, usual_prior),
            harm_stands_alone=test.stands_alone,
            model_is_near_chance=circumstances.model_is_near_chance,
            model_may_share_its_fault=may_share,
        )
    return turns


_FORGOTTEN = 0.5  # of how often a class used to be predicted: the model has lost it
_UNKNOWN = 0.1  # of an even share of the predictions: the model lacks the class
_MOSTLY_RESTORES = 0.5  # of what a client moves goes to such classes: it only teaches them


def _teaches_a_class(name: str, profiles: Profiles, usual: Floats | None) -> bool:
    """Return whether most of what a client moves goes to classes that the model has lost or lacks.

    While a class's only holder is left out, the model forgets that class. So the client deviates
    more and more, even once it is repaired.
    """
    profile = profiles.clients.get(name)
    prior = profiles.prior
    if profile is None or prior is None or usual is None:
        return False
    gained = np.maximum(profile.share_change, 0)
    is_missing = prior < np.maximum(_FORGOTTEN * usual, _UNKNOWN / len(prior))
    return bool(gained[is_missing].sum() > _MOSTLY_RESTORES * gained.sum())
