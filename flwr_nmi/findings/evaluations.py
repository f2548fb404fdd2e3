"""Which clients does the global model serve worst, by their own evaluation of it?

Under skewed data a sound model serves clients unequally, so a gap is told and is no fault. A client
is `underserved`, and needs attention, only once a figure that it used to reach has collapsed. One
that was always far behind is suspected.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from flwr_nmi.records.figures import by_metric, direction
from flwr_nmi.records.problems import AlertKind, Check, Evidence
from flwr_nmi.records.reports import RoundReport
from flwr_nmi.runtime.text import show_name
from flwr_nmi.tracker import CERTAIN, Observation, Tracker

_MOST_METRICS = 6
_MOST_CLIENTS = 1_000
_MOST_NAMED = 10
_EVALUATIONS_KEPT = 5  # of each client, to tell whether it has got worse


@dataclass(frozen=True)
class Collapse:
    """A figure far below the other clients'. It `has_fallen` if it used to be as good as theirs."""

    why: str
    evidence: Evidence
    has_fallen: bool


@dataclass(frozen=True)
class MetricHistory:
    """A client's last values, and the highest that it has held for two evaluations running."""

    values: tuple[float, ...] = ()
    best: float = 0.0

    def after(self, value: float) -> "MetricHistory":
        values = (*self.values, value)[-_EVALUATIONS_KEPT:]
        return MetricHistory(values, max([self.best, *map(min, pairwise(values))]))


@dataclass(frozen=True)
class EvaluationMemory:
    """Each client's figures by metric, and why some clients are served worst."""

    clients: Mapping[str, Mapping[str, MetricHistory]] = field(default_factory=dict)
    served_worst: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluations:
    """What an evaluation showed. That stands until the next, so the `memory` holds it too."""

    memory: EvaluationMemory
    observations: list[Observation]


def judge_evaluations(
    memory: EvaluationMemory, tracker: Tracker, report: RoundReport
) -> Evaluations:
    """Set each client's figures against its own past and against the others'."""
    now: dict[str, dict[str, MetricHistory]] = {client: {} for client in report.evaluations}
    gaps: list[tuple[float, str, str]] = []
    collapses: dict[str, Collapse] = {}
    compared: set[str] = set()
    for metric, sent in list(by_metric(report.evaluations).items())[:_MOST_METRICS]:
        # The rules are ratios. And below zero, as in minus the Dice score, the name misleads.
        values = {client: value for client, value in sent.items() if value >= 0}
        for client, value in values.items():
            past = memory.clients.get(client, {}).get(metric, MetricHistory())
            now[client][metric] = past.after(value)
        if len(values) < 2:
            continue
        compared |= values.keys()
        peers = _Peers(metric, [now[client][metric] for client in values])
        for client in values:
            if collapse := peers.collapse(now[client][metric]):
                collapses.setdefault(client, collapse)
            elif gap := peers.gap(now[client][metric]):
                gaps.append((gap[0], client, gap[1]))
    observations = tracker.nothing_found(Check.EVALUATION, compared - collapses.keys())
    observations += (_observe(tracker, report, name, found) for name, found in collapses.items())
    unseen = tracker.of_check(Check.EVALUATION).keys() - compared
    served_worst = {client: why for client, why in memory.served_worst.items() if client in unseen}
    served_worst |= {client: collapse.why for client, collapse in collapses.items()}
    for _, client, why in sorted(gaps):
        if len(served_worst) < _MOST_NAMED:
            served_worst.setdefault(client, why)
    absent = [(client, past) for client, past in memory.clients.items() if client not in now]
    clients = dict([*absent, *now.items()][-max(_MOST_CLIENTS, len(now)) :])
    return Evaluations(EvaluationMemory(clients, served_worst), observations)


def _observe(tracker: Tracker, report: RoundReport, name: str, collapse: Collapse) -> Observation:
    since = tracker.since(name, Check.EVALUATION, report.round)
    message = f"The model has failed {show_name(name)} since round {since}: {collapse.why}."
    found = Observation(name, Check.EVALUATION, CERTAIN, AlertKind.CLIENT_UNDERSERVED, message)
    is_explained = name in tracker.drifting  # its data has changed, or it is left out
    fails_all = bool(tracker.root_causes or report.damage or tracker.harmful)
    # Under skew, a model forgets a client that sits a round out, and learns it again in its next.
    trained = report.clients.keys()
    sat_out = name not in trained and not trained.isdisjoint(report.evaluations)
    confirmed = collapse.has_fallen and not (is_explained or fails_all or sat_out)
    return replace(found, evidence=(collapse.evidence,), confirmed=confirmed, turns_to_close=1)


