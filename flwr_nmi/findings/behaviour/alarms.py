"""What one turn shows of a client: what is unusual about it, and any evidence of harm."""

import heapq
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr

from flwr_nmi.findings.behaviour.baselines import MAD_TO_SD, ZScores
from flwr_nmi.findings.behaviour.readings import KINDS, NAMES
from flwr_nmi.metrics.arrays import Floats, Mask
from flwr_nmi.metrics.pairs import OwnPairs
from flwr_nmi.records.causes import Cause
from flwr_nmi.records.figures import by_metric, direction, training_figures
from flwr_nmi.records.problems import Evidence
from flwr_nmi.records.reports import ClientScore, RoundReport
from flwr_nmi.runtime.text import show_name

_MEDIAN_PEER = "the median client has"
_WEIGHTS = np.array([kind.weight for kind in KINDS.values()])
_NORM = NAMES.index("update_norm")
_FIRST_LAYER = NAMES.index("first_layer_share")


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


NOTHING = Alarm(0.0)


def no_harm(is_measured: bool) -> str:
    return "No harm is proven so far." if is_measured else "Harm cannot be measured here."


AGAINST_ITS_PAST = (3.3, 6.6)  # the score: a weighted sum of z-scores
AGAINST_ITS_PEERS = (5.5, 7.0)  # the same score, against the other clients alone
_LINEAR_UP_TO = 6.0  # standard deviations beyond which a z-score counts ever less


def by_score(
    z_scores: ZScores, by_past: bool, strictness: float, accepted: Container[str]
) -> dict[str, Alarm]:
    """Return a weighted sum of z-scores, by Stouffer's method, so it means the same with fewer
    readings.

    A change counts for more if it also sets the client apart, so there its peers have a third.
    That is no news of the `accepted` clients, which are known to stand apart.
    """
    own = z_scores.own
    peers = z_scores.peers
    alarms = {}
    is_known = np.array([[name in accepted] for name in z_scores.readings.names])
    scores = np.where(np.isnan(peers) | is_known, own, (2 * own + peers) / 3) if by_past else peers
    damped = _LINEAR_UP_TO * np.arcsinh(np.nan_to_num(scores) / _LINEAR_UP_TO)
    terms = _WEIGHTS * np.maximum(damped, 0)
    known = np.sqrt(np.isfinite(scores) @ _WEIGHTS**2)
    limits = AGAINST_ITS_PAST if by_past else AGAINST_ITS_PEERS
    for row in np.flatnonzero(known).tolist():
        score = terms[row].sum() / known[row]
        reading = NAMES[terms[row].argmax()]
        text = f"{KINDS[reading].words}, compared with {'its own past' if by_past else 'its peers'}"
        if by_past and reading == "update_norm":
            text = f"its update is {math.exp(z_scores.growth(_NORM)[row]):.3g} times its usual size"
        alarms[z_scores.readings.names[row]] = _unusual(score, limits, strictness, text)
    return alarms


_ROUNDS_BEFORE = 3  # that a jump in the common level is set against
_SHIFTED = (3.5, 6.0)  # standard deviations by which the level common to all clients jumps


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
            rises.append(max(rise, 0.0) / math.hypot(usual_step, KINDS[name].noise))
    return _unusual(math.hypot(*rises), _SHIFTED, strictness, "most clients moved at once")


def _unusual(score: float, limits: tuple[float, float], strictness: float, text: str) -> Alarm:
    evidence = Evidence("how unusual, in standard deviations", score, limits[0] * strictness, True)
    return Alarm.of(score / strictness, limits, text, evidence)


_STALLED = 0.01  # of its usual update norm: a client has stopped training
_BLANK = 0.05  # of the first layer's usual odds against the last: a client's inputs are blank
_PLAIN_LEVEL = 3.0  # what either of those counts as, where quarantine takes the worst first


def plain_faults(z_scores: ZScores) -> dict[str, Alarm]:
    """Return those that need no statistics: the model did not change, or its first layer
    did not.
    """
    faults = {}
    readings = z_scores.readings
    if readings.is_unchanged.all():  # as at the end of a schedule: that is for the run's checks
        return {}
    rows = zip(readings.names, z_scores.growth(_NORM), z_scores.growth(_FIRST_LAYER), strict=True)
    for row, (name, norm, share) in enumerate(rows):
        is_new = math.isnan(z_scores.change[row, _NORM])  # a new client may just be very small
        if norm < math.log(_STALLED) * (2 if is_new else 1):
            evidence = Evidence("its update, over its usual one", math.exp(norm), 1)
            text = "it has all but stopped training"
            cause = Cause.STALLED
        elif max(share, readings.values[row, _FIRST_LAYER]) < math.log(_BLANK):
            evidence = Evidence("its first layer's update, over its usual one", math.exp(share), 1)
            text = "its first layer does not train, as with blank inputs"
            cause = Cause.INPUTS
        else:
            continue
        faults[name] = Alarm(_PLAIN_LEVEL, True, text, (evidence,), cause)
    return faults


