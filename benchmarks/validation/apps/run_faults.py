"""Apps that go wrong though every site's data is sound, and unusual ones that are sound."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from flwr.app import ArrayRecord, Message
from flwr.serverapp import strategy as flower
from torch import Tensor, nn

from benchmarks.models import State
from benchmarks.validation.apps.app import Client, Turn, Variation

_NORM = "batch norm"

Rule = Callable[[str, Tensor, Tensor], Tensor]  # a tensor's name, its start and the clients' mean


class _Server(flower.FedAvg):
    """FedAvg, after which `rule` gives each new tensor."""

    def __init__(self, rule: Rule, **options: Any) -> None:
        super().__init__(**options)
        self._rule = rule

    def configure_train(self, server_round: int, arrays: ArrayRecord, *args: Any) -> Any:
        self._start = arrays.to_torch_state_dict()
        return super().configure_train(server_round, arrays, *args)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        arrays, metrics = super().aggregate_train(server_round, replies)
        mean = arrays.to_torch_state_dict() if arrays else {}
        state = {name: self._rule(name, self._start[name], mean[name]) for name in mean}
        return ArrayRecord(torch_state_dict=state), metrics


class _Forgetful(flower.FedAvg):
    """It aggregates, and goes on sending the first model."""

    def configure_train(self, server_round: int, arrays: ArrayRecord, *args: Any) -> Any:
        self._first: ArrayRecord = arrays if server_round == 1 else self._first
        return super().configure_train(server_round, self._first, *args)


class _FedNova(flower.FedAvg):
    """Wang et al. (2020), where a client's steps are in proportion to its samples."""

    def configure_train(self, server_round: int, arrays: ArrayRecord, *args: Any) -> Any:
        self._start = arrays.to_torch_state_dict()
        return super().configure_train(server_round, arrays, *args)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        contents = [reply.content for reply in replies]
        sizes = torch.tensor([float(str(c["metrics"]["num-examples"])) for c in contents])
        gain = sizes.square().sum() / sizes.sum() ** 2
        sent = [content.array_records["arrays"].to_torch_state_dict() for content in contents]
        state = {n: t + gain * sum(each[n] - t for each in sent) for n, t in self._start.items()}
        return ArrayRecord(torch_state_dict=state), None


def _with(kind: Any, *causes: str, model: str = "plain", **settings: Any) -> Variation:
    return Variation(causes, lambda _, **options: kind(**settings, **options), model=model)


def _server(rule: Rule, cause: str = "aggregation", model: str = "plain") -> Variation:
    return _with(_Server, cause, model=model, rule=rule)


def _statistics(rule: Callable[[Tensor, Tensor], Tensor]) -> Variation:
    return _server(
        lambda name, start, mean: rule(start, mean) if "running" in name else mean,
        "normalization",
        _NORM,
    )


def _private(noise: float, clip: float, *causes: str) -> Variation:
    wrap = flower.DifferentialPrivacyServerSideFixedClipping
    return Variation(causes, lambda n, **options: wrap(flower.FedAvg(**options), noise, clip, n))


def _adaptively_private(noise: float, *causes: str) -> Variation:
    wrap = flower.DifferentialPrivacyServerSideAdaptiveClipping
    return Variation(
        causes,
        lambda n, **options: wrap(
            flower.FedAvg(**options), noise, n, initial_clipping_norm=1.0, clipped_count_stddev=n
        ),
    )


def _clients(*causes: str, **client: Any) -> Variation:
    return Variation(causes, client=Client(**client))


def _one_site(cause: str, **client: Any) -> Variation:
    return replace(_clients(cause, **client), at_one_site=True)


def _public(change: Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]) -> Variation:
    return Variation(("public-data",), public=change)


def _rounded(step: Callable[[Tensor], Any]) -> Callable[[State], State]:
    return lambda state: {name: (t / step(t)).round() * step(t) for name, t in state.items()}


def _without_norms(state: State) -> State:
    return {name: tensor for name, tensor in state.items() if not name.startswith("1.")}


def _blended(turn: Turn) -> State:
    received = turn.received[-1]
    return {name: (t + (turn.own or received)[name]) / 2 for name, t in received.items()}


