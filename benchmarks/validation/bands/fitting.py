"""Fit a network to examples, with an interval that holds on runs that it has not seen."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.validation.bands.examples import Example
from flwr_nmi.findings.heterogeneity.evidence import Source
from flwr_nmi.findings.heterogeneity.network import MOST_DEVIATIONS, Network
from flwr_nmi.findings.heterogeneity.scale import USUAL_SCALE, to_log_odds

_FOLDS = 10
_MEMBERS = 6
_HELD_OUT = _FOLDS - 1  # no fit sees this fold, which sets the intervals' width
_MEMBER_WIDTHS = (128, 32)
_STUDENT_WIDTHS = (64, 32)
_STEPS = 8_000
_BATCH = 256
_RATE = 0.01
_WEIGHT_DECAY = 0.7
_INPUT_NOISE = 0.05  # in standard deviations: it keeps a network from learning runs by heart
_QUANTILES = torch.tensor([0.05, 0.5, 0.95])
_COVERAGE = 0.9
_NINE_IN_TEN = 1.645  # standard deviations


@dataclass(frozen=True)
class Table:
    """A row an example. A long run has many rows, so each has less of a chance to be drawn."""

    features: Tensor  # in standard deviations from their means
    distances: Tensor  # log odds
    other_shares: Tensor
    chances: Tensor
    folds: Tensor


def fit_network(examples: Sequence[Example]) -> Network:
    """Fit several members, each without one fold, and return a network that imitates their mean."""
    values = np.array([list(example.features.values()) for example in examples])
    means = values.mean(axis=0)
    deviations = values.std(axis=0) + 1e-6
    table = _table_of(examples, (values - means) / deviations)
    members = [_fit_member(table, fold) for fold in range(_MEMBERS)]
    student = _fit_student(table, members)
    layers = [_as_matrix(layer) for layer in student if isinstance(layer, nn.Linear)]
    layers[-1][-1, 1:3] += _widening(student, table)
    farthest = float(table.features.square().mean(dim=1).sqrt().max())
    return Network(list(examples[0].features), means, deviations, farthest, layers)


def _table_of(examples: Sequence[Example], features: np.ndarray) -> Table:
    rows = Counter(example.design.seed for example in examples)
    return Table(
        features=torch.tensor(features.clip(-MOST_DEVIATIONS, MOST_DEVIATIONS)).float(),
        distances=torch.tensor([to_log_odds(_distance(example)) for example in examples]),
        other_shares=torch.tensor([example.truth.other_share for example in examples]),
        chances=torch.tensor([rows[example.design.seed] ** -0.5 for example in examples]),
        folds=torch.tensor([example.design.seed % _FOLDS for example in examples]),
    )


def _distance(example: Example) -> float:
    truth = example.truth
    if example.source is Source.CLASSES:
        return truth.skew
    return USUAL_SCALE.typical(truth.band)


def _fit_member(table: Table, fold: int) -> nn.Sequential:
    def loss(network: nn.Module, features: Tensor, rows: Tensor) -> Tensor:
        outputs: Tensor = network(features)
        errors = table.distances[rows, None] - _quantiles(outputs)
        pinball = torch.maximum(_QUANTILES * errors, (_QUANTILES - 1) * errors).sum(dim=1)
        shares = table.other_shares[rows]
        differs = (shares > 0).float()
        whether = functional.binary_cross_entropy_with_logits(outputs[:, 3], differs)
        how_much = differs * (outputs[:, 4].sigmoid() - shares).abs()
        return pinball.mean() + 0.5 * whether + how_much.mean()

    chances = table.chances * (table.folds != fold) * (table.folds != _HELD_OUT)
    return _fit(table, chances, loss, _MEMBER_WIDTHS, _WEIGHT_DECAY, seed=fold)


def _fit_student(table: Table, members: Sequence[nn.Module]) -> nn.Sequential:
    def loss(network: nn.Module, features: Tensor, rows: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = _together(torch.stack([member(features) for member in members]))
        errors: Tensor = (network(features) - wanted).abs()
        return (errors @ torch.tensor([3.0, 1.0, 1.0, 0.5, 0.5])).mean()

    return _fit(table, table.chances, loss, _STUDENT_WIDTHS, weight_decay=0.0, seed=_MEMBERS)


def _together(outputs: Tensor) -> Tensor:
    """Return the members' mean outputs, with a wider interval where they disagree."""
    mean = outputs.mean(dim=0)
    disagreement = _NINE_IN_TEN * outputs[:, :, :1].std(dim=0)
    mean[:, 1:3] = mean[:, 1:3].exp().hypot(disagreement).log()
    return mean


def _fit(
    table: Table,
    chances: Tensor,
    loss: Callable[[nn.Module, Tensor, Tensor], Tensor],
    widths: tuple[int, int],
    weight_decay: float,
    seed: int,
) -> nn.Sequential:
    torch.manual_seed(seed)
    first, second = widths
    network = nn.Sequential(
        nn.Linear(table.features.shape[1], first),
        nn.SiLU(),
        nn.Linear(first, second),
        nn.SiLU(),
        nn.Linear(second, 5),
    )
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, total_steps=_STEPS)
    for rows in torch.multinomial(chances, _STEPS * _BATCH, replacement=True).split(_BATCH):
        features = table.features[rows]
        optimizer.zero_grad()
        loss(network, features + _INPUT_NOISE * torch.randn_like(features), rows).backward()
        optimizer.step()
        schedule.step()
    return network


def _quantiles(outputs: Tensor) -> Tensor:
    middle = outputs[:, 0]
    return torch.stack([middle - outputs[:, 1].exp(), middle, middle + outputs[:, 2].exp()], dim=1)


@torch.no_grad()
def _widening(network: nn.Module, table: Table) -> float:
    """Return the log of the factor by which the intervals must grow to hold unseen runs' truth."""
    is_unseen = table.folds == _HELD_OUT
    outputs = network(table.features[is_unseen])
    errors = table.distances[is_unseen] - outputs[:, 0]
    reach = torch.where(errors < 0, outputs[:, 1], outputs[:, 2]).exp()
    return math.log((errors.abs() / reach).quantile(_COVERAGE))


def _as_matrix(layer: nn.Linear) -> np.ndarray:
    return torch.cat([layer.weight.T, layer.bias[None]]).detach().double().numpy()
