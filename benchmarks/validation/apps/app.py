"""Run one app with Flower's own strategy and messages, and the monitor as users add it."""

import copy
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from statistics import median
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, Strategy
from torch import Tensor, nn

from benchmarks.data import Samples
from benchmarks.models import State, state_of
from benchmarks.validation.apps.sites import Consortium, new_model
from flwr_nmi import (
    Alert,
    DriftMonitor,
    Health,
    NMIStrategy,
    Quarantine,
    RoundReport,
    Status,
    client_name_mod,
)
from flwr_nmi.demo.grid import LocalGrid

_BATCH = 32
_SGD_RATE = 0.04
_ADAM_RATE = 0.004
_ABOUT_AS_GOOD = 0.75
_SMALL_BATCH = 3
_PRETRAINING_TURNS = 4


def usual_loss(outputs: Tensor, y: Tensor) -> Tensor:
    loss = nn.functional.mse_loss if y.is_floating_point() else nn.functional.cross_entropy
    return loss(outputs, y)


@dataclass(frozen=True)
class Turn:
    """What a client could start from: the global models so far, its own last one, or a new one."""

    received: list[State]
    own: State | None
    new: State


@dataclass(frozen=True)
class Client:
    """A sound client, unless a field is given. `pace` multiplies the optimizer's usual rate.

    So does `schedule`, which is given the round.
    """

    data: Callable[[Tensor, Tensor, int], Samples] = lambda x, y, classes: (x, y)
    start: Callable[[Turn], State] = lambda turn: turn.received[-1]
    loss: Callable[[Tensor, Tensor], Tensor] = usual_loss
    send: Callable[[State], State] = lambda state: state
    count: Callable[[int], float] = lambda size: size
    pace: float = 1.0
    weight_decay: float = 0.0
    clears_gradients: bool = True
    is_a_copy: bool = False  # it has the first site's data and seed
    has_small_last_batch: bool = False
    epochs: int = 2
    momentum: float = 0.9
    schedule: Callable[[int], float] = lambda number: 1.0
    uses_scaffold: bool = False


@dataclass(frozen=True)
class Variation:
    """What sets an app apart from plain FedAvg. `causes` are the right diagnoses, if it is a fault.

    `strategy` is given the number of sites and FedAvg's options. `client` stands for every site
    or, with `at_one_site` or `at_every_second_site`, for those beside the `others`. `body` is
    "new", or a pretrained one that is "frozen" or "fine-tuned". From round `specialist_joins`, one
    site brings the last classes.
    """

    causes: tuple[str, ...] = ()
    strategy: Callable[..., Strategy] = lambda sites, **options: FedAvg(**options)
    client: Client = field(default_factory=Client)
    at_one_site: bool = False
    public: Callable[[Tensor, Tensor, int], Samples] = lambda x, y, classes: (x, y)
    model: str = "plain"
    is_held_out: bool = False  # no constant was chosen on it
    others: Client = field(default_factory=Client)
    body: str = "new"
    specialist_joins: int | None = None
    has_labels: bool = True
    at_every_second_site: bool = False
    onset: int = 1  # before this round, every site is as the `others`
    mended_in: int | None = None  # and so it is again from this round


@dataclass(frozen=True)
class AppResult:
    """`relabelled` has the culprit's (from, to) pairs of classes.

    `changed` are the sites that the variation applies to. `served` has the last model's accuracy on
    each site's own data, where that is asked for.
    """

    history: list[RoundReport]
    culprit: str
    relabelled: frozenset[tuple[int, int]] = frozenset()
    changed: Sequence[str] = ()
    served: Mapping[str, float] = field(default_factory=dict)

    @property
    def well_served(self) -> set[str]:
        """The changed sites at which the model is about as good as at the others."""
        usual = median(value for site, value in self.served.items() if site not in self.changed)
        return {site for site in self.changed if self.served[site] >= _ABOUT_AS_GOOD * usual}

    @property
    def accuracy(self) -> float:
        """The last model's on the public data, and 0 if that is broken."""
        return self.history[-1].accuracy or 0.0

    @property
    def alerts(self) -> list[Alert]:
        return [alert for report in self.history for alert in report.alerts]

    @property
    def needs_attention(self) -> bool:
        return any(report.health is Health.NEEDS_ATTENTION for report in self.history)

    @property
    def confirmed_in(self) -> int | None:
        """The first round with an alert that names the culprit."""
        named = (r.round for r in self.history for a in r.alerts if a.client == self.culprit)
        return next(named, None)

    @property
    def is_suspected(self) -> bool:
        """Whether the culprit ever has a problem, confirmed or not."""
        return any(p.client == self.culprit for r in self.history for p in r.problems)

    @property
    def is_still_open(self) -> bool:
        return any(problem.client == self.culprit for problem in self.history[-1].problems)

    @property
    def stays_confirmed(self) -> bool:
        return any(p.client == self.culprit and p.confirmed for p in self.history[-1].problems)