# `_FAR_BEHIND` and `_WORSENED` go by a metric's direction: 1 if higher is better, -1 if lower is.
_FAR_BEHIND = {1: 0.75, -1: 0.5}  # the ratio to the median client: a client is served worst
_DEVIATIONS = 4.5  # median absolute deviations that it must also lie from that median
_WORSENED = {1: 0.9, -1: 0.8}  # the ratio to its own earlier figure, while the others improved
_SERVED = 0.5  # the median client's figure, below which a model is poor and swings between clients
_COLLAPSED = 0.4  # of both its own best and the median: the model fails a client


class _Peers:
    """One metric of all the clients in an evaluation."""

    def __init__(self, metric: str, histories: Sequence[MetricHistory]) -> None:
        self._name = show_name(metric)
        self._direction = direction(metric)
        # The better middle value, so that of two clients each is set against the better one.
        latest = sorted((h.values[-1] for h in histories), reverse=self._direction < 0)
        self._median = latest[len(latest) // 2]
        self._deviation = sorted(abs(v - self._median) for v in latest)[(len(latest) - 1) // 2]
        changes = sorted(self._direction * (h.values[-1] - h.values[0]) for h in histories)
        self._have_improved = changes[len(changes) // 2] > 0

    @property
    def are_served(self) -> bool:
        """Whether the model is any good at the median client. A loss does not show that."""
        return self._direction > 0 and self._median >= _SERVED

    def include(self, value: float) -> bool:
        """Return whether a client with this figure is served about as well as they are."""
        return value >= _FAR_BEHIND[1] * self._median

    def collapse(self, client: MetricHistory) -> Collapse | None:
        recent = client.values[-2:]
        name = f"its own {self._name}"
        if not self.are_served or max(recent) >= _COLLAPSED * self._median:
            return None
        if self.include(client.best) and max(recent) < _COLLAPSED * client.best:
            why = f"{name} fell from {client.best:.3g} to {recent[-1]:.3g}, {self._others}"
            evidence = Evidence(name, recent[-1], client.best, whose="at best it was")
            return Collapse(why, evidence, has_fallen=True)
        why = f"{name} is {recent[-1]:.3g}, {self._others}"
        evidence = Evidence(name, recent[-1], self._median, whose="the median client has")
        return Collapse(why, evidence, has_fallen=False)

    def gap(self, client: MetricHistory) -> tuple[float, str] | None:
        """Return how the client compares, from 0 for worst to 1, and that in words."""
        first = client.values[0]
        last = client.values[-1]
        ratio = self._ratio(last, self._median)
        is_apart = abs(last - self._median) > _DEVIATIONS * self._deviation
        if is_apart and ratio < _FAR_BEHIND[self._direction]:
            return ratio, f"its own {self._name} is {last:.3g}, {self._others}"
        decline = max(self._ratio(value, first) for value in client.values[-2:])
        if self._have_improved and decline < _WORSENED[self._direction]:
            change = f"went from {first:.3g} to {last:.3g} in {len(client.values)} evaluations"
            return decline, f"its own {self._name} {change}, while the others' improved"
        return None

    @property
    def _others(self) -> str:
        return f"where the median client has {self._median:.3g}"

    def _ratio(self, value: float, usual: float) -> float:
        """Return the ratio of two figures, which is below 1 if `value` is the worse."""
        worse, better = (value, usual) if self._direction > 0 else (usual, value)
        return worse / better if better > 0 else 1.0


def find_served(memory: EvaluationMemory) -> dict[str, bool]:
    """Return, for each client that has evaluated the model, whether it works as well there.

    That is not known where it works badly at most clients, or they only send a loss.
    """
    latest = {
        client: {metric: history.values[-1] for metric, history in metrics.items()}
        for client, metrics in memory.clients.items()
    }
    for metric, values in by_metric(latest).items():
        peers = _Peers(metric, [memory.clients[client][metric] for client in values])
        if len(values) > 1 and peers.are_served:
            return {client: peers.include(value) for client, value in values.items()}
    return {}
