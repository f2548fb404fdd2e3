"""Which federations each part of the study runs.

A full grid would take days, so the data set and the split are dealt out in turn, and the model,
the training, the start and the participation are drawn at random for each federation.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, product

import numpy as np

from benchmarks.validation.corpora import CORPORA, FEW_CLASSES, NEVER_TUNED_ON
from benchmarks.validation.federation import FIRST_TUNING_SEED, Setup
from benchmarks.validation.training import BARELY, ORDINARY

ALPHAS = (None, 5.0, 1.0, 0.3, 0.1)
_SIZES = ((10, 10), (20, 6))  # clients, and how many are sampled


@dataclass(frozen=True)
class Job:
    setup: Setup
    rounds: int


def studies(tuning: bool) -> dict[str, list[Job]]:
    """Tuning uses other seeds and groupings, and never sees two of the data sets."""

    def draw(
        study: str,
        datasets: Sequence[str],
        alphas: Sequence[float | None],
        repeats: int,
        trainings: Sequence[str] = tuple(ORDINARY),
    ) -> list[Setup]:
        rng = np.random.default_rng(list(f"{study} {tuning}".encode()))
        allowed = [name for name in datasets if not (tuning and name in NEVER_TUNED_ON)]
        grid = product(range(repeats), allowed, alphas)
        return [
            Setup(
                dataset,
                str(rng.choice(CORPORA[dataset].models)),
                alpha,
                bool(rng.integers(2)),
                *_SIZES[rng.integers(2)],
                seed=number + FIRST_TUNING_SEED * tuning,
                training=str(rng.choice(trainings)),
            )
            for number, (_, dataset, alpha) in enumerate(grid)
        ]

    main = ["fashion", "digits"]
    table = "letters" if tuning else "satellite"
    others = [name for name in CORPORA if name not in (*main, *FEW_CLASSES)]
    groupings = ["3 rotations", "2 label rules", "4 label shifts"]
    if not tuning:
        groupings = ["3 label rules", "3 scanners", "2 scanners"]
    grouped = zip(
        draw("groups", [*main, table], (None, 0.5), 9), _in_sixes(groupings), strict=False
    )
    sets = zip(draw("sets", [*main, table], (None,), 6), cycle((2, 3, 5, 3, 5, 2, 5)), strict=False)
    return {
        "skew": [Job(setup, 10) for setup in draw("skew", main, ALPHAS, 12)],
        "other data": [Job(setup, 5) for setup in draw("other data", others, ALPHAS, 6)],
        "barely": [Job(s, 10) for s in draw("barely", [*main, table], ALPHAS, 5, list(BARELY))],
        "groups": [
            Job(replace(setup, clients=12, sampled=12, grouping=grouping), 10)
            for setup, grouping in grouped
        ],
        "label sets": [
            Job(replace(setup, clients=10, sampled=10, grouping=f"{count} label sets"), 10)
            for setup, count in sets
        ],
    }


def _in_sixes(names: Sequence[str]) -> "cycle[str]":
    """Each name lasts for one pass over the three data sets and the two splits."""
    return cycle(name for name in names for _ in range(6))
