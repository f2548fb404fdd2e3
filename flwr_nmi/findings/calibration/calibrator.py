"""Train reference clients on a schedule, and score them as the real ones are scored."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from flwr_nmi.findings.calibration.evidence import CalibratedBand, Evidence, judge
from flwr_nmi.findings.calibration.splits import SKEWS, LabelledPool
from flwr_nmi.guard import Guard
from flwr_nmi.isolation import isolated_random_state
from flwr_nmi.measuring.round import Round
from flwr_nmi.records import Band, RoundReport, Status
from flwr_nmi.settings import check_callable, check_count
from flwr_nmi.text import describe
from flwr_nmi.weights.reader import WeightReader
from flwr_nmi.weights.tensors import Tensors, same

_POOLED_ROUNDS = 10
_TRIAL_ROWS = 128
_MAX_REPEATS = 10  # of the public data in one reference: clients' sizes are only claims


@dataclass(frozen=True)
class Calibration:
    """How to train reference clients on the server.

    Parameters
    ----------
    train_fn : function (model, dataset)
        Trains `model` in place for one round, exactly as a client does.
    data : Dataset
        Labelled public samples: (x, label) pairs, or dicts with a "label" key.
    references : int
        Clients trained at each of the five skews, in a calibration round.
    first_rounds, every : int
        Calibrate in the first scored rounds, then in each `every`-th.
    """

    train_fn: Callable[[Any, Any], object]
    data: Any
    references: int = 3
    first_rounds: int = 5
    every: int = 10

    def __post_init__(self) -> None:
        check_callable("train_fn", self.train_fn)
        check_count("references", self.references, least=2)  # their spread is the yardstick
        check_count("first_rounds", self.first_rounds)
        check_count("every", self.every)


class Calibrator:
    """Gathers evidence over rounds. Between calibration rounds its verdict stands."""

    def __init__(self, calibration: Calibration, reader: WeightReader, seed: int) -> None:
        if not isinstance(calibration, Calibration):
            raise TypeError(f"calibration must be Calibration(train_fn, data); got {calibration!r}")
        self._options, self._reader = calibration, reader
        self._rng = np.random.default_rng(seed)
        self._rounds = 0
        self._evidence: list[Evidence] = []
        self._calibrated = CalibratedBand(None, "no round has been scored yet")
        with isolated_random_state(seed):
            self._pool = LabelledPool(calibration.data, self._rng)
        self._try_train_fn()

    @property
    def schedule(self) -> str:
        options = self._options
        return (
            f"{options.references} references a level, in the first {options.first_rounds} "
            f"scored rounds and then one in {options.every}"
        )

    def calibrate(self, report: RoundReport, current: Round, guard: Guard) -> RoundReport:
        if report.status is not Status.OK:
            return replace(report, calibration_reason="the round was not scored")
        self._rounds += 1
        seconds = None
        if self._rounds <= self._options.first_rounds or self._rounds % self._options.every == 0:
            started = time.perf_counter()
            try:
                self._calibrated = self._gather(report, current)
            except Exception as error:
                self._calibrated = CalibratedBand(
                    None, guard.handle("train reference clients", error)
                )
            seconds = time.perf_counter() - started
        return replace(
            report,
            calibrated_band=self._calibrated.band,
            calibration_reason=self._calibrated.reason,
            calibration_seconds=seconds,
        )

    def _gather(self, report: RoundReport, current: Round) -> CalibratedBand:
        clients = [client for client in report.clients.values() if client.status is Status.OK]
        known_sizes = [client.num_examples for client in clients if client.num_examples]
        if current.start is None or not known_sizes:
            return CalibratedBand(None, "calibration needs previous_weights and num_examples")
        count = self._options.references
        sizes = np.quantile(known_sizes, (np.arange(count) + 0.5) / count)
        sizes = np.minimum(sizes, _MAX_REPEATS * self._pool.size)
        references = {
            level: [
                current.score_state(current.as_sent(self._train(current.start, level, int(size))))
                for size in sizes
            ]
            for level in SKEWS
        }
        self._evidence = [*self._evidence, Evidence(clients, references)][-_POOLED_ROUNDS:]
        return judge(self._evidence)

    def _train(self, start: Tensors, level: Band, size: int) -> Tensors:
        seed = int(self._rng.integers(2**32))
        with isolated_random_state(seed), torch.inference_mode(False), torch.enable_grad():
            model = self._reader.build(start).train()
            self._options.train_fn(model, self._pool.draw(level, size))
        return self._reader.state_of(model)

    def _try_train_fn(self) -> None:
        try:
            trained = self._train(self._reader.initial, Band.IID, _TRIAL_ROWS)
        except Exception as error:
            raise ValueError(
                f"train_fn failed on a trial with {_TRIAL_ROWS} samples ({describe(error)}); "
                "it must take (model, dataset) and train as a client does"
            ) from error
        if same(trained, self._reader.initial):
            raise ValueError("train_fn changed nothing; it must train the given model in place")
