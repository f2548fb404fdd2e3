"""The front door: one round, from weights to a report."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from flwr_nmi.findings.alerts.detector import AlertDetector
from flwr_nmi.findings.calibration.calibrator import Calibration, Calibrator
from flwr_nmi.findings.summary import summarize, with_size, without_clients
from flwr_nmi.guard import Guard
from flwr_nmi.isolation import isolated_random_state
from flwr_nmi.log.writer import LogWriter
from flwr_nmi.measuring.rotation import Rotation
from flwr_nmi.measuring.scorer import Scorer
from flwr_nmi.metrics.information import Average
from flwr_nmi.metrics.representations import ClusteringMethod, NMIRepresentations
from flwr_nmi.records import THRESHOLDS, ClientScore, RoundReport, Status, check_thresholds
from flwr_nmi.settings import Reference, Settings, Updates, as_functions, find_device
from flwr_nmi.weights.reader import LoadFn, Weights

Callback = Callable[[RoundReport], object]


class DriftMonitor:
    """Scores how far each client's model has drifted from the global one.

    It works on its own copy of `model`, and checks the whole set-up at construction.
    docs/api.md describes every option.

    Parameters
    ----------
    model : torch.nn.Module
        The architecture that the federation trains.
    data : tensor, array, Dataset or DataLoader
        Public samples, prepared as for training. Read once; labels are not needed.

    Examples
    --------
    >>> net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    >>> monitor = DriftMonitor(net, torch.randn(100, 4))
    >>> monitor.observe(1, net.state_dict(), {"clinic-a": net.state_dict()}).nmi
    1.0
    """

    def __init__(
        self,
        model: nn.Module,
        data: Any,
        *,
        layer: str | Sequence[str] | None = None,
        embed_fn: Callable[[Any, Any], Any] | None = None,
        load_fn: LoadFn | None = None,
        updates: Updates = "weights",
        reference: Reference = "aggregated",
        n_clusters: int = 10,
        clustering_method: ClusteringMethod = "anchored",
        random_state: int = 42,
        average: Average = "geometric",
        thresholds: Sequence[float] = THRESHOLDS,
        max_samples: int | None = 2_000,
        batch_size: int | None = None,
        device: str | torch.device = "cpu",
        every: int = 1,
        max_clients: int | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        per_client: bool = True,
        callbacks: Callback | Iterable[Callback] | None = None,
        calibration: Calibration | None = None,
        sensitivity: float = 1.0,
        strict: bool = False,
    ) -> None:
        self.settings = Settings(
            clustering=NMIRepresentations(n_clusters, clustering_method, random_state, average),
            updates=updates,
            reference=reference,
            thresholds=check_thresholds(thresholds),
            max_samples=max_samples,
            batch_size=batch_size,
            device=find_device(device),
            every=every,
            max_clients=max_clients,
            per_client=per_client,
            sensitivity=sensitivity,
        )
        self.history: list[RoundReport] = []
        self.guard = Guard(strict)
        self._callbacks = as_functions("callbacks", callbacks)
        self._scorer = Scorer(model, data, layer, embed_fn, load_fn, self.settings, self.guard)
        self._rotation = Rotation(max_clients)
        self._alerts = AlertDetector(sensitivity, name_clients=per_client)
        self._calibrator = None
        if calibration is not None:
            self._calibrator = Calibrator(calibration, self._scorer.reader, random_state)
        self._log = None if log_dir is None else LogWriter(log_dir, self.describe())

    @property
    def log_path(self) -> Path | None:
        """The log's absolute path, or `None` without `log_dir`."""
        return self._log.path if self._log else None

    def describe(self) -> dict[str, Any]:
        """The model, the watched layers, the options and the public data: the log's header."""
        scorer, calibration = self._scorer, self._calibrator and self._calibrator.schedule
        watched = {"model": scorer.reader.model_name, "layers": scorer.layers}
        settings = watched | self.settings.for_log() | {"calibration": calibration}
        return {"settings": settings, "data": scorer.data}

    def is_due(self, server_round: int) -> bool:
        """Whether `every` lets this round be scored: round 1, round 1 + every, and so on."""
        return (server_round - 1) % self.settings.every == 0

    def observe(
        self,
        server_round: int,
        global_weights: Weights | None,
        client_weights: Mapping[str, Weights],
        *,
        previous_weights: Weights | None = None,
        num_examples: Mapping[str, float | None] | None = None,
        reported: Mapping[str, ClientScore] | None = None,
    ) -> RoundReport:
        """Score one round, then record it in `history`, the log and the callbacks.

        Parameters
        ----------
        global_weights : state dict, list of arrays or None
            The model after aggregation.
        client_weights : mapping of name to weights
            Each value is looked up once, when its turn comes, so the mapping may be lazy.
        previous_weights : state dict or list of arrays, optional
            The model that the clients started from. Update norms and calibration need it.
        num_examples : mapping of name to count, optional
        reported : mapping of name to ClientScore, optional
            Clients whose outcome is settled: by an error reply, or by `score` on the client.
        """
        if not isinstance(client_weights, Mapping):
            kind = type(client_weights).__name__
            raise TypeError(f"client_weights must map names to weights; got {kind}")
        server_round, started = int(server_round), time.perf_counter()
        if not self.is_due(server_round):
            return RoundReport(server_round, Status.SKIPPED, f"every={self.settings.every}")
        try:
            report = self._measure(
                server_round,
                global_weights,
                client_weights,
                previous_weights,
                num_examples or {},
                reported or {},
            )
        except Exception as error:
            reason = self.guard.handle("score a model", error)
            report = RoundReport(server_round, Status.FAILED, reason)
        report = replace(report, seconds=time.perf_counter() - started)
        self._record(report)
        return report

    def score(self, weights: Weights, previous_weights: Weights) -> ClientScore:
        """Score one model against the one that it was trained from. Nothing is recorded."""
        with self._scorer.round(None, previous_weights, "previous") as current:
            return current.score_payloads([lambda: weights])[0]

    def _measure(
        self,
        server_round: int,
        global_weights: Weights | None,
        client_weights: Mapping[str, Weights],
        previous_weights: Weights | None,
        sizes: Mapping[str, float | None],
        reported: Mapping[str, ClientScore],
    ) -> RoundReport:
        # A client can only compare with the model it received, so then everyone does.
        self_scored = any(score.nmi is not None for score in reported.values())
        reference: Reference = "previous" if self_scored else self.settings.reference
        names = self._rotation.pick(client_weights)
        with self._scorer.round(global_weights, previous_weights, reference) as current:
            scores = current.score_payloads([partial(client_weights.__getitem__, n) for n in names])
            found = {**reported, **dict(zip(names, scores, strict=True))}
            clients = {str(n): with_size(found[n], sizes.get(n)) for n in sorted(found, key=str)}
            problem = current.globals.problem
            report = summarize(server_round, clients, problem, self.settings.thresholds)
            report = replace(
                report, reference=reference, global_nmi=current.globals.nmi_to_previous
            )
            if self._calibrator:
                report = self._calibrator.calibrate(report, current, self.guard)
        with self.guard("check for alerts"):
            report = self._alerts.review(report)
        return report if self.settings.per_client else without_clients(report, problem is not None)

    def _record(self, report: RoundReport) -> None:
        self.history.append(report)
        if self._log:
            with self.guard(f"write to {self._log.path}"):
                self._log.append(report)
        for number, callback in enumerate(self._callbacks, start=1):
            name = getattr(callback, "__name__", type(callback).__name__)
            with self.guard(f"run callback {number}, {name}"), isolated_random_state():
                callback(report)
