"""Find groups of clients that pull the model one way, for another reason than their labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.stats import entropy

from flwr_nmi.findings.client_table import ClientTable, RowLimits
from flwr_nmi.measuring.measurements import Profiles
from flwr_nmi.metrics.arrays import Floats, Labels
from flwr_nmi.metrics.partitions import partitions, unit_rows
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.tracker import Tracker

_MOST_CLUSTERED = 96  # the others join the nearest group, which keeps the cost linear
_LIMITS = RowLimits(returning=1_000, newcomers=100)


@dataclass(frozen=True)
class GroupMemory:
    """Each client's sums over its turns, with exponential decay.

    `classes` is how many equal ones would have the entropy of the model's mean prediction.
    """

    rounds: int = 0
    clients: ClientTable = field(default_factory=ClientTable)
    classes: float = 2.0


@dataclass(frozen=True)
class Groups:
    """The new memory, and the `members` of each group, the largest group first."""

    memory: GroupMemory
    members: tuple[tuple[str, ...], ...] = ()


_FIRST_ESTIMATE = 3  # scored rounds before a client's pull can be told from one round's noise
_FEWEST_TO_GROUP = 4  # clients


def find_groups(
    memory: GroupMemory, scores: RoundReport, profiles: Profiles, tracker: Tracker
) -> Groups:
    """Add the round to each client's direction, and split the clients if those fall apart."""
    if tracker.run_faults:  # the clients' updates show the fault, and not their data
        return Groups(GroupMemory())
    if len(profiles.clients) > 2:  # two clients always lie on opposite sides of their mean
        classes = math.exp(entropy(profiles.prior))
        memory = GroupMemory(memory.rounds + 1, _add_round(memory, scores, profiles), classes)
    clients = memory.clients
    if memory.rounds < _FIRST_ESTIMATE or len(clients.names) < _FEWEST_TO_GROUP:
        return Groups(memory)
    labels = _label(clients, memory.classes)
    if labels is None:
        return Groups(memory)
    members: dict[int, list[str]] = {}
    for name, label in sorted(zip(clients.names, labels.tolist(), strict=True)):
        members.setdefault(label, []).append(name)
    groups = [tuple(names) for names in members.values() if len(names) > 1]
    named = set()
    if tracker.harmful:
        named = {problem.client for problem in tracker.problems if problem.is_of_drift}
    if len(groups) == 2 and any(len(set(group) - named) < 2 for group in groups):
        return Groups(memory)  # they are just the alerted clients and their like, and the rest
    return Groups(memory, tuple(sorted(groups, key=lambda group: (-len(group), group))))


_GROUP_DECAY = 0.85  # the weight of a client's turn against its next


def _add_round(memory: GroupMemory, report: RoundReport, profiles: Profiles) -> ClientTable:
    names = list(profiles.clients)
    found = profiles.clients.values()
    sketches = np.array([profile.sketch for profile in found])
    shares = np.array([profile.share_change for profile in found])
    latest = {
        "direction": unit_rows(sketches - sketches.mean(axis=0)).astype(np.float16),
        "shares": (shares - shares.mean(axis=0)).astype(np.float32),
        "unexplained": np.array([profile.unexplained for profile in found], np.float32),
        "weight": np.ones(len(names), np.float32),
    }
    for column, new in latest.items():
        new += _GROUP_DECAY * memory.clients.recall(column, names, new.shape[1:])
    sizes = np.log([report.clients[name].num_examples or 1 for name in names], dtype=np.float32)
    return memory.clients.with_rows(memory.rounds, names, _LIMITS, log_size=sizes, **latest)


