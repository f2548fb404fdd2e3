"""`DriftMonitor`: one round, from weights to a report."""

import copy
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from flwr_nmi.backend.backend import Backend
from flwr_nmi.backend.payloads.reader import LoadFn, Weights
from flwr_nmi.backend.probing.planning import ProbeOptions
from flwr_nmi.backend.simulator import Calibration, ClientSimulator
from flwr_nmi.backend.workers import limit_threads
from flwr_nmi.log.reader import read_header
from flwr_nmi.measuring.global_models import read_start
from flwr_nmi.measuring.replies import gather
from flwr_nmi.measuring.scorer import Scorer
from flwr_nmi.metrics.arrays import Floats
from flwr_nmi.metrics.information import Average
from flwr_nmi.metrics.representations import ClusteringMethod, NMIRepresentations
from flwr_nmi.records.bands import THRESHOLDS, check_thresholds
from flwr_nmi.records.figures import bounded
from flwr_nmi.records.reports import ClientScore, RoundReport
from flwr_nmi.records.statuses import Status, UnscorableError
from flwr_nmi.rounds.ending import end_at_the_latest
from flwr_nmi.rounds.names import Presence, name_nodes, pseudonym
from flwr_nmi.rounds.quarantine import Quarantine
from flwr_nmi.rounds.recording import Callback, Recorder, end_of_run
from flwr_nmi.rounds.renaming import with_new_name
from flwr_nmi.rounds.resuming import find_other_experiment, open_log_folder
from flwr_nmi.rounds.screening import FAILED, Screening, screen
from flwr_nmi.rounds.state import MonitorState, load_state, save_state
from flwr_nmi.rounds.steps import add_end, add_evaluations, commit, commit_unmeasured_round, replay
from flwr_nmi.rounds.summary import summarize
from flwr_nmi.runtime.background import Background
from flwr_nmi.runtime.flags import check_flags
from flwr_nmi.runtime.guard import Guard, logger
from flwr_nmi.runtime.text import show_name
from flwr_nmi.settings import (
    ReferenceOption,
    Settings,
    Updates,
    as_class_names,
    as_functions,
    as_layer_names,
    as_tags,
    check_optional_functions,
)
from flwr_nmi.views.notebook import Rounds


