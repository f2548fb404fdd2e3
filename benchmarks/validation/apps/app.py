"""Run one app with Flower's own strategy and messages, and the monitor as users add it."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, Strategy
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.data import Samples
from benchmarks.models import State, state_of
from benchmarks.validation.apps.sites import Consortium, new_model
from flwr_nmi import Alert, DriftMonitor, NMIStrategy, Quarantine, RoundReport, client_name_mod
from flwr_nmi.demo.grid import LocalGrid

_EPOCHS, _BATCH, _SGD_RATE, _ADAM_RATE = 2, 32, 0.04, 0.004
_SMALL_BATCH, _PRETRAINING_TURNS = 3, 4


@dataclass(frozen=True)
class Turn:
    """What a client could start from: the global models so far, its own last one, or a new one."""

    received: list[State]
    own: State | None
    new: State


@dataclass(frozen=True)
class Client:
    """A sound client, unless a field is given. `pace` multiplies the optimizer's usual rate."""

    data: Callable[[Tensor, Tensor, int], Samples] = lambda x, y, classes: (x, y)
    start: Callable[[Turn], State] = lambda turn: turn.received[-1]
    loss: Callable[[Tensor, Tensor], Tensor] = nn.functional.cross_entropy
    send: Callable[[State], State] = lambda state: state
    count: Callable[[int], float] = lambda size: size
    pace: float = 1.0
    weight_decay: float = 0.0
    clears_gradients: bool = True
    is_a_copy: bool = False  # it has the first site's data and seed
    has_small_last_batch: bool = False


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


@dataclass(frozen=True)
class AppResult:
    """`accuracy` is the last model's on the public data, and 0 if that is broken."""

    history: list[RoundReport]
    culprit: str
    accuracy: float

    @property
    def alerts(self) -> list[Alert]:
        return [alert for report in self.history for alert in report.alerts]


def run_app(
    consortium: Consortium, variation: Variation, rounds: int, quarantine: Quarantine | None = None
) -> AppResult:
    sites = _Sites(consortium, variation)
    public = TensorDataset(*variation.public(*sites.public, sites.classes))
    monitor = DriftMonitor(
        sites.model, public if variation.has_labels else public.tensors[0], strict=True
    )
    strategy = variation.strategy(consortium.sites, fraction_evaluate=float(consortium.evaluates))
    nodes = {100 + site: {"partition-id": site} for site in range(consortium.sites)}
    arrays = ArrayRecord(torch_state_dict=variation.client.send(state_of(sites.model)))
    random.seed(consortium.seed)  # for Flower's sampling
    np.random.seed(consortium.seed)  # for its privacy noise
    grid = _Grid(sites.app(), nodes)
    grid.is_online = lambda node: (
        node != 100 + sites.culprit or len(monitor.history) + 1 >= (variation.specialist_joins or 0)
    )
    with np.errstate(all="ignore"):
        NMIStrategy(strategy, monitor, quarantine).start(grid, arrays, rounds)
    history = list(monitor.history)
    return AppResult(history, f"partition-{sites.culprit}", history[-1].accuracy or 0.0)


class _Grid(LocalGrid):
    is_online: Callable[[int], bool]

    def get_node_ids(self) -> list[int]:
        return [node for node in super().get_node_ids() if self.is_online(node)]


class _Sites:
    def __init__(self, consortium: Consortium, variation: Variation) -> None:
        self._consortium, self._kind = consortium, variation.model
        self.public, data = consortium.deal()
        self.classes = max(int(y.max()) for _, y in (self.public, *data)) + 1
        self.culprit = int(consortium.rng("culprit").integers(consortium.sites))
        sites = range(consortium.sites)
        chosen = sites[1::2] if variation.at_every_second_site else sites
        chosen = range(self.culprit, self.culprit + 1) if variation.at_one_site else chosen
        self._clients = [variation.client if site in chosen else variation.others for site in sites]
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
        self._received: dict[int, State] = {}
        self._own: dict[int, State] = {}

    def app(self) -> ClientApp:
        app = ClientApp(mods=[client_name_mod])
        app.train()(self._train)
        app.evaluate()(self._evaluate)
        return app

    def _new_model(self) -> nn.Module:
        return new_model(self._kind, self.public[0].shape[1], self.classes)

    def _pretrain(self, is_frozen: bool) -> None:
        for _ in range(_PRETRAINING_TURNS):
            self._fit(Client(), *self._consortium.warm_up(), proximal=0)
        *body, head = self.model.children()
        assert isinstance(head, nn.Linear)
        head.reset_parameters()
        nn.ModuleList(body).requires_grad_(not is_frozen)

    def _load(self, site: int, state: State) -> None:
        """What the server does not send stays as the site left it."""
        self.model.load_state_dict({**self._own.get(site, {}), **state}, strict=False)

    def _train(self, message: Message, context: Context) -> Message:
        site, config = int(context.node_config["partition-id"]), message.content["config"]
        client, number = self._clients[site], int(str(config["server-round"]))
        self._received[number] = _state_in(message)
        torch.manual_seed(hash((self._consortium.seed, number, 0 if client.is_a_copy else site)))
        turn = Turn([*self._received.values()], self._own.get(site), state_of(self._new_model()))
        self._load(site, client.start(turn))
        loss = self._fit(client, *self._data[site], float(str(config.get("proximal-mu", 0))))
        self._own[site] = state_of(self.model)
        arrays = ArrayRecord(torch_state_dict=client.send(self._own[site]))
        figures = {"num-examples": client.count(len(self._data[site][1])), "train_loss": loss}
        return _reply(message, figures, arrays=arrays)

    def _fit(self, client: Client, x: Tensor, y: Tensor, proximal: float) -> float:
        parameters = [p for p in self.model.train().parameters() if p.requires_grad]
        anchors = [parameter.detach().clone() for parameter in parameters if proximal]
        optimizer, losses = self._optimizer(client, parameters), []
        for _ in range(_EPOCHS):
            for rows in _batches(len(y), client.has_small_last_batch):
                if client.clears_gradients:
                    optimizer.zero_grad()
                loss = client.loss(self.model(x[rows]), y[rows])
                losses.append(loss.item())
                for parameter, anchor in zip(parameters, anchors, strict=False):
                    loss = loss + proximal / 2 * (parameter - anchor).square().sum()
                loss.backward()
                optimizer.step()
        self.model.zero_grad()
        return sum(losses) / len(losses)

    def _optimizer(self, client: Client, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        shared: dict[str, Any] = {"weight_decay": client.weight_decay, "fused": True}
        if self._consortium.adam:
            return torch.optim.Adam(parameters, _ADAM_RATE * client.pace, **shared)
        return torch.optim.SGD(parameters, _SGD_RATE * client.pace, momentum=0.9, **shared)

    def _evaluate(self, message: Message, context: Context) -> Message:
        site = int(context.node_config["partition-id"])
        self._load(site, _state_in(message))
        x, y = self._data[site]
        with torch.no_grad():
            accuracy = float((self.model.eval()(x).argmax(dim=1) == y).float().mean())
        return _reply(message, {"num-examples": len(y), "accuracy": accuracy})


def _batches(size: int, last_is_small: bool) -> Sequence[Tensor]:
    rows, last = torch.randperm(size), _SMALL_BATCH * last_is_small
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
