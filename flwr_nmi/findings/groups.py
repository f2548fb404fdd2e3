"""How the clients relate: groups that pull the model one way, what differs, and their NMI."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np
from scipy.stats import entropy

from flwr_nmi import thresholds as th
from flwr_nmi.findings.client_table import ClientTable, RowLimits
from flwr_nmi.findings.finding import Finding, NoMemory
from flwr_nmi.measuring.measurements import Measurements, Profiles
from flwr_nmi.metrics.arrays import Floats, Labels
from flwr_nmi.metrics.information import Overlap
from flwr_nmi.metrics.partitions import partitions, unit_rows
from flwr_nmi.records.reports import Difference, RoundReport

_MOST_CLUSTERED = 96  # the others join the nearest group, which keeps the cost linear
_LIMITS = RowLimits(returning=1_000, newcomers=100)
_MOST_CLIENTS = 20  # the time and the log grow with their square
_DECIMALS = 4


@dataclass(frozen=True)
class GroupMemory:
    """Each client's sums over its turns, with exponential decay.

    `classes` is how many equal ones would have the entropy of the model's mean prediction.
    """

    rounds: int = 0
    clients: ClientTable = field(default_factory=ClientTable)
    classes: float = 2.0


def find_groups(
    memory: GroupMemory, report: RoundReport, profiles: Profiles
) -> tuple[GroupMemory, RoundReport]:
    if report.run_faults:  # the clients' updates show the fault, and not their data
        return GroupMemory(), report
    if len(profiles.clients) > 2:  # two clients always lie on opposite sides of their mean
        classes = math.exp(entropy(profiles.prior))
        memory = GroupMemory(memory.rounds + 1, _add_round(memory, report, profiles), classes)
    clients = memory.clients
    if memory.rounds < th.FIRST_ESTIMATE or len(clients.names) < th.FEWEST_TO_GROUP:
        return memory, report
    labels = _label(clients, memory.classes)
    if labels is None:
        return memory, report
    members: dict[int, list[str]] = {}
    for name, label in sorted(zip(clients.names, labels.tolist(), strict=True)):
        members.setdefault(label, []).append(name)
    groups = [tuple(names) for names in members.values() if len(names) > 1]
    named = {p.client for p in report.problems if p.is_of_drift} if report.ongoing else set()
    if len(groups) == 2 and any(len(set(group) - named) < 2 for group in groups):
        return memory, report  # they are just the alerted clients and their like, and the rest
    return memory, replace(report, groups=tuple(sorted(groups, key=lambda g: (-len(g), g))))


def _add_round(memory: GroupMemory, report: RoundReport, profiles: Profiles) -> ClientTable:
    names, found = list(profiles.clients), profiles.clients.values()
    sketches = np.array([p.sketch for p in found])
    shares = np.array([p.share_change for p in found])
    latest = {
        "direction": unit_rows(sketches - sketches.mean(axis=0)).astype(np.float16),
        "shares": (shares - shares.mean(axis=0)).astype(np.float32),
        "unexplained": np.array([p.unexplained for p in found], np.float32),
        "weight": np.ones(len(names), np.float32),
    }
    for column, new in latest.items():
        new += th.GROUP_DECAY * memory.clients.recall(column, names, new.shape[1:])
    sizes = np.log([report.clients[name].num_examples or 1 for name in names], dtype=np.float32)
    return memory.clients.written(memory.rounds, names, _LIMITS, log_size=sizes, **latest)


def _label(clients: ClientTable, classes: float) -> Labels | None:
    """Each client's group, if the clients with the most turns fall into distinct ones."""
    known = np.argsort(clients.columns["weight"], kind="stable")[-_MOST_CLUSTERED:]
    weights = clients.columns["weight"][known]
    shares = clients.columns["shares"][known] / weights[:, None]
    unexplained = float((clients.columns["unexplained"][known] / weights).mean())
    sizes = clients.recall("log_size", clients.names)[known]  # 0 where a client does not say
    if unexplained < th.LEAST_TO_GROUP or 0 < np.median(sizes) < math.log(th.TINY_CLIENT):
        return None
    needed = th.SILHOUETTE + th.SILHOUETTE_FOR_ONE_TURN / float(weights.mean())
    needed += float(np.interp(classes, *th.SILHOUETTE_BY_CLASSES))

    directions = unit_rows(clients.columns["direction"][known].astype(np.float32))
    splits = partitions(directions, min(th.MOST_GROUPS, len(known) // 2))
    more = th.SILHOUETTE_FOR_SIZES
    clear = (s for s in splits if s[0] >= needed + more * _go_by_size(sizes, s[1]))
    labels = _simplest([split for split in clear if _are_distinct(directions, split[1])])
    if labels is None or (np.bincount(labels) > 1).sum() < 2:
        return None
    if _mix_distance(shares, labels) > th.MOST_FROM_LABELS * unexplained:
        return None
    centres = unit_rows(_group_means(directions, labels))
    everyone: Labels = (clients.columns["direction"].astype(np.float32) @ centres.T).argmax(axis=1)
    everyone[known] = labels
    return everyone


def _simplest(splits: Sequence[tuple[float, Labels]]) -> Labels | None:
    """The fewest groups that score nearly the best: a few clients always agree by chance."""
    best = max((score for score, _ in splits), default=0.0)
    return next((labels for score, labels in splits if score >= best - th.SILHOUETTE_GAIN), None)


def _go_by_size(log_sizes: Floats, labels: Labels) -> bool:
    """Larger clients take more steps, so they move the model alike whatever their data."""
    between = _group_means(log_sizes, labels)[labels].var()
    return bool(between > max(th.MOST_FROM_SIZES * log_sizes.var(), th.SIZE_SPREAD**2))


def _are_distinct(directions: Floats, labels: Labels) -> bool:
    """A silhouette has no scale, so it would also split clients that all but agree."""
    centres = unit_rows(_group_means(directions, labels))
    return bool(np.triu(centres @ centres.T, 1).max() < th.MOST_ALIKE)


def _mix_distance(shares: Floats, labels: Labels) -> float:
    """How much of the groups' difference comes from their label mixes."""
    return float(np.abs(_group_means(shares, labels)[labels]).sum(axis=1).mean()) / 2


def _group_means(rows: Floats, labels: Labels) -> Floats:
    return np.array([rows[labels == label].mean(axis=0) for label in range(labels.max() + 1)])


GROUPS: Finding[GroupMemory] = Finding(
    "groups",
    "look for groups",
    GroupMemory,
    lambda memory, now, report: (
        (memory, report) if now.settings.stand_in else find_groups(memory, report, now.profiles)
    ),
)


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


def find_differences(
    memory: NoMemory, now: Measurements, report: RoundReport
) -> tuple[NoMemory, RoundReport]:
    """Groups alone are no evidence: clients with like data form some too."""
    if report.run_faults:  # the clients' models show the fault, and not their data
        return memory, report
    found = {}
    if (ratio := _variance_ratio(now)) >= th.UNEQUAL_VARIANCES:
        text = f"the variances in their first BatchNorm layer differ by a factor of {ratio:,.1f}"
        found[Difference.INPUTS] = text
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