@dataclass(frozen=True)
class RecordedApp:
    """All that a monitor was given. `rounds` has the arguments of `observe`, and evaluations."""

    model: nn.Module
    public: Samples
    rounds: list[dict[str, Any]]
    culprit: str
    relabelled: frozenset[tuple[int, int]]


def run_app(
    consortium: Consortium, variation: Variation, rounds: int, quarantine: Quarantine | None = None
) -> AppResult:
    sites = _Sites(consortium, variation)
    public = sites.public if variation.has_labels else sites.public[0]
    monitor = DriftMonitor(sites.model, public, strict=True)
    last = sites.run(monitor, rounds, quarantine)
    return sites.result(list(monitor.history), last.to_torch_state_dict())


def with_sites(
    consortium: Consortium,
    variation: Variation,
    history: list[RoundReport],
    last: Mapping[str, Any],
) -> AppResult:
    """Return the result of a replayed run, whose `last` global weights are given as arrays."""
    state = {name: torch.tensor(array) for name, array in last.items()}
    return _Sites(consortium, variation).result(history, state)


def record_app(consortium: Consortium, variation: Variation, rounds: int) -> RecordedApp:
    """Without quarantine, training does not depend on the monitor, so any can replay the run."""
    sites = _Sites(consortium, variation)
    model = copy.deepcopy(sites.model)
    recorder = _Recorder(sites.model, sites.public[0], strict=True)
    recorder.rounds = []
    sites.run(recorder, rounds)
    return RecordedApp(model, sites.public, recorder.rounds, sites.culprit_name, sites.relabelled)


class _Recorder(DriftMonitor):
    rounds: list[dict[str, Any]]

    def observe(self, number: int, end: Any, sent: Any, **known: Any) -> RoundReport:  # type: ignore[override]
        def arrays(payload: Any) -> dict[str, Any] | None:
            return payload and {name: tensor.numpy() for name, tensor in payload.items()}

        known |= {
            "global_weights": arrays(end),
            "previous_weights": arrays(known["previous_weights"]),
        }
        known["client_weights"] = {name: arrays(payload) for name, payload in sent.items()}
        self.rounds.append({"server_round": number, "evaluations": {}, **known})
        return RoundReport(number, Status.SKIPPED)

    def record_evaluations(self, server_round: int, evaluations: Any) -> None:
        self.rounds[-1]["evaluations"] = evaluations


class _Grid(LocalGrid):
    is_online: Callable[[int], bool]

    def get_node_ids(self) -> list[int]:
        return [node for node in super().get_node_ids() if self.is_online(node)]


