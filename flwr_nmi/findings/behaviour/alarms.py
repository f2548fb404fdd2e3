"""What one turn shows of a client: what is unusual about it, and any evidence of harm."""

import heapq
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from flwr_nmi import thresholds as th
from flwr_nmi.findings.behaviour.baselines import MAD_TO_SD, NAMES, ZScores
from flwr_nmi.metrics.arrays import Floats, Mask
from flwr_nmi.metrics.pairs import OwnPairs
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.figures import by_metric, direction, training_figures
from flwr_nmi.records.reports import ClientScore, Evidence, RoundReport
from flwr_nmi.runtime.text import show_name

_WEIGHTS = np.array([th.SCORE_WEIGHTS[name] for name in NAMES])
_FALLS_TOO = np.array([name == "entropy_change" for name in NAMES])  # of others, rises count
_NORM, _FIRST_LAYER = NAMES.index("update_norm"), NAMES.index("first_layer_share")
_ROUNDS_BEFORE = 3  # that a jump in the common level is set against
_WORDS = {  # for a reading that stands out
    "nmi": "its model groups the public data less as the global one does",
    "cka": "its model sees the public data less as the global one does",
    "update_norm": "its update is larger",
    "reversal": "its training undoes more of what the global model has learned",
    "entropy_change": "its model is far more or far less sure of its answers",
    "first_layer_share": "more of its update lies in the first layer",
    "new offsets": "its model favours other classes",
    "new own classes": "its model does worse on the classes that it used to favour",
}


@dataclass(frozen=True)
class Alarm:
    """`level` is a measurement over its threshold, which holds for two turns in a row.

    One noisy round of SGD is common, so it takes a higher one to count `at_once`. `text` says what
    was measured. There is a `cause` only where the measurement singles one out.
    """

    level: float
    at_once: bool = False
    text: str = ""
    evidence: tuple[Evidence, ...] = ()
    cause: Cause | None = None
    classes: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(
        cls, value: float, limits: tuple[float, float], text: str, *evidence: Evidence
    ) -> "Alarm":
        return cls(float(value / limits[0]), bool(value > limits[1]), text, evidence)


def by_score(
    z_scores: ZScores, by_past: bool, strictness: float, accepted: Container[str]
) -> dict[str, Alarm]:
    """A weighted sum of z-scores, by Stouffer's method, so it means the same with fewer readings.

    A change counts for more if it also sets the client apart, so there its peers have a third.
    That is no news of the `accepted` clients, which are known to stand apart.
    """
    own, peers, alarms = z_scores.own, z_scores.peers, {}
    is_known = np.array([[name in accepted] for name in z_scores.readings.names])
    scores = np.where(np.isnan(peers) | is_known, own, (2 * own + peers) / 3) if by_past else peers
    damped = th.LINEAR_UP_TO * np.arcsinh(np.nan_to_num(scores) / th.LINEAR_UP_TO)
    terms = _WEIGHTS * np.where(_FALLS_TOO, np.abs(damped), np.maximum(damped, 0))
    known = np.sqrt(np.isfinite(scores) @ _WEIGHTS**2)
    limits = th.AGAINST_ITS_PAST if by_past else th.AGAINST_ITS_PEERS
    for row in np.flatnonzero(known).tolist():
        score, reading = terms[row].sum() / known[row], NAMES[terms[row].argmax()]
        text = f"{_WORDS[reading]}, compared with {'its own past' if by_past else 'its peers'}"
        if by_past and reading == "update_norm":
            text = f"its update is {math.exp(z_scores.growth(_NORM)[row]):.3g} times its usual size"
        alarms[z_scores.readings.names[row]] = _unusual(score, limits, strictness, text)
    return alarms


