"""NMI between the clients themselves."""

from dataclasses import replace
from itertools import combinations

from flwr_nmi.findings.finding import Finding, NoMemory
from flwr_nmi.measuring.measurements import Measurements
from flwr_nmi.metrics.information import Overlap
from flwr_nmi.records.reports import RoundReport

_MOST_CLIENTS = 20  # the time and the log grow with their square
_DECIMALS = 4


def compare_peers(
    memory: NoMemory, now: Measurements, report: RoundReport
) -> tuple[NoMemory, RoundReport]:
    """Each client's embedding has been clustered already, so no model is run."""
    found = ((name, client.partition) for name, client in sorted(now.clients.items()))
    partitions = {name: partition for name, partition in found if partition is not None}
    if not (now.settings.per_client and 2 <= len(partitions) <= _MOST_CLIENTS):
        return memory, report
    peers: dict[str, dict[str, float]] = {name: {} for name in partitions}
    for a, b in combinations(partitions, 2):
        overlap = Overlap(partitions[a], partitions[b])
        if not overlap.has_one_cluster:
            value = round(overlap.nmi(now.settings.clustering.average), _DECIMALS)
            peers[a][b] = peers[b][a] = value
    clients = {name: replace(s, peer_nmi=peers.get(name)) for name, s in report.clients.items()}
    return memory, replace(report, clients=clients)


PEERS = Finding("peers", "compare the clients with each other", NoMemory, compare_peers)
