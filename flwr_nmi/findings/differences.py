"""Say how the clients' data differs besides its label mix, where there is evidence of that.

Other inputs and other labelling rules leave the same marks on a model's outputs, so the two are
told apart only where BatchNorm's statistics show the inputs.
"""

from dataclasses import replace

import numpy as np

from flwr_nmi import thresholds as th
from flwr_nmi.findings.finding import Finding, NoMemory
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.records.reports import Difference, RoundReport


def find_differences(
    memory: NoMemory, now: Measurements, report: RoundReport
) -> tuple[NoMemory, RoundReport]:
    if report.run_faults:  # the clients' models show the fault, and not their data
        return memory, report
    found = {}
    if (ratio := _variance_ratio(now)) >= th.UNEQUAL_VARIANCES:
        text = f"the variances in their first BatchNorm layer differ by a factor of {ratio:,.1f}"
        found[Difference.INPUTS] = text
    elif report.groups:
        text = f"they fall into {len(report.groups)} groups that pull the model apart"
        found[Difference.INPUTS_OR_LABELLING] = text
    sizes = [score.num_examples for score in report.clients.values() if score.num_examples]
    if sizes and (ratio := max(sizes) / min(sizes)) >= th.UNEQUAL_SIZES:
        text = f"the largest client has {ratio:,.0f} times the smallest's samples"
        found[Difference.SIZES] = text
    return memory, replace(report, differences=found)


def _variance_ratio(now: Measurements) -> float:
    """Label skew moves the layer's means as much as a scanner does, but not its overall scale."""
    samples = [c.sample for c in now.clients.values() if c.sample and len(c.sample.variances)]
    scales = np.sort([np.log(s.variances).mean() for s in samples if s.variances.min() > 0])
    trimmed = len(scales) // 10
    return float(np.exp(scales[-1 - trimmed] - scales[trimmed])) if len(scales) else 1.0


DIFFERENCES = Finding("differences", "compare the clients' data", NoMemory, find_differences)
