"""What one round shows of the differences between its clients, from each of three sources."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from scipy.special import entr

from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.information import nmi_between_peers
from flwr_nmi.metrics.profile import Profile, Profiler
from flwr_nmi.metrics.sketch import OutputChange
from flwr_nmi.records.reports import ClientScore

USUAL_SAMPLES = 300  # a client's size, where it does not say
_FLOOR = 0.002  # under a logarithm: smaller changes are all the same to us
_TINY = 1e-12


class Source(StrEnum):
    """What the server knows of each client's model. Each has a fitted network of its own."""

    CLASSES = "classes"  # a classifier's outputs, class by class
    OUTPUTS = "outputs"  # any other task's outputs
    SCORES = "scores"  # only what the client sent through `nmi_mod`


@dataclass(frozen=True)
class StartingModel:
    """What is known of the model whose classes are not read. `skill` needs public labels."""

    task: str
    outputs: int
    skill: float | None

    @property
    def figures(self) -> dict[str, float]:
        """Its features for the network. The better it is, the less a client's mix moves it."""
        tasks = ("classification", "multilabel", "regression")
        return {
            **{task: float(task == self.task) for task in tasks},
            "outputs": math.log(self.outputs),
            "labels": float(self.skill is not None),
            "room to learn": _log(0.5 if self.skill is None else 1 - self.skill),
        }


@dataclass(frozen=True)
class RoundEvidence:
    """How one round's clients differ from each other.

    `deviations` has, for each measure, a row a client, and a mean square of 1 over them all. How
    large they were is among the `figures`, which describe the round as a whole.
    """

    source: Source
    names: Sequence[str]
    deviations: Mapping[str, Floats]
    figures: Mapping[str, float]


def evidence_of_classes(
    profiles: Mapping[str, Profile],
    start: Profiler,
    scores: Mapping[str, ClientScore],
    stand_in: bool,
) -> RoundEvidence:
    """Read the evidence from a classifier's profiles, which `start` has made."""
    prior = start.prior
    found = list(profiles.values())
    classes = len(prior)
    changes = {
        "offsets": [profile.offsets for profile in found],
        "shares": [classes * profile.share_change for profile in found],
        "logits": [profile.logit_change for profile in found],
        "stretch": [profile.stretch for profile in found],
        "margin": [profile.margin_change for profile in found],
        "settled mix": [classes * profile.settled_mix for profile in found],
        "sketch": [profile.sketch / math.sqrt(classes * len(profile.answers)) for profile in found],
    }
    own_scores = [scores[name] for name in profiles]
    figures = {
        **_of_scores(own_scores),
        **_of_profile_scores(own_scores),
        **_of_answers("answers", [profile.answers for profile in found]),
        **_of_answers("balanced answers", [profile.balanced_answers for profile in found]),
        **_of_mixes(found, start),
        "entropy": float(np.mean([profile.entropy for profile in found])),
        "mean stretch": math.asinh(30 * np.mean(changes["stretch"])),
        "imbalance": _log(1 - entr(prior).sum() / math.log(classes)),
        "classes": math.log(classes),
        "stand-in": float(stand_in),
        "labels": float(start.has_labels),
    }
    return _with_deviations(Source.CLASSES, list(profiles), changes, figures)


def evidence_of_outputs(
    clients: Mapping[str, OutputChange], scores: Mapping[str, ClientScore], start: StartingModel
) -> RoundEvidence:
    """Read the evidence from the changes in any other task's outputs."""
    found = list(clients.values())
    changes = {"lean": [each.lean for each in found], "sketch": [each.sketch for each in found]}
    figures = {
        **_of_scores([scores[name] for name in clients]),
        **_of_answers("answers", [each.answers for each in found]),
        **start.figures,
    }
    return _with_deviations(Source.OUTPUTS, list(clients), changes, figures)


def evidence_of_scores(
    scores: Mapping[str, ClientScore], aggregate: ClientScore, start: StartingModel
) -> RoundEvidence:
    """Read the evidence from the scores that the clients have sent.

    Every score is against the starting model, and so is that of the `aggregate`.

    Like clients move the model about as far as their aggregate does. Unlike ones cancel out.
    """
    found = list(scores.values())
    shifts = np.array([[score.output_shift or 0.0] for score in found])
    prediction_nmi = [score.prediction_nmi or 0.0 for score in found]
    figures = {
        **_of_scores(found),
        **_of_profile_scores(found),
        **start.figures,
        "NMI": float(np.mean(prediction_nmi)),
        "spread of NMI": float(np.std(prediction_nmi)),
        "aggregate's NMI": aggregate.prediction_nmi or 0.0,
        "aggregate's shift": _log(aggregate.output_shift or 0.0),
        "aggregate's reversal": aggregate.reversal or 0.0,
        "aggregate's share": (aggregate.output_shift or 0.0) / (float(shifts.mean()) + _TINY),
    }
    deviations = {"shift": shifts / (_root_mean_square(shifts) + _TINY)}
    return RoundEvidence(Source.SCORES, list(scores), deviations, figures)