_TINY_CLIENT = 30  # samples: a smaller client differs from the others by chance alone
_MOST_GROUPS = 8  # that are looked for
_SILHOUETTE = 0.30  # that groups need
_SILHOUETTE_FOR_ONE_TURN = 0.45  # is added to that, divided by the turns seen
_SILHOUETTE_BY_CLASSES = (2.0, 3.0, 5.0), (0.2, 0.15, 0.0)  # for so few classes, so much is added
_SILHOUETTE_FOR_SIZES = 0.25  # is added where the groups go by the clients' sizes
_MOST_FROM_LABELS = 1.2  # the groups' gap in predictions, over the unexplained shift
_LEAST_TO_GROUP = 0.015  # the unexplained shift below which no groups are looked for


def _label(clients: ClientTable, classes: float) -> Labels | None:
    """Return each client's group, if the clients with the most turns fall into distinct ones."""
    known = np.argsort(clients.columns["weight"], kind="stable")[-_MOST_CLUSTERED:]
    weights = clients.columns["weight"][known]
    shares = clients.columns["shares"][known] / weights[:, None]
    unexplained = float((clients.columns["unexplained"][known] / weights).mean())
    sizes = clients.recall("log_size", clients.names)[known]  # 0 where a client does not say
    if unexplained < _LEAST_TO_GROUP or 0 < np.median(sizes) < math.log(_TINY_CLIENT):
        return None
    needed = _SILHOUETTE + _SILHOUETTE_FOR_ONE_TURN / float(weights.mean())
    needed += float(np.interp(classes, *_SILHOUETTE_BY_CLASSES))

    directions = unit_rows(clients.columns["direction"][known].astype(np.float32))
    splits = partitions(directions, min(_MOST_GROUPS, len(known) // 2))
    clear = []
    for silhouette, split in splits:
        more = _SILHOUETTE_FOR_SIZES if _go_by_size(sizes, split) else 0
        if silhouette >= needed + more and _are_distinct(directions, split):
            clear.append((silhouette, split))
    labels = _simplest(clear)
    if labels is None or (np.bincount(labels) > 1).sum() < 2:
        return None
    if _mix_distance(shares, labels) > _MOST_FROM_LABELS * unexplained:
        return None
    centres = unit_rows(_group_means(directions, labels))
    everyone: Labels = (clients.columns["direction"].astype(np.float32) @ centres.T).argmax(axis=1)
    everyone[known] = labels
    return everyone


_SILHOUETTE_GAIN = 0.03  # that more groups must have over fewer


def _simplest(splits: Sequence[tuple[float, Labels]]) -> Labels | None:
    """Return the fewest groups that score nearly the best: a few clients always agree by chance."""
    best = max((score for score, _ in splits), default=0.0)
    return next((labels for score, labels in splits if score >= best - _SILHOUETTE_GAIN), None)


_MOST_FROM_SIZES = 0.5  # of the variance in log size lies between groups that go by size
_SIZE_SPREAD = 0.25  # the spread in log size that such groups also have


def _go_by_size(log_sizes: Floats, labels: Labels) -> bool:
    """Return whether the groups are just the larger clients and the smaller.

    Larger clients take more steps, so they move the model alike whatever their data.
    """
    between = _group_means(log_sizes, labels)[labels].var()
    return bool(between > max(_MOST_FROM_SIZES * log_sizes.var(), _SIZE_SPREAD**2))


_MOST_ALIKE = 0.5  # the cosine between two distinct groups


def _are_distinct(directions: Floats, labels: Labels) -> bool:
    """Return whether the groups pull in clearly different directions.

    A silhouette has no scale, so it would also split clients that all but agree.
    """
    centres = unit_rows(_group_means(directions, labels))
    return bool(np.triu(centres @ centres.T, 1).max() < _MOST_ALIKE)


def _mix_distance(shares: Floats, labels: Labels) -> float:
    """Return how much of the groups' difference comes from their label mixes."""
    return float(np.abs(_group_means(shares, labels)[labels]).sum(axis=1).mean()) / 2


def _group_means(rows: Floats, labels: Labels) -> Floats:
    return np.array([rows[labels == label].mean(axis=0) for label in range(labels.max() + 1)])