_TUNED_ON = {
    "the server keeps the old model": _server(lambda _, start, mean: start),
    "the weights sum to 2": _server(lambda _, start, mean: 2 * mean),
    "the weights sum to a half": _server(lambda _, start, mean: mean / 2),
    "the update is subtracted": _server(lambda _, start, mean: 2 * start - mean),
    "heavy privacy noise": _private(1.0, 2.0, "aggregation"),
    "moderate privacy noise": _private(0.3, 1.0, "aggregation"),
    "FedAdam at a rate of 1": _with(flower.FedAdam, "aggregation", eta=1.0),
    "a server rate of 10": _with(flower.FedAvgM, "aggregation", server_learning_rate=10.0),
    "FedAdam on BatchNorm": _with(
        flower.FedAdam, "normalization", "aggregation", model=_NORM, eta=0.2
    ),
    "statistics left behind": _statistics(lambda start, mean: start),
    "all start anew": _clients("wrong-start", start=lambda turn: turn.new),
    "all keep their own model": _clients(
        "wrong-start", start=lambda turn: turn.own or turn.received[-1]
    ),
    "one starts anew": _one_site("wrong-start", start=lambda turn: turn.new),
    "one is three rounds behind": _one_site("wrong-start", start=lambda t: t.received[-4:][0]),
    "nobody trains": _clients("stalled", pace=0.0),
    "a rate of almost nothing": _clients("stalled", "not-learning", pace=1e-4),
    "weights rounded to a tenth": _clients("stalled", pace=0.3, send=_rounded(lambda _: 0.1)),
    "logits into nll_loss": _clients("diverged", loss=nn.functional.nll_loss),
    "a rate 100 times too high": _clients("diverged", pace=100.0),
    "one site's rate is 300 times too high": _one_site("diverged", pace=300.0),
    "all have the same rows and seed": _clients("identical-replies", is_a_copy=True),
    "a count of NaN": _one_site("example-count", count=lambda _: math.nan),
    "a negative count": _one_site("example-count", count=lambda size: -size - 0.5),
    "public inputs divided by 255": _public(lambda x, y, _: (x / 255, y)),
    "public inputs not standardised": replace(
        _clients("public-data", data=lambda x, y, _: ((x - x.mean()) / x.std(), y)),
        public=lambda x, y, _: ((x - x.min()) / (x.max() - x.min()), y),
    ),
    "public labels shifted": _public(lambda x, y, classes: (x, (y + 1) % classes)),
    "labels out of step everywhere": _clients(
        "not-learning", data=lambda x, y, _: (x, y[torch.randperm(len(y))])
    ),
}
_HELD_OUT = {
    # The wrapper sees the same as when "all start from the first model".
    "the first model is sent every round": _with(_Forgetful, "aggregation", "wrong-start"),
    "the mean is divided again": _server(lambda _, start, mean: mean / 5),
    "only biases are averaged": _server(lambda n, start, mean: mean if "bias" in n else start),
    "adaptive clipping with heavy noise": _adaptively_private(1.5, "aggregation"),
    "a clipping norm of 0.01": _private(0.01, 0.01, "aggregation"),
    "FedAdagrad at a rate of 2": _with(flower.FedAdagrad, "aggregation", eta=2.0),
    "FedYogi at a rate of 0.0001": _with(flower.FedYogi, "aggregation", eta=1e-4),
    "statistics summed": _statistics(lambda start, mean: 5 * mean),
    "privacy noise on BatchNorm": replace(
        _private(0.5, 20.0, "normalization", "aggregation"), model=_NORM
    ),
    "all start from the first model": _clients("wrong-start", start=lambda t: t.received[0]),
    "all load the last layer alone": _clients(
        "wrong-start", start=lambda turn: turn.new | dict([*turn.received[-1].items()][-2:])
    ),
    "one keeps its own model": _one_site("wrong-start", start=lambda turn: turn.own or turn.new),
    "only BatchNorm's statistics move": replace(_clients("stalled", pace=0.0), model=_NORM),
    "weights of three bits": _clients(
        "stalled", pace=0.3, send=_rounded(lambda t: t.abs().max() / 3 + 1e-12)
    ),
    "the loss has the wrong sign": _clients(
        "diverged", loss=lambda logits, y: -nn.functional.cross_entropy(logits, y)
    ),
    "gradients are never cleared": _clients("diverged", pace=5.0, clears_gradients=False),
    "an infinite count": _one_site("example-count", count=lambda _: math.inf),
    "public inputs from 0 to 255": _public(
        lambda x, y, _: (255 * (x - x.min()) / (x.max() - x.min()), y)
    ),
    "public columns in another order": _public(lambda x, y, _: (x.flip(1), y)),
    "two public classes swapped": _public(lambda x, y, _: (x, torch.where(y < 2, 1 - y, y))),
    "a huge weight decay": _clients("not-learning", "diverged", weight_decay=1.0),
    "inputs blank everywhere": _clients("not-learning", data=lambda x, y, _: (0 * x, y)),
}
FAULTS = _TUNED_ON | {name: replace(v, is_held_out=True) for name, v in _HELD_OUT.items()}

SOUND = {
    "FedAvg": Variation(),
    "FedAvg, half take part": _with(flower.FedAvg, fraction_train=0.5),
    "FedAvg with BatchNorm": Variation(model=_NORM),
    "FedAvgM": _with(flower.FedAvgM, server_momentum=0.7),
    "FedProx": _with(flower.FedProx, proximal_mu=0.5),
    "FedAdam": _with(flower.FedAdam, eta=0.02),
    "FedYogi": _with(flower.FedYogi),
    "FedAdagrad": _with(flower.FedAdagrad),
    "FedMedian": _with(flower.FedMedian),
    "FedTrimmedAvg": _with(flower.FedTrimmedAvg),
    "Krum": _with(flower.Krum),
    "MultiKrum": _with(flower.MultiKrum, num_nodes_to_select=3),
    "Bulyan": _with(flower.Bulyan),
    "QFedAvg": _with(flower.QFedAvg, client_learning_rate=0.5),
    "mild privacy noise": _private(0.02, 2.0),
    "mild adaptive clipping": _adaptively_private(0.02),
    "FedBN": replace(_clients(send=_without_norms), model=_NORM),
    "LoRA": Variation(model="lora"),
    "slow learning": _clients(pace=0.1),
    "weight decay": _clients(weight_decay=0.005),
    "SCAFFOLD": _clients(uses_scaffold=True, momentum=0.0, pace=2.5),
    "FedNova": _with(_FedNova),
    "a moving mean": _with(_Server, rule=lambda _, start, mean: 0.9 * start + 0.1 * mean),
    "a rate that decays to 0": _clients(schedule=lambda n: (1 + math.cos(math.pi * n / 15)) / 2),
    "a rate that drops and restarts": _clients(schedule=lambda n: 0.1 if 6 <= n < 11 else 1),
    "a slow warm-up": _clients(schedule=lambda number: min(number / 8, 1) ** 3),
    "FedAdam with BatchNorm": _with(flower.FedAdam, model=_NORM, eta=0.01),
    "each keeps its head": _clients(send=lambda state: dict([*state.items()][:-2])),
    "each keeps its body": _clients(send=lambda state: dict([*state.items()][-2:])),
    "each blends in its own model": _clients(start=_blended),
}
