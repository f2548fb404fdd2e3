"""How much a score moves when only the clustering seed changes."""

from collections.abc import Iterator, Sequence

import numpy as np

from benchmarks.tables import share, table
from benchmarks.validation.federation import Federation, Setup
from benchmarks.validation.runner import Study, kept_in, run_all
from flwr_nmi import DriftMonitor
from flwr_nmi.metrics.representations import ClusteringMethod

_METHODS: tuple[ClusteringMethod, ...] = ("anchored", "kmeans")
_CLUSTERING_SEEDS = range(6)
_RUNS = 20

Noise = tuple[Setup, dict[ClusteringMethod, list[list[float | None]]]]


def noise_tables(study: Study) -> Iterator[str]:
    setups = [job.setup for job in study.jobs("skew") if job.setup.sampled == job.setup.clients]
    trial = kept_in(study.cache / "reports" / "noise", _trial)
    yield _table(run_all("noise", trial, setups[:_RUNS]))


def _trial(setup: Setup) -> Noise:
    """Round 5's scores, as seeds by clients, for each method."""
    federation = Federation(setup)
    step = federation.play(1, federation.initial, {})
    for number in range(2, 6):
        step = federation.play(number, step.end, {})

    def scores(method: ClusteringMethod, seed: int) -> list[float | None]:
        monitor = DriftMonitor(
            federation.model, federation.public, clustering_method=method, random_state=seed
        )
        return [c.nmi for c in monitor.observe(5, step.end, step.updates).clients.values()]

    return setup, {m: [scores(m, seed) for seed in _CLUSTERING_SEEDS] for m in _METHODS}


def _table(results: Sequence[Noise]) -> str:
    rows = []
    for dataset in ("fashion", "digits"):
        for method in _METHODS:
            runs = [np.array(r[method], float) for setup, r in results if setup.dataset == dataset]
            clients = np.concatenate([run.std(axis=0, ddof=1) for run in runs])
            rounds = [run.mean(axis=1).std(ddof=1) for run in runs]
            figures = (*np.quantile(clients, [0.5, 0.9]), clients.mean(), np.mean(rounds))
            calm = share(float(np.mean(clients <= 0.01)))
            rows.append([dataset, method, *(f"{value:.4f}" for value in figures), calm])
    columns = ["client, median", "client, 90th percentile", "client, mean", "round, mean"]
    return table("Noise", ["data", "clustering", *columns, "clients within 0.01"], rows)