def _with_deviations(
    source: Source,
    names: Sequence[str],
    changes: Mapping[str, Sequence[Floats]],
    figures: dict[str, float],
) -> RoundEvidence:
    """Set each client against the round's mean, as what all of them share is learning."""
    deviations = {}
    for measure, rows in changes.items():
        values = np.array(rows, np.float64)
        common = values.mean(axis=0)
        values -= common
        size = _root_mean_square(values)
        deviations[measure] = values / (size + _TINY)
        figures[f"common {measure}"] = _log(_root_mean_square(common))
        figures[f"size of {measure}"] = _log(size * math.sqrt(len(names) / (len(names) - 1)))
    return RoundEvidence(source, names, deviations, figures)


def _of_scores(scores: Sequence[ClientScore]) -> dict[str, float]:
    """Return how many and how large the clients are, and how hard they train."""
    log_sizes = np.log([score.num_examples or USUAL_SAMPLES for score in scores])
    shifts = np.array([score.output_shift or 0.0 for score in scores])
    reversals = np.array([score.reversal or 0.0 for score in scores])
    return {
        "clients": math.log(len(scores)),
        "samples": float(log_sizes.mean()),
        "spread of samples": float(log_sizes.std()),
        "shift": _log(shifts.mean()),
        "spread of shift": float(np.log(shifts + _FLOOR).std()),
        "reversal": float(reversals.mean()),
        "spread of reversal": float(reversals.std()),
    }


def _of_profile_scores(scores: Sequence[ClientScore]) -> dict[str, float]:
    """Return what training did beyond a lean toward classes. Other tasks count as 0."""
    unexplained = np.array([score.unexplained_shift or 0.0 for score in scores])
    entropy_changes = np.array([score.entropy_change or 0.0 for score in scores])
    return {
        "unexplained": _log(unexplained.mean()),
        "spread of unexplained": float(np.log(unexplained + _FLOOR).std()),
        "entropy change": math.asinh(30 * entropy_changes.mean()),
        "spread of entropy change": _log(entropy_changes.std()),
    }


def _of_mixes(profiles: Sequence[Profile], start: Profiler) -> dict[str, float]:
    """Return four rough readings of the skew, and how many classes the clients seem to lack.

    A class's margin grows with the client's samples of it, and shrinks without any. So the margins
    show the mix however little the clients train.
    """
    margins = np.array([profile.margin_change for profile in profiles])
    recalls = np.array([profile.recall for profile in profiles])
    settled_mixes = np.array([profile.settled_mix for profile in profiles])
    predictions = np.array([start.prior + profile.share_change for profile in profiles])
    return {
        "skew of margins": _log_skew(margins),
        "skew of recalls": _log_skew(recalls),
        "skew of settled mixes": _log_skew(settled_mixes),
        "skew of predictions": _log_skew(predictions),
        "mean margin": math.asinh(margins.mean() / (margins.std() + _TINY)),
        "shrunk margins": float(np.mean(margins < 0)),
        "starting recall": float(start.recall.mean()),
        "recall change": math.asinh(30 * (recalls - start.recall).mean()),
        "halved recalls": float(np.mean(recalls < start.recall / 2)),
        "rare classes": float(np.mean(settled_mixes < 0.2 / len(start.prior))),
    }


def _log_skew(amounts: Floats) -> float:
    """Take each row for a client's amounts of each class, and return the log of their skew."""
    amounts = np.maximum(amounts, 0)
    mixes = amounts / (amounts.sum(axis=1, keepdims=True) + _TINY)
    return math.log(np.abs(mixes - mixes.mean(axis=0)).sum(axis=1).mean() / 2 + 0.02)


def _of_answers(name: str, answers: Sequence[np.ndarray]) -> dict[str, float]:
    nmi, agreement = nmi_between_peers(np.array(answers))
    return {f"NMI of {name}": nmi, f"unlike {name}": _log(1 - agreement)}


def _root_mean_square(values: Floats) -> float:
    return math.sqrt(np.vdot(values, values) / values.size)


def _log(value: float | np.floating) -> float:
    return math.log(max(value, 0) + _FLOOR)