def by_common_level(
    levels: Mapping[str, Sequence[float]], z_scores: ZScores, strictness: float
) -> Alarm:
    """Most clients may move at once, which no comparison between them can show."""
    rises = []
    for name in ("update_norm", "reversal"):  # one bad client cannot move these for the others
        *before, now = levels.get(name, [0.0])
        if len(before) >= _ROUNDS_BEFORE and np.isfinite(z_scores.common[NAMES.index(name)]):
            usual_step = MAD_TO_SD * np.median(np.abs(np.diff(before)))
            rise = now - np.median(before[-_ROUNDS_BEFORE:])
            rises.append(max(rise, 0.0) / math.hypot(usual_step, th.USUAL_NOISE[name]))
    return _unusual(math.hypot(*rises), th.SHIFTED, strictness, "most clients moved at once")


def _unusual(score: float, limits: tuple[float, float], strictness: float, text: str) -> Alarm:
    evidence = Evidence("how unusual, in standard deviations", score, limits[0] * strictness, True)
    return Alarm.of(score / strictness, limits, text, evidence)


def plain_faults(z_scores: ZScores) -> dict[str, Alarm]:
    """Those that need no statistics: the model did not change, or its first layer did not."""
    faults, readings = {}, z_scores.readings
    if readings.is_unchanged.all():  # as at the end of a schedule: that is for the run's checks
        return {}
    rows = zip(readings.names, z_scores.growth(_NORM), z_scores.growth(_FIRST_LAYER), strict=True)
    for row, (name, norm, share) in enumerate(rows):
        is_new = math.isnan(z_scores.change[row, _NORM])  # a new client may just be very small
        if norm < math.log(th.STALLED) * (2 if is_new else 1):
            evidence = Evidence("its update, over its usual one", math.exp(norm), 1)
            text, cause = "it has all but stopped training", Cause.STALLED
        elif max(share, readings.values[row, _FIRST_LAYER]) < math.log(th.BLANK):
            evidence = Evidence("its first layer's update, over its usual one", math.exp(share), 1)
            text, cause = "its first layer does not train, as with blank inputs", Cause.INPUTS
        else:
            continue
        faults[name] = Alarm(th.PLAIN_LEVEL, True, text, (evidence,), cause)
    return faults


def by_labels(
    clients: Mapping[str, OwnPairs], sizes: Mapping[str, float], strictness: float
) -> dict[str, Alarm]:
    """Is a client's model good at the classes that it holds? That takes no past, and one peer.

    A client whose peers have learned little is not judged: their pairs are still arbitrary, or it
    is our own data that is wrong. A size that is not known is NaN.
    """
    if len(clients) < 2:
        return {}
    aucs = np.array([own.mean_auc(own.client) for own in clients.values()])
    gains = aucs - [own.mean_auc(own.start) for own in clients.values()]
    is_trained = bool(np.median(aucs - gains) > th.TRAINED_AUC)
    usual_aucs, usual_gains = medians_of_the_others(aucs), medians_of_the_others(gains)
    alarms, is_public_error = {}, _mixed_up_by_all(clients)
    for row, (name, own) in enumerate(clients.items()):
        if (usual := usual_aucs[row]) > th.TRAINED_AUC:
            needed = strictness * math.sqrt(np.fmax(th.FEW_SAMPLES / sizes[name], 1))
            # Its classes may be hard ones, so it must trail both in its AUC and in what it gained.
            lag = min(usual - aucs[row], usual_gains[row] - gains[row])
            lag *= gains[row] < th.NO_GAIN and own.weights.max() >= th.HELD
            evidence = Evidence("AUC on its own classes (0.5 is a guess)", aucs[row], usual)
            limits = th.LAG_OF_ONE_PAIR if len(own.weights) == 1 else th.LAG
            text = "its model is poor at telling its own classes apart"
            lagging = Alarm.of(max(lag, 0) / needed, limits, text, evidence)
            turned = own.turned(is_trained) * ~is_public_error[*own.classes.T] / needed
            limits = th.MIXED_UP if is_trained else th.MIXED_UP_UNTRAINED
            text = "its model tells some of its own classes apart the wrong way round"
            mixed_up = Alarm.of(turned.max(), limits, text, evidence)
            alarm = max(lagging, mixed_up, key=lambda each: (each.at_once, each.level))
            alarms[name] = _with_any_swap(alarm, own, usual) if alarm.level > 1 else alarm
    return alarms


