"""Replay the trials' scores through the alert detector, and count hits and false alarms."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from benchmarks.tables import share, table
from benchmarks.validation.trials import Episode, Observed, Trial
from flwr_nmi import Alert, AlertKind, RoundReport, Status
from flwr_nmi.findings.alerts.detector import AlertDetector
from flwr_nmi.measuring.signals import SIGNALS, AlertScale, Signal

CHANGED, OUTLIER, SHIFTED = AlertKind

_BY_NAME = {signal.name: signal for signal in SIGNALS}


def _alone(name: str, scale: AlertScale | None = None) -> list[Signal]:
    signal = _BY_NAME[name]
    assert signal.scale
    return [replace(signal, scale=scale or replace(signal.scale, weight=1.0))]


@dataclass(frozen=True)
class Detector:
    """The monitor's detector, or the same machinery with a baseline as its only signal."""

    name: str
    signals: Sequence[Signal] = SIGNALS
    sensitivity: float = 1.0
    uses_cosine: bool = False

    def alerts(self, rounds: Sequence[Observed]) -> list[tuple[int, Alert]]:
        detector = AlertDetector(self.sensitivity, signals=self.signals)
        reports = (detector.review(_as_cosine(o) if self.uses_cosine else o.report) for o in rounds)
        return [(report.round, alert) for report in reports for alert in report.alerts]

    def false_alarms(self, trials: Sequence[Trial], kind: AlertKind) -> float:
        """Alerts in healthy runs, a client-round; for a shift, a round."""
        count = sum(a.kind is kind for trial in trials for _, a in self.alerts(trial.healthy))
        reports = [observed.report for trial in trials for observed in trial.healthy]
        return count / sum(1 if kind is SHIFTED else r.counts.get(Status.OK, 0) for r in reports)

    def catches(self, episode: Episode | None, *kinds: AlertKind) -> bool:
        assert episode
        return any(
            number >= episode.onset and a.kind in kinds and a.client in (*episode.culprits, None)
            for number, a in self.alerts(episode.rounds)
        )

    def matched(self, trials: Sequence[Trial], rate: float) -> "Detector":
        """The most sensitive setting whose false-alarm rate is at most `rate`."""
        low, high = 0.2, 4.0
        for _ in range(9):
            middle = (low + high) / 2
            quiet = replace(self, sensitivity=middle).false_alarms(trials, CHANGED) <= rate
            low, high = (middle, high) if quiet else (low, middle)
        return replace(self, sensitivity=low)


MONITOR = Detector("the monitor")
BASELINES = (
    Detector("update norm", _alone("update_norm")),
    Detector(
        "cosine of updates", _alone("reversal", AlertScale(float, 0.1, 1.0)), uses_cosine=True
    ),
    Detector("NMI alone", _alone("nmi")),
)


def alert_tables(trials: Sequence[Trial], healthy_runs: Sequence[Trial]) -> Iterator[str]:
    faults = list(trials[0].changed)
    groups = {
        "all": trials,
        "IID": [t for t in trials if t.setup.alpha is None],
        "Dirichlet 0.5": [t for t in trials if t.setup.alpha],
        "from scratch": [t for t in trials if not t.setup.pretrained],
        "trained start": [t for t in trials if t.setup.pretrained],
        "full participation": [t for t in trials if t.setup.sampled == t.setup.clients],
        "30% participation": [t for t in trials if t.setup.sampled < t.setup.clients],
    }

    def changed(detector: Detector, group: Sequence[Trial]) -> list[str]:
        hits = (fmean(detector.catches(t.changed[f], CHANGED) for t in group) for f in faults)
        return [*map(share, hits), share(detector.false_alarms(group, CHANGED), 2)]

    rows = [[f"{name} ({len(group)})", *changed(MONITOR, group)] for name, group in groups.items()]
    yield table("client-changed", ["federations", *faults, "false alarms"], rows)

    rate = MONITOR.false_alarms(trials, CHANGED)
    detectors = [MONITOR, *(baseline.matched(trials, rate) for baseline in BASELINES)]
    rows = [[detector.name, *changed(detector, trials)] for detector in detectors]
    yield table("Baselines", ["signal", *faults, "false alarms"], rows)

    settings = [replace(MONITOR, sensitivity=value) for value in (0.7, 1.0, 1.4)]
    rows = [[str(detector.sensitivity), *changed(detector, trials)] for detector in settings]
    yield table("Sensitivity", ["sensitivity", *faults, "false alarms"], rows)

    rows = [
        [
            name,
            share(fmean(MONITOR.catches(t.outlier, OUTLIER) for t in group)),
            share(fmean(MONITOR.catches(t.outlier, OUTLIER, CHANGED) for t in group)),
            share(MONITOR.false_alarms(group, OUTLIER), 2),
            share(fmean(MONITOR.catches(t.shifted, SHIFTED) for t in group)),
            share(MONITOR.false_alarms(group, SHIFTED), 2),
        ]
        for name, group in groups.items()
    ]
    columns = [
        "outlier caught",
        "named by either kind",
        "false alarms",
        "shift caught",
        "false alarms",
    ]
    yield table("client-outlier and federation-shifted", ["federations", *columns], rows)

    rows = []
    for split in dict.fromkeys(trial.setup.split for trial in healthy_runs):
        group = [trial for trial in healthy_runs if trial.setup.split == split]
        quiet = fmean(not MONITOR.alerts(trial.healthy) for trial in group)
        rates = (share(MONITOR.false_alarms(group, kind), 2) for kind in AlertKind)
        rows.append([split, *rates, share(quiet)])
    yield table("False alarms by skew", ["split", *AlertKind, "runs with no alert"], rows)


def _as_cosine(observed: Observed) -> RoundReport:
    """Carry minus the cosine in the field that the baseline's signal reads."""
    scores = observed.report.clients.items()
    clients = {name: replace(score, reversal=-observed.cosines[name]) for name, score in scores}
    return replace(observed.report, clients=clients)