class DriftMonitor:
    """Scores how far each client's model has drifted from the global one.

    It works on its own copy of `model`, and checks the whole set-up at construction.

    Parameters
    ----------
    model : torch.nn.Module, Keras 3 model, scikit-learn estimator or FunctionModel
        The architecture that the federation trains. An estimator is a linear model or an MLP, with
        its starting weights set.
    data : tensor, array, (x, y), DataFrame, Dataset or DataLoader
        Public samples, prepared as for training. Read once. Labels are optional, and add
        the accuracy.
    layer : str or list of str, optional
        A module's name, "output", or a list whose first entry gives `nmi`. By default, the
        input of the layer that makes the predictions, or the output if that is the first.
    embed_fn : function (model, batch), optional
        Returns the embedding, in place of `layer`.
    output_fn : function (model, batch), optional
        Returns the predictions, where they cannot be found or the model needs its own call.
    task : str, optional
        "classification", "multilabel", "regression", "segmentation", "language", or "embedding"
        for a model with no predictions. By default it is inferred, and logged.
    class_names : list of str, optional
        For alerts and views, in the order of the model's outputs.
    load_fn : function (model, weights), optional
        Loads a payload in the app's own format into `model`.
    updates : {"weights", "delta"}
        "delta" if clients send their local weights minus the starting ones.
    reference : {"aggregated", "previous"}
        Compare each client with the round's aggregate, or with its starting model.
    n_clusters : int
        Clusters in each embedding, from 2 up.
    clustering_method : {"anchored", "kmeans"} or a scikit-learn clusterer
        As in `NMIRepresentations`.
    random_state : int
        Seeds sampling, clustering and calibration.
    average : {"geometric", "arithmetic", "min", "max"}
        The mean of the two entropies that normalises NMI.
    thresholds : four falling numbers in [0, 1]
        The bounds of the published table, which mark the NMI axes of the report.
    max_samples : int or None
        Beyond this, a seeded random sample of `data` is taken. `None` keeps all.
    batch_size : int, optional
        By default it is fitted to the model's largest activation.
    device : str or torch.device
        Where the model's copy and the data stay.
    every : int
        Score round 1, round 1 + `every`, and so on.
    max_clients : int, optional
        Score at most this many a round: those who have waited longest.
    log_dir : path, optional
        The folder for the log. Without it, none is written.
    resume : bool
        Continue the newest log of this experiment in `log_dir`, or start one. Only then is the
        state kept beside the log.
    per_client : bool
        If false, no report holds a client's name or values.
    label_mix : bool
        Record each client's estimated share of each class. See docs/privacy.md first.
    callbacks : function or list of functions, optional
        Each gets every `RoundReport`.
    calibration : Calibration, optional
        Train simulated clients of known skew on the server, to sharpen the band.
    sensitivity : float from 0 to 10
        Divides every alert threshold: above 1 for more alerts, 0 for none.
    strict : bool
        Raise the monitor's own mid-run failures, in place of logging each once.
    speedups : bool
        If false, every model gets plain forward passes. The log's header names those in use.
    tags : dict of text or numbers, optional
        For the log's header, such as a seed. Runs can be compared by them.
    stand_in : bool
        The data has the right shape and is not like the clients': noise, or another data set.

    Attributes
    ----------
    history : list of RoundReport
        The rounds so far, with those of a resumed log.

    Raises
    ------
    TypeError, ValueError
        If an option is wrong, or the model, the data and the labels do not fit each other.

    Examples
    --------
    >>> from torch import nn
    >>> net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    >>> monitor = DriftMonitor(net, torch.randn(100, 4))
    >>> monitor.observe(1, net.state_dict(), {"clinic-a": net.state_dict()}).nmi
    1.0
    """

    def __init__(
        self,
        model: Any,
        data: Any,
        *,
        layer: str | Sequence[str] | None = None,
        embed_fn: Callable[[Any, Any], Any] | None = None,
        output_fn: Callable[[Any, Any], Any] | None = None,
        task: str | None = None,
        class_names: Sequence[str] | Mapping[int, str] | None = None,
        load_fn: LoadFn | None = None,
        updates: Updates = "weights",
        reference: ReferenceOption = "aggregated",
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
        resume: bool = False,
        per_client: bool = True,
        label_mix: bool = False,
        callbacks: Callback | Iterable[Callback] | None = None,
        calibration: Calibration | None = None,
        sensitivity: float = 1.0,
        strict: bool = False,
        speedups: bool = True,
        tags: Mapping[str, str | float] | None = None,
        stand_in: bool = False,
    ) -> None:
        self._settings = Settings(
            clustering=NMIRepresentations(n_clusters, clustering_method, random_state, average),
            updates=updates,
            reference=reference,
            thresholds=check_thresholds(thresholds),
            max_samples=max_samples,
            batch_size=batch_size,
            device=str(device),
            every=every,
            max_clients=max_clients,
            per_client=per_client,
            sensitivity=sensitivity,
            label_mix=label_mix,
            class_names=as_class_names(class_names),
            stand_in=stand_in,
        )
        check_flags(resume=resume, strict=strict)
        if resume and log_dir is None:
            raise ValueError("resume=True continues a log, so it needs log_dir")
        self._guard = Guard(strict)
        self._experiment: dict[str, Any] = {"tags": as_tags(tags)}
        callbacks = as_functions("callbacks", callbacks)
        self._recorder = Recorder(self._guard, callbacks, keeps_state=resume)
        self.history = self._recorder.history
        check_optional_functions(load_fn=load_fn)
        layers = as_layer_names(layer)
        options = ProbeOptions(layers, embed_fn, output_fn, task, batch_size, speedups)
        backend = Backend(model, data, options, load_fn, self._settings)
        self._settings = backend.settings  # the labels may have named the classes
        simulator = None if calibration is None else ClientSimulator(calibration, backend)
        self._scorer = Scorer(backend, self._settings, self._guard, simulator)
        self._state = MonitorState()
        self._resumes = resume
        if log_dir is not None:
            self._open_log(log_dir)

    def _open_log(self, folder: str | os.PathLike[str]) -> None:
        """Start a log or, with `resume`, take up this experiment's log and its state."""
        self._recorder.log, past = open_log_folder(folder, self.describe(), self._resumes)
        self.history = Rounds(past.rounds if past else ())
        self._recorder.history = self.history
        self._state = MonitorState()
        if past and past.rounds:
            state = past.state
            last = past.rounds[past.covered - 1]
            if past.lacks_evaluation:
                state, _ = add_evaluations(self._scorer, state, last, last.evaluations)
            state = replay(self._scorer, state, past.rounds[past.covered :])
            self._state = replace(state, numbering=replace(state.numbering, is_restart=True))

    @property
    def log_path(self) -> Path | None:
        """The log's absolute path, or `None` without `log_dir`."""
        return self._recorder.log.path if self._recorder.log else None

    def __getstate__(self) -> dict[str, Any]:
        self._recorder.background.wait()
        return vars(self)

    def describe(self) -> dict[str, Any]:
        """Describe the set-up, as the log's header does.

        Returns
        -------
        dict
            The `settings` with the watched layers, the public `data`'s size and fingerprint, the
            model's `architecture`, the `tags` and, once it is wrapped, the `strategy`.
        """
        backend = self._scorer.backend
        simulator = self._scorer.simulator
        calibration = {"calibration": simulator and simulator.schedule}
        settings = backend.describe() | self._settings.for_log() | calibration
        return {
            "settings": settings,
            "data": dict(backend.data),
            "architecture": backend.architecture,
            **self._experiment,
        }

    def record_strategy(self, name: str, options: Mapping[str, float] | None = None) -> None:
        """Put the strategy in the log's header.

        If the log has rounds of another strategy, the monitor leaves it and its state behind.

        Parameters
        ----------
        name : str
            The strategy's name, by which runs can be compared.
        options : dict of numbers, optional
            Its settings, such as a server learning rate.
        """
        strategy = {"strategy": {"name": name, "options": as_tags(options)}}
        self._experiment = self._experiment | strategy
        log = self._recorder.log
        if log is None:
            return
        if not self.history:
            log.add_to_header(strategy)
        elif cause := find_other_experiment(read_header(log.path), self.describe()):
            logger.warning("NMI: leaving %s as it is, as %s.", log.path, cause)
            self._recorder.close("its monitor went on to another experiment")
            self._open_log(log.path.parent)

    def state_dict(self) -> dict[str, Any]:
        """Save all that the next round needs.

        Returns
        -------
        dict
            JSON-ready data with no weights. It holds each client's recent measurements, which with
            `per_client=False` stand under a hash of its name.
        """
        self._recorder.background.wait()
        return save_state(self._state, self.describe())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state, as if this monitor had seen the rounds behind it.

        Parameters
        ----------
        state : dict
            What `state_dict` returned, in this release or an earlier one.

        Raises
        ------
        ValueError
            If it is damaged, or from another model, other public data or other options.
        """
        self._recorder.background.wait()
        self._state = load_state(state, self.describe())

    def name_nodes(
        self, claims: Mapping[str, object], presence: Presence | None = None
    ) -> dict[str, str]:
        """Give each node a lasting, distinct name.

        Parameters
        ----------
        claims : mapping of node id to str or None
            The name that each node claims.
        presence : Presence, optional
            Which nodes are connected, registered or silent.

        Returns
        -------
        dict of node id to name
            It lacks a node whose name another has taken over.
        """
        presence = presence or Presence()
        seen = self._state.memories.attendance.clients
        known_by_id = {node for node in presence.registered if self._key(node) in seen}
        naming = name_nodes(self._state.roster, claims, presence, known_by_id, self._key)
        self._state = replace(self._state, roster=naming.roster)
        for old, new in naming.renamed.items():
            self._state = with_new_name(self._state, self._key(old), self._key(new))
            if self._settings.per_client:
                message = "NMI: a node is registered as %s, so the client of that name is now %s."
                logger.warning(message, show_name(old), show_name(new))
        return naming.names

    def is_due(self, server_round: int) -> bool:
        """Tell whether `every` lets a round be scored.

        Parameters
        ----------
        server_round : int
            Flower's round number.

        Returns
        -------
        bool
            True for round 1, round 1 + `every`, and so on.
        """
        return (server_round - 1) % self._settings.every == 0

    def observe(
        self,
        server_round: int,
        global_weights: Weights | None,
        client_weights: Mapping[str, Weights],
        *,
        previous_weights: Weights | None = None,
        num_examples: Mapping[str, float | None] | None = None,
        reported: Mapping[str, ClientScore] | None = None,
        screening: Screening | None = None,
        metrics: Mapping[str, Mapping[str, Any]] | None = None,
        error: BaseException | None = None,
        not_aggregated: str | None = None,
    ) -> RoundReport:
        """Score one round, then record it in `history`, the log and the callbacks.

        Parameters
        ----------
        server_round : int
            Flower's round number.
        global_weights : state dict, list of arrays or None
            The model after aggregation.
        client_weights : mapping of name to weights
            Each value is looked up when its turn comes, so the mapping may be lazy; and once more
            for an alert's cost, where the public data has labels.
        previous_weights : state dict or list of arrays, optional
            The model that the clients started from. Update norms and calibration need it.
        num_examples : mapping of name to count, optional
            How many samples each client trained on.
        reported : mapping of name to ClientScore, optional
            Clients whose outcome is settled: by an error reply, or by `score` on the client.
        screening : optional
            What `screen` returned for this round, whose clients are then not scored again.
        metrics : mapping of name to a dict of numbers, optional
            What each client sent with its weights.
        error : Exception, optional
            What the aggregation raised. The round is scored even if not due, and the run has died.
        not_aggregated : str, optional
            Why the strategy gave no `global_weights` on purpose. That is then no fault of the run.

        Returns
        -------
        RoundReport
            A model that cannot be scored gets a `status` and a `reason`, and raises nothing.
        """
        started = time.perf_counter()
        number = self._number(server_round)
        screened = screening or Screening()
        if not (screened.assessment or error is not None or self.is_due(server_round)):
            return self._skip(number)
        replies = gather(number, client_weights, reported, num_examples, metrics, self._key)
        scorer = self._scorer
        state = self._state
        choice = screened.choice
        end = None if error is None else end_of_run(error, self._settings.per_client)
        try:
            with limit_threads("blas", 1):
                assessment, aggregate = screened.finish_assessment(
                    scorer, state, replies, previous_weights, global_weights
                )
                if not_aggregated:
                    aggregate.problem = UnscorableError(Status.NOT_MEASURABLE, not_aggregated)
                self._state, report = commit(scorer, state, assessment, aggregate, choice, end)
        except Exception as failure:
            reason = self._guard.handle("score a model", failure)
            failed = RoundReport(number, Status.FAILED, reason, end=end)
            self._state, report = commit_unmeasured_round(scorer, state, failed, choice)
        seconds = screened.seconds + time.perf_counter() - started
        return self._record(replace(report, seconds=seconds))

    def screen(
        self,
        server_round: int,
        client_weights: Mapping[str, Weights],
        quarantine: Quarantine,
        *,
        previous_weights: Weights | None,
        num_examples: Mapping[str, float | None] | None = None,
        reported: Mapping[str, ClientScore] | None = None,
        fewest: int = 1,
        metrics: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> tuple[list[str], Screening]:
        """Choose whom to leave out of a round, before it is aggregated.

        Parameters
        ----------
        server_round, client_weights, previous_weights, num_examples, reported, metrics
            As for `observe`.
        quarantine : Quarantine
            Limits how many are left out.
        fewest : int
            How many replies the aggregation needs.

        Returns
        -------
        names : list of str
            The clients to leave out.
        screening
            To be passed on to `observe`.
        """
        started = time.perf_counter()
        number = self._number(server_round)
        replies = gather(number, client_weights, reported, num_examples, metrics, self._key)
        state = self._state
        screening = Screening(FAILED)
        with self._guard("choose whom to leave out"), limit_threads("blas", 1):
            start = read_start(self._scorer.backend, previous_weights, state.last_global)
            is_due = self.is_due(server_round)
            screening = screen(self._scorer, state, start, replies, quarantine, fewest, is_due)
        everyone = (*client_weights, *(reported or ()))
        names = [name for name in everyone if self._key(name) in screening.left_out]
        return names, replace(screening, seconds=time.perf_counter() - started)

    def record_missed(
        self, server_round: int, status: Status, reason: str, sampled: Iterable[str] = ()
    ) -> RoundReport:
        """Record a round that was started, but whose replies never reached the monitor.

        Parameters
        ----------
        server_round : int
            Flower's round number.
        status, reason : Status, str
            What became of the round, and why.
        sampled : list of str
            The clients that were sampled for it.

        Returns
        -------
        RoundReport
            The round as it was recorded, with no scores.
        """
        clients = dict.fromkeys(sampled, ClientScore(Status.NOT_MEASURABLE, reason))
        problem = UnscorableError(status, reason)
        number = self._number(server_round)
        report = RoundReport(number, status, clients=clients)
        report = summarize(report, problem)
        self._state, report = commit_unmeasured_round(self._scorer, self._state, report)
        return self._record(report)

    def record_evaluations(
        self, server_round: int, evaluations: Mapping[str, Mapping[str, Any]]
    ) -> None:
        """Add each client's own evaluation of the model to the last round.

        Parameters
        ----------
        server_round : int
            The round whose model was evaluated. Any but the last is passed over.
        evaluations : mapping of name to a dict of numbers
            What each client measured, such as `{"accuracy": 0.9}`.
        """
        number = int(server_round) + self._state.numbering.offset
        figures = {self._key(name): bounded(sent) for name, sent in evaluations.items()}
        if figures and self.history and self.history[-1].round == number:
            last = self.history[-1]
            self._state, report = add_evaluations(self._scorer, self._state, last, figures)
            self._recorder.revise(report, self.state_dict)

    def record_end(self, error: BaseException | None = None) -> None:
        """Record how the run has ended.

        Parameters
        ----------
        error : BaseException, optional
            What it died of, or was interrupted by. Without it, the run has finished.
        """
        self._recorder.background.wait(cancel=isinstance(error, KeyboardInterrupt))
        end = end_of_run(error, self._settings.per_client)
        if not self.history and end.reason:  # there is no round to add it to
            failed = RoundReport(0, Status.FAILED, "no round has finished", end=end)
            self._state, report = commit_unmeasured_round(self._scorer, self._state, failed)
            self._record(report)
        elif self.history and not end.repeats(self.history[-1].end):
            self._state, report = add_end(self._settings, self._state, self.history[-1], end)
            self._recorder.revise(report, self.state_dict)
        else:
            self._recorder.flush(self.state_dict)

    def score(self, weights: Weights, previous_weights: Weights) -> ClientScore:
        """Score one model against the one that it was trained from. It leaves no trace.

        Parameters
        ----------
        weights, previous_weights : state dict or list of arrays
            The model after local training, and before it.

        Returns
        -------
        ClientScore
            It has no band. Weights that cannot be scored get a `status` and a `reason`.
        """
        self._recorder.background.wait()
        last = self._state.last_global
        start = read_start(self._scorer.backend, previous_weights, last)
        fetches = [lambda: weights]
        (measured,), _ = self._scorer.score_payloads(fetches, start, start, last.watches_outputs)
        return measured.score

    def embed(self, weights: Weights) -> Floats:
        """Run a model on the public data, and read the watched layer. It leaves no trace.

        Parameters
        ----------
        weights : state dict or list of arrays
            A whole model.

        Returns
        -------
        ndarray of shape (n_samples, n_features)

        Raises
        ------
        ValueError
            If the weights do not fit the model, or give NaN.
        """
        self._recorder.background.wait()
        return self._scorer.embed(weights, self._state.last_global)

    def for_clients(self) -> "DriftMonitor":
        """Make the copy that `nmi_mod` sends to the clients.

        Returns
        -------
        DriftMonitor
            It can `score`, and has no history, state or log.
        """
        for_clients = copy.copy(self)
        for_clients._scorer = replace(self._scorer, simulator=None)
        for_clients._recorder = Recorder(self._guard, callbacks=[], keeps_state=False)
        for_clients.history = for_clients._recorder.history
        for_clients._state = MonitorState()
        return for_clients

    def _record(self, report: RoundReport) -> RoundReport:
        end_at_the_latest(self, self._recorder)
        return self._recorder.add(report, self.state_dict)

    def _key(self, name: object) -> str:
        """Return what stands for a client's name in reports and in the state."""
        return str(name) if self._settings.per_client else pseudonym(name)

    def _number(self, server_round: int) -> int:
        """Return the round's number in the log."""
        if self._resumes:
            numbering = self._state.numbering.at(int(server_round))
            self._state = replace(self._state, numbering=numbering)
        return int(server_round) + self._state.numbering.offset

    def _skip(self, number: int) -> RoundReport:
        """Count a round that `every` leaves out, so that a resumed run numbers on from it."""
        self._state = replace(self._state, numbering=replace(self._state.numbering, last=number))
        self._recorder.save_state(self.state_dict)
        return RoundReport(number, Status.SKIPPED, f"every={self._settings.every}")


@dataclass(frozen=True)
class Internals:
    """What the Flower wrappers and mods need of a monitor, and its users do not."""

    guard: Guard
    background: Background
    why_not_in_the_background: str | None
    per_client: bool


def internals_of(monitor: DriftMonitor) -> Internals:
    """Return the private parts of a monitor that the Flower wrappers share with it."""
    return Internals(
        monitor._guard,
        monitor._recorder.background,
        monitor._scorer.why_not_in_the_background,
        monitor._settings.per_client,
    )