_MIXED_UP = (0.45, 0.6)  # standard deviations by which a pair of classes is the wrong way round
_LAG = (0.08, 0.16)  # by which its AUC falls short of its peers'
_LAG_OF_ONE_PAIR = (0.2, 0.75)  # the same with two classes, where no other pair evens out the noise
_TRAINED_AUC = 0.75  # that the peers need before the labels judge anyone
_HELD = 0.3  # a pair's weight from which the client counts as holding both classes
_NO_GAIN = 0.02  # in AUC: a client that gains more does not lag
_FEW_SAMPLES = 75  # a smaller client gets higher thresholds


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
    is_trained = bool(np.median(aucs - gains) > _TRAINED_AUC)
    usual_aucs = medians_of_the_others(aucs)
    usual_gains = medians_of_the_others(gains)
    alarms = {}
    is_public_error = _mixed_up_by_all(clients)
    for row, (name, own) in enumerate(clients.items()):
        if (usual := usual_aucs[row]) > _TRAINED_AUC:
            needed = strictness * math.sqrt(np.fmax(_FEW_SAMPLES / sizes[name], 1))
            # Its classes may be hard ones, so it must trail both in its AUC and in what it gained.
            lag = min(usual - aucs[row], usual_gains[row] - gains[row])
            lag *= gains[row] < _NO_GAIN and own.weights.max() >= _HELD
            evidence = Evidence(
                "AUC on its own classes (0.5 is a guess)", aucs[row], usual, whose=_MEDIAN_PEER
            )
            limits = _LAG_OF_ONE_PAIR if len(own.weights) == 1 else _LAG
            text = "its model is poor at telling its own classes apart"
            lagging = Alarm.of(max(lag, 0) / needed, limits, text, evidence)
            turned = own.turned(is_trained) * ~is_public_error[*own.classes.T] / needed
            text = "its model tells some of its own classes apart the wrong way round"
            mixed_up = Alarm.of(turned.max(), _MIXED_UP, text, evidence)
            alarm = max(lagging, mixed_up, key=lambda each: (each.at_once, each.level))
            alarms[name] = _with_any_swap(alarm, own, usual) if alarm.level > 1 else alarm
    return alarms


_INTACT = 0.7  # the share of its other classes that it answers right, for a pair to be a swap
_FEWEST_INTACT = 5  # such classes


def _with_any_swap(alarm: Alarm, own: OwnPairs, usual: float) -> Alarm:
    """A swap has each of two classes answered as the other, and most others answered right.

    Among few classes, other faults give that by chance.
    """
    is_held = own.weights > _HELD / 2
    is_swapped = is_held & (own.answers[own.classes] == own.classes[:, ::-1]).all(axis=1)
    others = np.setdiff1d(own.classes[is_held], own.classes[is_swapped])
    intact = (own.answers[others] == others).sum()
    if is_swapped.sum() != 1 or intact < max(_FEWEST_INTACT, _INTACT * len(others)):
        return alarm
    first, second = own.classes[is_swapped][0].tolist()
    auc = round(float(ndtr(own.client[is_swapped][0])), 2)
    evidence = Evidence("AUC on those two classes (0.5 is a guess)", auc, usual, whose=_MEDIAN_PEER)
    pairs = (first, second), (second, first)
    return replace(alarm, evidence=(evidence,), cause=Cause.RELABELLED, classes=pairs)


def _mixed_up_by_all(clients: Mapping[str, OwnPairs]) -> Mask:
    """Return, at [a, b], whether several clients hold both, and none tells them apart as our labels
    do.
    """
    pairs = np.concatenate([own.classes for own in clients.values()])
    is_held = np.concatenate([own.weights for own in clients.values()]) >= _HELD
    is_right = np.concatenate([own.client for own in clients.values()]) > 0
    holders = np.zeros((pairs.max() + 1,) * 2, int)
    np.add.at(holders, (*pairs[is_held].T,), 1)
    holders[*pairs[is_held & is_right].T] = 0
    return holders > 1


def medians_of_the_others(values: Floats) -> Floats:
    """Return the higher middle value, so that one wrong peer of two does not set the standard."""
    ordered = np.sort(values)
    ranks = values.argsort().argsort()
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
        beyond = values - usual
        if self.stands_alone:  # a loss has no bound, and grows unevenly when all training blows up
            beyond = (beyond - usual) / (1 + usual)
        return {
            name: Alarm(
                value / self.limit,
                text=self.text.format(times=1 + harms[name]),
                evidence=(Evidence(self.name, value, self.limit, True),),
            )
            for name, value in zip(harms, beyond.tolist(), strict=True)
        }


_HARM = 0.15  # for a classifier: the rise in its Brier score on data like the client's own
BY_LABELS = HarmTest(
    _HARM,
    "its training makes the model worse on data like its own",
    "rise in the error on such data (Brier score)",
)
BY_ANSWERS = HarmTest(
    _HARM,
    "its training overturns the global model's answers on data like its own",
    "change in those answers (Brier score)",
)
_RISE_IN_LOSS = 0.2  # the share by which a task's loss rises on every part of the public data
BY_LOSS = HarmTest(
    _RISE_IN_LOSS,
    "its loss is at least {times:.2g} times the global model's, on every part of the public data",
    "how much its training raises that loss, where 1 is a doubling",
    stands_alone=True,
)


_OWN_LOSS = 10.0  # times the highest training loss that any other client reports


def own_losses(report: RoundReport) -> dict[str, Alarm]:
    """Return an alarm for the client that reports the highest training loss: that, over the next
    highest.
    """
    for metric, values in by_metric(training_figures(report)).items():
        if direction(metric) < 0 and len(values) > 2:
            worst, second = heapq.nlargest(2, values, key=values.__getitem__)
            if values[second] > 0:
                ratio = values[worst] / values[second]
                name = show_name(metric)
                text = f"its own {name} is {ratio:,.0f} times any other client's"
                evidence = Evidence(
                    f"its own {name}", values[worst], values[second], whose="the next highest is"
                )
                return {worst: Alarm(ratio / _OWN_LOSS, text=text, evidence=(evidence,))}
    return {}