def _with_any_swap(alarm: Alarm, own: OwnPairs, usual: float) -> Alarm:
    """A swap has each of two classes answered as the other, and most others answered right.

    Among few classes, other faults give that by chance.
    """
    is_held = own.weights > th.HELD / 2
    is_swapped = is_held & (own.answers[own.classes] == own.classes[:, ::-1]).all(axis=1)
    others = np.setdiff1d(own.classes[is_held], own.classes[is_swapped])
    intact = (own.answers[others] == others).sum()
    if is_swapped.sum() != 1 or intact < max(th.FEWEST_INTACT, th.INTACT * len(others)):
        return alarm
    first, second = own.classes[is_swapped][0].tolist()
    auc = round(float(ndtr(own.client[is_swapped][0])), 2)
    evidence = Evidence("AUC on those two classes (0.5 is a guess)", auc, usual)
    pairs = (first, second), (second, first)
    return replace(alarm, evidence=(evidence,), cause=Cause.RELABELLED, classes=pairs)


def _mixed_up_by_all(clients: Mapping[str, OwnPairs]) -> Mask:
    """At [a, b], whether several clients hold both, and none tells them apart as our labels do."""
    pairs = np.concatenate([own.classes for own in clients.values()])
    is_held = np.concatenate([own.weights for own in clients.values()]) >= th.HELD
    is_right = np.concatenate([own.client for own in clients.values()]) > 0
    holders = np.zeros((pairs.max() + 1,) * 2, int)
    np.add.at(holders, (*pairs[is_held].T,), 1)
    holders[*pairs[is_held & is_right].T] = 0
    return holders > 1


def medians_of_the_others(values: Floats) -> Floats:
    """The higher middle value, so that one wrong peer of two does not set the standard."""
    ordered, ranks = np.sort(values), values.argsort().argsort()
    middle = (len(values) - 1) // 2
    medians: Floats = np.where(ranks <= middle, ordered[middle + 1], ordered[middle])
    return medians


@dataclass(frozen=True)
class HarmTest:
    """How the signal `harm` is read. With `stands_alone`, harm is an alarm of its own."""

    limit: float
    text: str
    name: str
    stands_alone: bool = False

    def judge(self, clients: Mapping[str, ClientScore]) -> dict[str, Alarm]:
        """Harm that the peers do too is left out: it comes from the run, as from a high rate."""
        harms = {name: score.harm for name, score in clients.items() if score.harm is not None}
        values = np.array(list(harms.values()))
        usual = np.maximum(-medians_of_the_others(-values), 0) if len(harms) > 1 else values
        beyond = (values - usual) / (1 + usual * self.stands_alone)
        return {
            name: Alarm(
                value / self.limit,
                text=self.text,
                evidence=(Evidence(self.name, value, self.limit, True),),
            )
            for name, value in zip(harms, beyond.tolist(), strict=True)
        }


BY_LABELS = HarmTest(
    th.HARM,
    "its training makes the model worse on data like its own",
    "rise in the error on such data (Brier score)",
)
BY_ANSWERS = HarmTest(
    th.HARM,
    "its training overturns the global model's answers on data like its own",
    "change in those answers (Brier score)",
)
BY_LOSS = HarmTest(
    th.RISE_IN_LOSS,
    "its training makes the model worse on every part of the public data",
    "rise in the loss where it rises least, as a share",
    stands_alone=True,
)


def own_losses(report: RoundReport) -> dict[str, Alarm]:
    """For the client that reports the highest training loss: that, over the next highest."""
    for metric, values in by_metric(training_figures(report)).items():
        if direction(metric) < 0 and len(values) > 2:
            worst, second = heapq.nlargest(2, values, key=values.__getitem__)
            if values[second] > 0:
                ratio, name = values[worst] / values[second], show_name(metric)
                text = f"its own {name} is {ratio:,.0f} times any other client's"
                evidence = Evidence(f"its own {name}", values[worst], values[second])
                return {worst: Alarm(ratio / th.OWN_LOSS, text=text, evidence=(evidence,))}
    return {}
