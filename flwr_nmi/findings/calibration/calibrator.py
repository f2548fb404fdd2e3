"""Train simulated clients on a schedule, and score them as the real ones are scored."""

import json
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from flwr_nmi.findings.calibration.evidence import CalibratedBand, Evidence, judge
from flwr_nmi.findings.calibration.splits import LabelledPool
from flwr_nmi.isolation import isolated_random_state
from flwr_nmi.measuring.global_models import GlobalModel
from flwr_nmi.measuring.reference import Reference
from flwr_nmi.measuring.scorer import Scorer
from flwr_nmi.records import SKEWS, Band, ClientScore, RoundReport, Status
from flwr_nmi.settings import check_callable, check_count
from flwr_nmi.text import describe
from flwr_nmi.weights.tensors import Tensors, same

_POOLED_ROUNDS = 10
_TRIAL_ROWS = 128
_NOT_YET = "no round has been scored yet"
_MAX_REPEATS = 10  # of the public data in one simulated client: clients' sizes are only claims


@dataclass(frozen=True)
class Calibration:
    """How to train simulated clients on the server.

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
        check_count("references", self.references, least=2)  # their spread measures the noise
        check_count("first_rounds", self.first_rounds)
        check_count("every", self.every)


@dataclass(frozen=True)
class CalibrationMemory:
    """`generator` is the state, as JSON, of the private generator that draws the splits."""

    rounds: int = 0
    evidence: tuple[Evidence, ...] = ()
    latest: CalibratedBand = field(default_factory=lambda: CalibratedBand(None, _NOT_YET))
    generator: str | None = None


class Calibrator:
    """Gathers evidence over rounds. Between calibration rounds its band stands."""

    def __init__(self, calibration: Calibration, scorer: Scorer) -> None:
        if not isinstance(calibration, Calibration):
            raise TypeError(f"calibration must be Calibration(train_fn, data); got {calibration!r}")
        self._options, self._scorer = calibration, scorer
        seed = scorer.settings.clustering.random_state
        rng = np.random.default_rng(seed)
        with isolated_random_state(seed):
            self._pool = LabelledPool(calibration.data, rng)
        self._try_train_fn(rng)
        self._first_generator = json.dumps(rng.bit_generator.state)

    @property
    def schedule(self) -> str:
        options = self._options
        return (
            f"{options.references} references a level, in the first {options.first_rounds} "
            f"scored rounds and then one in {options.every}"
        )

    def calibrate(
        self,
        memory: CalibrationMemory,
        report: RoundReport,
        start: GlobalModel,
        aggregate: GlobalModel,
        reference: Reference | None,
    ) -> tuple[CalibrationMemory, RoundReport]:
        if report.status is not Status.OK or reference is None or aggregate.weights is None:
            return memory, replace(report, calibration_reason="the round was not scored")
        memory, seconds = replace(memory, rounds=memory.rounds + 1), None
        if memory.rounds <= self._options.first_rounds or memory.rounds % self._options.every == 0:
            started = time.perf_counter()
            try:
                memory = self._gather(memory, report, start, aggregate.weights.sent, reference)
            except Exception as error:
                reason = self._scorer.guard.handle("train simulated clients", error)
                memory = replace(memory, latest=CalibratedBand(None, reason))
            seconds = time.perf_counter() - started
        return memory, replace(
            report,
            calibrated_band=memory.latest.band,
            calibration_reason=memory.latest.reason,
            calibration_seconds=seconds,
        )

    def _gather(
        self,
        memory: CalibrationMemory,
        report: RoundReport,
        start: GlobalModel,
        shared: Collection[str],
        reference: Reference,
    ) -> CalibrationMemory:
        """`shared` names the tensors that this federation sends: the server sees no others."""
        clients = tuple(c for c in report.clients.values() if c.status is Status.OK)
        known_sizes = [client.num_examples for client in clients if client.num_examples]
        weights = start.weights
        if weights is None or not known_sizes:
            reason = "calibration needs previous_weights and num_examples"
            return replace(memory, latest=CalibratedBand(None, reason))
        rng = np.random.default_rng()
        rng.bit_generator.state = json.loads(memory.generator or self._first_generator)

        def simulate(level: Band, size: int) -> ClientScore:
            trained = self._train(weights.tensors, level, size, rng)
            sent = weights.overlaid({name: trained[name] for name in shared})
            return self._scorer.score_weights(sent, reference).score

        sizes = self._sizes(known_sizes)
        simulated = {level: tuple(simulate(level, size) for size in sizes) for level in SKEWS}
        evidence = (*memory.evidence, Evidence(clients, simulated))[-_POOLED_ROUNDS:]
        generator = json.dumps(rng.bit_generator.state)
        return CalibrationMemory(memory.rounds, evidence, judge(evidence), generator)

    def _sizes(self, real_sizes: Sequence[int]) -> list[int]:
        count = self._options.references
        sizes = np.quantile(real_sizes, (np.arange(count) + 0.5) / count)
        return [int(min(size, _MAX_REPEATS * self._pool.size)) for size in sizes]

    def _train(self, start: Tensors, level: Band, size: int, rng: np.random.Generator) -> Tensors:
        seed, reader = int(rng.integers(2**32)), self._scorer.reader
        with isolated_random_state(seed), torch.inference_mode(False), torch.enable_grad():
            model = reader.build(start).train()
            with self._scorer.runner.eagerly():
                self._options.train_fn(model, self._pool.draw(level, size, rng))
        return reader.tensors_from(model)

    def _try_train_fn(self, rng: np.random.Generator) -> None:
        initial = self._scorer.reader.template.tensors
        try:
            trained = self._train(initial, Band.IID, _TRIAL_ROWS, rng)
        except Exception as error:
            raise ValueError(
                f"train_fn failed on a trial with {_TRIAL_ROWS} samples ({describe(error)}); "
                "it must take (model, dataset) and train as a client does"
            ) from error
        if same(trained, initial):
            raise ValueError("train_fn changed nothing; it must train the given model in place")
