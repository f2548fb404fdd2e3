"""Compare the clients with each other: what differs in their data, and their NMI."""

from collections.abc import Container
from itertools import combinations

import numpy as np

from flwr_nmi.findings.heterogeneity.gathering import broken_clients
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.metrics.information import Overlap
from flwr_nmi.records.reports import Difference
from flwr_nmi.tracker import Tracker

_MOST_CLIENTS = 20  # whose pairs are compared: the time and the log grow with their square
_DECIMALS = 4


def compare_peers(now: Measurements) -> dict[str, dict[str, float]]:
    """Return the NMI of each pair of clients. They are clustered already, so no model is run."""
    partitions = {
        name: client.partition
        for name, client in sorted(now.clients.items())
        if client.partition is not None
    }
    if not (now.settings.per_client and 2 <= len(partitions) <= _MOST_CLIENTS):
        return {}
    peers: dict[str, dict[str, float]] = {name: {} for name in partitions}
    for a, b in combinations(partitions, 2):
        overlap = Overlap(partitions[a], partitions[b])
        if not overlap.has_one_cluster:
            value = round(overlap.nmi(now.settings.clustering.average), _DECIMALS)
            peers[a][b] = value
            peers[b][a] = value
    return peers


_UNEQUAL_SIZES = 4.0  # the largest client's samples over the smallest's
UNEQUAL_VARIANCES = 2.1  # the same for the variances in the first BatchNorm layer


def find_differences(now: Measurements, tracker: Tracker) -> dict[Difference, str]:
    """Return each difference with its evidence. Groups are none: like clients form some too."""
    if tracker.run_faults:  # the clients' models show the fault, and not their data
        return {}
    found = {}
    if (ratio := _variance_ratio(now, broken_clients(tracker.problems))) >= UNEQUAL_VARIANCES:
        text = f"the variances in their first BatchNorm layer differ by a factor of {ratio:,.1f}"
        found[Difference.INPUTS] = text
    sizes = [score.num_examples for score in now.scores.clients.values() if score.num_examples]
    if sizes and (ratio := max(sizes) / min(sizes)) >= _UNEQUAL_SIZES:
        text = f"the largest client has {ratio:,.0f} times the smallest's samples"
        found[Difference.SIZES] = text
    return found


def _variance_ratio(now: Measurements, left_out: Container[str]) -> float:
    """Return how far the clients' first BatchNorm variances lie apart, as a factor.

    Label skew moves that layer's means as much as a scanner does, but not its overall scale.
    """
    sound = (client for name, client in now.clients.items() if name not in left_out)
    variances = [client.sample.variances for client in sound if client.sample]
    scales = np.sort([np.log(each).mean() for each in variances if len(each) and each.min() > 0])
    trimmed = len(scales) // 10
    return float(np.exp(scales[-1 - trimmed] - scales[trimmed])) if len(scales) else 1.0
