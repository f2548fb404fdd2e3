"""Say how the sites' data differs besides its label mix, where there is evidence of that.

The constants were chosen on the validation study's tuning runs.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from flwr_nmi.findings.client_table import ClientTable, RowLimits
from flwr_nmi.findings.finding import Finding
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.metrics.pairs import OwnPairs
from flwr_nmi.records.reports import Difference, RoundReport

_FIRST_ROUND = 3
_UNEQUAL_SIZES, _UNEQUAL_VARIANCES = 4.0, 1.9  # the largest over the smallest
_LOST_SKILL = 0.007  # in AUC, on a site's own classes
_MIXED_UP, _NOT_MIXED_UP = 1.5, 1.1  # the most that a site has turned a pair round
_FEWEST_SITES, _LEAST_SHARE = 2, 0.2  # fewer sites than these are a matter for the alerts
_FEWEST_SAMPLES = 50  # a smaller site loses skill by overfitting alone
_TURNS_POOLED, _DECAY = 8, 0.95
_LIMITS = RowLimits(returning=1_000, newcomers=100)


@dataclass(frozen=True)
class DifferenceMemory:
    """Each site's mean loss of AUC, and how far it has lately turned a pair of classes round."""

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
        if sizes.get(name, _FEWEST_SAMPLES) >= _FEWEST_SAMPLES
    }
    if pairs:
        memory = DifferenceMemory(memory.rounds + 1, _add_round(memory, pairs))
    found = _by_labels(memory.clients) if memory.rounds >= _FIRST_ROUND else {}
    found = found or _by_batch_norm(now)
    if report.groups and not found:
        text = f"the sites fall into {len(report.groups)} groups that pull the model apart"
        found = {Difference.INPUTS_OR_LABELLING: text}
    if sizes and (ratio := max(sizes.values()) / min(sizes.values())) >= _UNEQUAL_SIZES:
        found[Difference.SIZES] = f"the largest site has {ratio:,.0f} times the smallest's samples"
    return memory, replace(report, differences=found)


def _add_round(memory: DifferenceMemory, pairs: Mapping[str, OwnPairs]) -> ClientTable:
    """In the first rounds every site gains, which would hide a loss, so a gain counts as none."""
    names, table = list(pairs), memory.clients
    loss = [max(o.mean_auc(o.start) - o.mean_auc(o.client), 0) for o in pairs.values()]
    turned = [own.turned(is_trained=memory.rounds > 0).max() for own in pairs.values()]
    usual, turns = table.recall("loss", names), table.turns_of(names)
    columns = {
        "loss": usual + (loss - usual) / np.minimum(turns + 1, _TURNS_POOLED),
        "turned": np.maximum(_DECAY * table.recall("turned", names), turned),
    }
    rows = {name: column.astype(np.float32) for name, column in columns.items()}
    return table.written(memory.rounds, names, _LIMITS, **rows)


def _by_labels(sites: ClientTable) -> dict[Difference, str]:
    count, turned = len(sites.names), sites.columns["turned"]
    needed = max(_FEWEST_SITES, _LEAST_SHARE * count)
    if (mixed_up := int((turned > _MIXED_UP).sum())) >= needed:
        text = f"{mixed_up:,} of {count:,} sites mix up classes that the public labels tell apart"
        return {Difference.LABELLING: text}
    if (losing := int((sites.columns["loss"] > _LOST_SKILL).sum())) >= needed:
        is_unclear = (turned > _NOT_MIXED_UP).sum() >= needed
        text = f"at {losing:,} of {count:,} sites, training loses skill on the site's own classes"
        return {Difference.INPUTS_OR_LABELLING if is_unclear else Difference.INPUTS: text}
    return {}


def _by_batch_norm(now: Measurements) -> dict[Difference, str]:
    """Label skew moves the layer's means as much as a scanner does, but not its overall scale."""
    samples = [c.sample for c in now.clients.values() if c.sample and len(c.sample.variances)]
    scales = np.sort([np.log(s.variances).mean() for s in samples if s.variances.min() > 0])
    if len(scales) < 2:
        return {}
    trimmed = len(scales) // 10
    ratio = float(np.exp(scales[-1 - trimmed] - scales[trimmed]))
    text = f"the variances in the sites' first BatchNorm layer differ by a factor of {ratio:,.1f}"
    return {Difference.INPUTS: text} if ratio >= _UNEQUAL_VARIANCES else {}


DIFFERENCES = Finding("differences", "compare the sites' data", DifferenceMemory, find_differences)
