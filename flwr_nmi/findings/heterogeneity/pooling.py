"""Pool the evidence over rounds, to tell what lasts in a client from one round's noise."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from flwr_nmi.findings.client_table import ClientTable, RowLimits
from flwr_nmi.findings.heterogeneity.evidence import RoundEvidence, Source
from flwr_nmi.metrics.arrays import Floats

TURN_DECAY = 0.7  # the weight of a client's turn against its next, and of a round's figures
_ROUND_DECAY = 0.85  # what a client's weight shrinks to in each round that it is not seen
_LIMITS = RowLimits(returning=400, newcomers=100)
_TINY = 1e-12

Turns = TypeVar("Turns", float, Floats)


@dataclass(frozen=True)
class PooledEvidence:
    """The rounds so far, with later ones counting more.

    For each measure, `clients` has a client's decayed sums, sums of squares and turns.
    """

    source: Source | None = None
    rounds: int = 0
    clients: ClientTable = field(default_factory=ClientTable)
    figures: Mapping[str, float] = field(default_factory=dict)

    def after(self, latest: RoundEvidence) -> "PooledEvidence":
        past = self if self.source is latest.source else PooledEvidence()
        names = latest.names
        columns = {}
        for measure, rows in latest.deviations.items():
            sums = past.clients.recall(measure, names, rows.shape[1:])
            squares = past.clients.recall(f"squares of {measure}", names)
            turns = past.clients.recall(f"turns of {measure}", names)
            squares = TURN_DECAY * squares + np.square(rows).mean(axis=1)
            columns[measure] = (TURN_DECAY * sums + rows).astype(np.float16)
            columns[f"squares of {measure}"] = squares.astype(np.float32)
            columns[f"turns of {measure}"] = turns + 1
        share = 1 / total_weight(past.rounds + 1)
        figures = {
            name: share * value + (1 - share) * past.figures.get(name, value)
            for name, value in latest.figures.items()
        }
        clients = past.clients.with_rows(past.rounds, names, _LIMITS, **columns)
        return PooledEvidence(latest.source, past.rounds + 1, clients, figures)


@dataclass(frozen=True)
class PooledMeasure:
    """One measure of how each client deviates from the others."""

    means: Floats  # a row a client, over its turns
    sizes: Floats  # the mean square of each row
    lasting_share: float  # of the variance between clients, that is no noise
    noise_left: float  # the share of one turn's noise that is still in the means
    repeats: float  # how many turns' worth of evidence there is about the noise


@dataclass(frozen=True)
class Pool:
    """The clients that have been seen. Their `weights` sum to 1, and favour those seen lately."""

    names: tuple[str, ...]
    weights: Floats
    measures: Mapping[str, PooledMeasure]


def pool_of(evidence: PooledEvidence, measures: list[str], left_out: Container[str] = ()) -> Pool:
    """Average each client's evidence over its turns, for these measures."""
    table = evidence.clients
    rows = [row for row, name in enumerate(table.names) if name not in left_out]
    last_seen = table.last_seen[rows]
    weights = _ROUND_DECAY ** (last_seen.max() - last_seen)
    weights /= weights.sum()
    pooled = {
        measure: _pooled(
            table.columns[measure][rows].astype(np.float32),
            table.columns[f"squares of {measure}"][rows],
            table.columns[f"turns of {measure}"][rows],
            weights,
        )
        for measure in measures
    }
    return Pool(tuple(table.names[row] for row in rows), weights, pooled)


def _pooled(sums: Floats, squares: Floats, turns: Floats, weights: Floats) -> PooledMeasure:
    """Split the variance into what differs between clients, and between a client's turns."""
    turns = np.maximum(turns, 1, dtype=np.float64)
    total = total_weight(turns)
    noise_left = total_weight(turns, TURN_DECAY**2) / total**2
    freedom = float(weights @ (total * (1 - noise_left)))
    means = sums / total[:, None]
    sizes = np.square(means).mean(axis=1)
    noise = float(weights @ np.maximum(squares - sizes * total, 0)) / max(freedom, _TINY)
    lasting = float(weights @ (sizes - noise_left * noise))
    has_returned = turns.max() > 1
    lasting_share = max(lasting / (lasting + noise + _TINY), -0.3) if has_returned else 0.5
    repeats = max(freedom, 0) / float(weights.max())
    return PooledMeasure(means, sizes, lasting_share, float(weights @ noise_left), repeats)


def total_weight(turns: Turns, decay: float = TURN_DECAY) -> Turns:
    """Return 1 + decay + decay² and so on, with a term for each turn."""
    total: Turns = (1 - decay**turns) / (1 - decay)
    return total
