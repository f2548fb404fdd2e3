"""How long a round waits for the monitor, in the foreground and in the background."""

import logging
import time
from collections.abc import Iterable
from statistics import median
from typing import Any

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, Strategy

from benchmarks.data import fashion_mnist
from benchmarks.language import lora_round
from benchmarks.rounds import TrainedRound, train_round
from benchmarks.speed import CASES
from benchmarks.tables import machine, share, table
from flwr_nmi import DriftMonitor, NMIStrategy
from flwr_nmi.demo.grid import LocalGrid

_ROUNDS = 4
_CLIENTS_TAKE = 2.0  # times as long as the scoring


class _RemoteClients(LocalGrid):
    """They leave the server idle for `seconds`. `waits` are its times between two rounds."""

    def __init__(self, trained: TrainedRound, seconds: float) -> None:
        app = ClientApp()
        states = list(trained.clients.values())

        @app.train()
        def train(message: Message, context: Context) -> Message:
            arrays = ArrayRecord(torch_state_dict=states[context.node_id - 100])
            metrics = MetricRecord({"num-examples": 100})
            return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

        super().__init__(app, {100 + number: {} for number in range(len(states))})
        self._seconds = seconds
        self._replied = 0.0
        self.waits: list[float] = []

    def send_and_receive(self, messages: Iterable[Message], **options: Any) -> list[Message]:
        if not (messages := list(messages)):
            return []
        if self._replied:
            self.waits.append(time.perf_counter() - self._replied)
        time.sleep(self._seconds)
        replies = super().send_and_receive(messages)
        self._replied = time.perf_counter()
        return replies


def measure(name: str, trained: TrainedRound, public: Any) -> list[str]:
    def wait(background: bool | None, seconds: float = 0.0) -> float:
        strategy: Strategy = FedAvg(fraction_evaluate=0)
        if background is not None:
            monitor = DriftMonitor(trained.model, public, strict=True)
            strategy = NMIStrategy(strategy, monitor, background=background)
        grid = _RemoteClients(trained, seconds)
        strategy.start(grid, ArrayRecord(torch_state_dict=trained.start), _ROUNDS)
        return median(grid.waits)

    plain = wait(None)
    foreground = wait(False) - plain
    background = max(wait(True, _CLIENTS_TAKE * foreground) - plain, 0)
    return [name, f"{foreground:.3f} s", f"{background:.3f} s", share(background / foreground, 1)]


def main() -> None:
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    rows = []
    for name, case in (("MLP", CASES["mlp"]), ("ResNet-18", CASES["resnet"])):
        public = tuple(part[: case.images] for part in fashion_mnist("t10k"))
        rows.append(measure(name, train_round(case.build(), case.clients, case.samples), public))
    rows.append(measure("distilgpt2 with LoRA", *lora_round()))
    columns = ["model", "added wait", "in the background", "of the first"]
    print(machine(), table("The wait beyond plain FedAvg's", columns, rows), sep="\n")


if __name__ == "__main__":
    main()
