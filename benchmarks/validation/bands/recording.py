"""Keep a federation's raw outputs, which outlive any change to the rules."""

from dataclasses import dataclass

import numpy as np

from benchmarks.models import State
from benchmarks.validation.bands.design import Design
from benchmarks.validation.bands.federation import Federation, split_rows
from benchmarks.validation.bands.sources import load_source
from benchmarks.validation.bands.splits import Counts
from flwr_nmi.metrics.arrays import Floats, Labels

_MOST_UNITS = 2_000  # pixels or tokens


@dataclass(frozen=True)
class RecordedRound:
    """Each model's outputs have a row for each sample, pixel or token."""

    number: int
    start: Floats
    end: Floats
    replies: dict[str, Floats]
    sizes: dict[str, int]
    counts: Counts


@dataclass(frozen=True)
class Recording:
    design: Design
    task: str
    rounds: list[RecordedRound]


def record(design: Design) -> Recording:
    federation = Federation(design)
    task = federation.source.task
    inputs = federation.watched_inputs

    def outputs(state: State) -> Floats:
        values = federation.predict(state, inputs)
        if task == "segmentation":
            values = values.movedim(1, -1)
        units: Floats = values.flatten(0, -2).numpy()
        return units[_kept(len(units))]

    rounds: list[RecordedRound] = []
    for played in federation.rounds():
        start = rounds[-1].end if rounds else outputs(played.start)
        replies = {name: outputs(state) for name, state in played.replies.items()}
        end = outputs(played.end)
        rounds.append(
            RecordedRound(played.number, start, end, replies, played.sizes, played.counts)
        )
    return Recording(design, task, rounds)


def recorded_targets(design: Design) -> Floats:
    """Return the public target of each row of the recorded outputs, as `Outputs.grade` takes it."""
    public_rows, *_ = split_rows(design)
    targets = load_source(design.source).targets[public_rows]
    rows = targets if targets.is_floating_point() else targets.reshape(-1, 1)
    units: Floats = rows.double().numpy()
    return units[_kept(len(units))]


def _kept(units: int) -> Labels:
    return np.random.default_rng(0).permutation(units)[:_MOST_UNITS]
