"""Say how the clients' data differs besides its label mix, where there is evidence of that.

Other inputs and other labelling rules often leave the same marks on a model, so either is named
only on evidence that the other does not give.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.findings.client_table import ClientTable, RowLimits
from flwr_nmi.findings.finding import Finding
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.metrics.pairs import OwnPairs
from flwr_nmi.records.reports import Difference, RoundReport

_LIMITS = RowLimits(returning=1_000, newcomers=100)


@dataclass(frozen=True)
class DifferenceMemory:
    """Each client's mean loss of AUC, and how far it has lately turned a pair of classes round."""

    rounds: int = 0
    clients: ClientTable = field(default_factory=ClientTable)


def find_differences(
    memory: DifferenceMemory, now: Measurements, report: RoundReport
) -> tuple[DifferenceMemory, RoundReport]:
    if report.run_faults:  # the clients' models show the fault, and not their data
        return DifferenceMemory(), report
    sizes = {name: s.num_examples for name, s in report.clients.items() if s.num_examples}
    pairs = {
        name: own
        for name, own in now.profiles.pairs.items()
        if sizes.get(name, th.OVERFITTING) >= th.OVERFITTING
    }
    if pairs:
        memory = DifferenceMemory(memory.rounds + 1, _add_round(memory, pairs))
    found = dict(islice(_evidence(memory, now, report), 1))
    if sizes and (ratio := max(sizes.values()) / min(sizes.values())) >= th.UNEQUAL_SIZES:
        found[Difference.SIZES] = (
            f"the largest client has {ratio:,.0f} times the smallest's samples"
        )
    return memory, replace(report, differences=found)


def _add_round(memory: DifferenceMemory, pairs: Mapping[str, OwnPairs]) -> ClientTable:
    """In its first turns every client gains, which would hide a loss, so the mean starts later."""
    names, table = list(pairs), memory.clients
    loss = [own.mean_auc(own.start) - own.mean_auc(own.client) for own in pairs.values()]
    turned = [own.turned(is_trained=memory.rounds > 0).max() for own in pairs.values()]
    usual, turns = table.recall("loss", names), table.turns_of(names) + 1
    columns = {
        "loss": usual
        + (loss - usual) / np.clip(turns - th.FIRST_ESTIMATE + 1, 1, th.DIFFERENCE_TURNS),
        "turned": np.maximum(th.TURNED_DECAY * table.recall("turned", names), turned),
    }
    rows = {name: column.astype(np.float32) for name, column in columns.items()}
    return table.written(memory.rounds, names, _LIMITS, **rows)


def _evidence(
    memory: DifferenceMemory, now: Measurements, report: RoundReport
) -> Iterator[tuple[Difference, str]]:
    """The most telling first."""
    names = memory.clients.names if memory.rounds >= th.FIRST_ESTIMATE else ()
    loss, turned = (memory.clients.recall(column, names) for column in ("loss", "turned"))
    count, needed = len(names), max(th.FEWEST_DIFFERING, th.LEAST_DIFFERING * len(names))
    if (clients := (turned > th.PLAINLY_TURNED).sum()) >= needed:
        text = f"{clients:,} of {count:,} clients mix up classes that the public labels tell apart"
        yield Difference.LABELLING, text
    if (ratio := _variance_ratio(now)) >= th.UNEQUAL_VARIANCES:
        text = f"the variances in their first BatchNorm layer differ by a factor of {ratio:,.1f}"
        yield Difference.INPUTS, text
    if (clients := ((loss > th.LOST_AUC) | (turned > th.TURNED)).sum()) >= needed:
        text = (
            f"at {clients:,} of {count:,} clients, training loses skill on the client's own classes"
        )
        yield Difference.INPUTS_OR_LABELLING, text
    if report.groups:
        text = f"they fall into {len(report.groups)} groups that pull the model apart"
        yield Difference.INPUTS_OR_LABELLING, text


def _variance_ratio(now: Measurements) -> float:
    """Label skew moves the layer's means as much as a scanner does, but not its overall scale."""
    samples = [c.sample for c in now.clients.values() if c.sample and len(c.sample.variances)]
    scales = np.sort([np.log(s.variances).mean() for s in samples if s.variances.min() > 0])
    trimmed = len(scales) // 10
    return float(np.exp(scales[-1 - trimmed] - scales[trimmed])) if len(scales) else 1.0


DIFFERENCES = Finding(
    "differences", "compare the clients' data", DifferenceMemory, find_differences
)