class _Sites:
    def __init__(self, consortium: Consortium, variation: Variation) -> None:
        self._consortium = consortium
        self._kind = variation.model
        self._variation = variation
        (public, data) = consortium.deal()
        self.classes = max(int(y.max()) for _, y in (public, *data)) + 1
        self._outputs = public[1].shape[1] if public[1].is_floating_point() else self.classes
        self.public = public
        self.culprit = int(consortium.rng("culprit").integers(consortium.sites))
        sites = range(consortium.sites)
        chosen = sites[1::2] if variation.at_every_second_site else sites
        chosen = range(self.culprit, self.culprit + 1) if variation.at_one_site else chosen
        self._clients = [variation.client if site in chosen else variation.others for site in sites]
        self._variates: dict[int, list[Tensor]] = {}  # SCAFFOLD's, by site
        torch.manual_seed(consortium.seed)
        self.model = self._new_model()
        if variation.body != "new":
            self._pretrain(is_frozen=variation.body == "frozen")
        if variation.specialist_joins:
            data = _with_a_specialist(data, self.culprit, self.classes - 1 - self.classes // 10)
        self._data = [
            client.data(*data[0 if client.is_a_copy else site], self.classes)
            for site, client in enumerate(self._clients)
        ]
        self._sound_data = list(self._data)
        if variation.onset > 1:
            for site in chosen:
                self._sound_data[site] = variation.others.data(*data[site], self.classes)
        self.changed = [f"partition-{site}" for site in chosen]
        self.public = variation.public(*public, self.classes)
        before = data[self.culprit][1]
        after = self._data[self.culprit][1]
        are_classes = before.shape == after.shape and before.ndim == 1
        pairs = zip(before.tolist(), after.tolist(), strict=True) if are_classes else ()
        self.relabelled = frozenset((a, b) for a, b in pairs if a != b)
        self.culprit_name = f"partition-{self.culprit}"
        self._received: dict[int, State] = {}
        self._own: dict[int, State] = {}
        self._mean_variate: list[Tensor] = []

    def run(
        self, monitor: DriftMonitor, rounds: int, quarantine: Quarantine | None = None
    ) -> ArrayRecord:
        consortium = self._consortium
        variation = self._variation
        strategy = variation.strategy(
            consortium.sites, fraction_evaluate=float(consortium.evaluates)
        )
        nodes = {100 + site: {"partition-id": site} for site in range(consortium.sites)}
        arrays = ArrayRecord(torch_state_dict=variation.client.send(state_of(self.model)))
        random.seed(consortium.seed)  # for Flower's sampling
        np.random.seed(consortium.seed)  # for its privacy noise
        grid = _Grid(self.app(), nodes)
        joins = variation.specialist_joins or 0
        grid.is_online = lambda node: node != 100 + self.culprit or len(self._received) + 1 >= joins
        with np.errstate(all="ignore"):
            return NMIStrategy(strategy, monitor, quarantine).start(grid, arrays, rounds).arrays

    def result(self, history: list[RoundReport], last: State) -> AppResult:
        self.model.load_state_dict(last, strict=False)
        with torch.no_grad():
            served = {
                f"partition-{site}": float((self.model.eval()(x).argmax(dim=1) == y).float().mean())
                for site, (x, y) in enumerate(self._data)
            }
        return AppResult(history, self.culprit_name, self.relabelled, self.changed, served)

    def app(self) -> ClientApp:
        app = ClientApp(mods=[client_name_mod])
        app.train()(self._train)
        app.evaluate()(self._evaluate)
        return app

    def _new_model(self) -> nn.Module:
        return new_model(self._kind, self.public[0].shape[1], self._outputs)

    def _pretrain(self, is_frozen: bool) -> None:
        for _ in range(_PRETRAINING_TURNS):
            self._fit(Client(), *self._consortium.warm_up(), proximal=0)
        *body, head = self.model.children()
        assert isinstance(head, nn.Linear)
        head.reset_parameters()
        nn.ModuleList(body).requires_grad_(not is_frozen)

    def _site(self, site: int) -> tuple[Client, Samples]:
        """How it trains, and on what, in the current round."""
        variation = self._variation
        if not variation.onset <= max(self._received) < (variation.mended_in or math.inf):
            return variation.others, self._sound_data[site]
        return self._clients[site], self._data[site]

    def _load(self, site: int, state: State) -> None:
        """What the server does not send stays as the site left it."""
        self.model.load_state_dict({**self._own.get(site, {}), **state}, strict=False)

    def _train(self, message: Message, context: Context) -> Message:
        site = int(context.node_config["partition-id"])
        config = message.content["config"]
        number = int(str(config["server-round"]))
        if number not in self._received:
            columns = zip(*self._variates.values(), strict=True)
            self._mean_variate = [torch.stack(each).mean(dim=0) for each in columns]
        self._received[number] = _state_in(message)
        client, (x, y) = self._site(site)
        torch.default_generator.manual_seed(
            hash((self._consortium.seed, number, 0 if client.is_a_copy else site))
        )
        turn = Turn([*self._received.values()], self._own.get(site), state_of(self._new_model()))
        self._load(site, client.start(turn))
        client = replace(client, pace=client.pace * client.schedule(number))
        loss = self._fit(client, x, y, float(str(config.get("proximal-mu", 0))), site)
        self._own[site] = state_of(self.model)
        arrays = ArrayRecord(torch_state_dict=client.send(self._own[site]))
        figures = {"num-examples": client.count(len(y)), "train_loss": loss}
        return _reply(message, figures, arrays=arrays)

    def _fit(self, client: Client, x: Tensor, y: Tensor, proximal: float, site: int = 0) -> float:
        parameters = [p for p in self.model.train().parameters() if p.requires_grad]
        anchors = [parameter.detach().clone() for parameter in parameters]
        own = self._variates.get(site, [])
        corrections = [a - b for a, b in zip(self._mean_variate, own, strict=False)] if own else []
        optimizer = self._optimizer(client, parameters)
        losses = []
        for _ in range(client.epochs):
            for rows in _batches(len(y), client.has_small_last_batch):
                if client.clears_gradients:
                    optimizer.zero_grad()
                loss = client.loss(self.model(x[rows]), y[rows])
                losses.append(loss.item())
                for parameter, anchor in zip(parameters, anchors if proximal else (), strict=False):
                    loss = loss + proximal / 2 * (parameter - anchor).square().sum()
                for parameter, correction in zip(parameters, corrections, strict=False):
                    loss = loss + (parameter * correction).sum()
                loss.backward()
                optimizer.step()
        self.model.zero_grad()
        if client.uses_scaffold:  # option II of Karimireddy et al. (2020)
            length = len(losses) * optimizer.defaults["lr"]
            moved = [(a - p.detach()) / length for a, p in zip(anchors, parameters, strict=True)]
            self._variates[site] = [
                m - c for m, c in zip_longest(moved, corrections, fillvalue=torch.zeros(()))
            ]
        return sum(losses) / len(losses)

    def _optimizer(self, client: Client, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        shared: dict[str, Any] = {"weight_decay": client.weight_decay, "fused": True}
        if self._consortium.adam and client.momentum:
            return torch.optim.Adam(parameters, _ADAM_RATE * client.pace, **shared)
        return torch.optim.SGD(
            parameters, _SGD_RATE * client.pace, momentum=client.momentum, **shared
        )

    def _evaluate(self, message: Message, context: Context) -> Message:
        site = int(context.node_config["partition-id"])
        self._load(site, _state_in(message))
        _, (x, y) = self._site(site)
        with torch.no_grad():
            outputs = self.model.eval()(x)
        figures = {"num-examples": len(y), "loss": float(usual_loss(outputs, y))}
        if not y.is_floating_point():
            figures["accuracy"] = float((outputs.argmax(dim=1) == y).float().mean())
        return _reply(message, figures)


def _batches(size: int, last_is_small: bool) -> Sequence[Tensor]:
    rows = torch.randperm(size)
    last = _SMALL_BATCH * last_is_small
    even = rows[last:].tensor_split(max(1, round(size / _BATCH)))
    return (*even, rows[:last]) if last else even


def _with_a_specialist(data: Sequence[Samples], specialist: int, first: int) -> list[Samples]:
    """It gets all samples of the classes from `first` on, and keeps none of the others."""
    held = [(x[y < first], y[y < first]) for x, y in data]
    x, y = (torch.cat(parts) for parts in zip(*data, strict=True))
    held[specialist] = x[y >= first], y[y >= first]
    return held


def _state_in(message: Message) -> State:
    """Some strategies turn a scalar buffer into an array of one value."""
    arrays = message.content.array_records["arrays"].items()
    return {name: torch.tensor(array.numpy()) for name, array in arrays}


def _reply(message: Message, figures: Mapping[str, float], **records: Any) -> Message:
    content = RecordDict({"metrics": MetricRecord(dict(figures)), **records})
    return Message(content, reply_to=message)
