"""The numbers that clients send of themselves. They are the clients' word, and their names text."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from numbers import Real
from statistics import fmean

from flwr_nmi.records.ranges import LARGEST
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.runtime.text import cap_name

MOST_FIGURES = 32  # in one reply

Figures = Mapping[str, float]

# A name has a direction if it is one of these words, with nothing but neutral ones beside it.
_HIGHER_IS_BETTER = {"accuracy", "acc", "auc", "auroc", "auprc", "f1", "dice", "iou", "miou"}
_HIGHER_IS_BETTER |= {"recall", "sensitivity", "specificity", "precision"}
_LOWER_IS_BETTER = {"loss", "error", "mse", "rmse", "mae", "perplexity", "wer", "cer"}
_NEUTRAL = re.compile(
    r"train(ing)?|test|val(id(ation)?)?|eval(uation)?|local|client|mean|avg|average"
    r"|macro|micro|weighted|balanced|roc|score|top\d*|\d+"
)


@dataclass(frozen=True)
class MeanFigures:
    """The clients' figures of known direction in one round, each averaged over them."""

    round: int
    clients: int
    means: Figures
    are_from_training: bool


def as_float(value: object) -> float | None:
    """Return a number as a float, infinite if it is too large, and `None` for anything else."""
    if not isinstance(value, Real) or isinstance(value, bool):
        return None
    try:
        return float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf


def bounded(sent: object) -> dict[str, float]:
    """Return the finite numbers, with capped names.

    Beyond the limit, those of known direction stay.
    """
    if not isinstance(sent, Mapping):
        return {}
    numbers = []
    for name, value in sent.items():
        number = as_float(value)
        if number is not None and abs(number) <= LARGEST:
            numbers.append((cap_name(str(name)), number))
    if len(numbers) > MOST_FIGURES:
        numbers.sort(key=lambda item: not direction(item[0]))
    return dict(numbers[:MOST_FIGURES])


@lru_cache(maxsize=1_024)
def direction(name: str) -> int:
    """Return 1 if higher is better, -1 if lower is, and 0 if the name does not make that plain."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)  # as in "valLoss"
    words = re.findall(r"[^\W_]+", spaced.lower())
    meant = [word for word in words if not _NEUTRAL.fullmatch(word)]
    if len(meant) != 1:
        return 0
    if meant[0] in _HIGHER_IS_BETTER:
        return 1
    return -1 if meant[0] in _LOWER_IS_BETTER else 0


def by_metric(clients: Mapping[str, Figures]) -> dict[str, dict[str, float]]:
    """Return each client's value of each metric of known direction.

    Those that should rise come first.
    """
    found: dict[str, dict[str, float]] = {}
    for client, figures in clients.items():
        for name, value in figures.items():
            if direction(name):
                found.setdefault(name, {})[client] = value
    return dict(sorted(found.items(), key=lambda item: (-direction(item[0]), -len(item[1]))))


def training_figures(report: RoundReport) -> dict[str, Figures]:
    """Return the numbers that each client sent with its weights."""
    return {name: score.metrics for name, score in report.clients.items() if score.metrics}


def mean_figures(report: RoundReport) -> MeanFigures | None:
    """Average the clients' evaluations or, without any, the figures of their training."""
    for clients in (report.evaluations, training_figures(report)):
        if metrics := by_metric(clients):
            means = {name: fmean(values.values()) for name, values in metrics.items()}
            return MeanFigures(report.round, len(clients), means, clients is not report.evaluations)
    return None
