"""Ways in which one site goes wrong, and the kinds of app that they are tried in."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from flwr.serverapp.strategy import FedAvg
from torch import Tensor

from benchmarks.data import Samples
from benchmarks.validation.apps.app import Client, Variation


@dataclass(frozen=True)
class SiteFault:
    """`rows` chooses the samples, from their labels. `epochs` multiplies the usual ones."""

    cause: str
    inputs: Callable[[Tensor], Tensor] = lambda x: x
    labels: Callable[[Tensor, int], Tensor] = lambda y, classes: y
    rows: Callable[[Tensor], Tensor | slice] = lambda y: slice(None)
    pace: float = 1.0
    epochs: int = 1

    def within(self, app: Variation, onset: int = 1) -> Variation:
        """The app, with this fault at one site from round `onset`."""
        sound = app.client

        def spoil(x: Tensor, y: Tensor, classes: int) -> Samples:
            rows = self.rows(y)
            x, y = sound.data(x[rows], y[rows], classes)
            return self.inputs(x), self.labels(y, classes)

        pace, epochs = sound.pace * self.pace, sound.epochs * self.epochs
        faulty = replace(sound, data=spoil, pace=pace, epochs=epochs)
        return replace(app, client=faulty, others=sound, at_one_site=True, onset=onset)


def _half_at_random(y: Tensor, classes: int) -> Tensor:
    return torch.where(torch.rand(len(y)) < 0.5, torch.randint_like(y, classes), y)


def _mostly_its_rarer_classes(y: Tensor) -> Tensor:
    counts = y.bincount() + torch.rand(int(y.max()) + 1)
    is_rare = counts <= counts[counts >= 1].median()
    return torch.multinomial(is_rare[y] + 0.02, len(y), replacement=True)


def _swap_the_commonest(y: Tensor, classes: int) -> Tensor:
    a, b = y.bincount(minlength=classes).topk(2).indices.tolist()
    return torch.where(y == a, b, torch.where(y == b, a, y))


def _own_scanner(x: Tensor, y: Tensor, classes: int) -> Samples:
    return x * (0.75 + torch.rand(()) / 2) + 0.25 * x.std() * torch.randn(()), y


SITE_FAULTS = {
    "labels shifted by one": SiteFault("relabelled", labels=lambda y, classes: (y + 1) % classes),
    "its two commonest classes swapped": SiteFault("relabelled", labels=_swap_the_commonest),
    "labels shuffled": SiteFault("label-noise", labels=lambda y, _: y[torch.randperm(len(y))]),
    "inputs times 255": SiteFault("inputs", lambda x: 255 * x),
    "inputs inverted": SiteFault("inputs", lambda x: 1 - x),
    "columns out of place": SiteFault("inputs", lambda x: x.roll(3, dims=-1)),
}
IN_MID_RUN = SITE_FAULTS | {
    "half the labels random": SiteFault("label-noise", labels=_half_at_random),
    "inputs blank": SiteFault("inputs", torch.zeros_like),
    "no training": SiteFault("stalled", pace=0.0),
}
HARMLESS = {
    "three times the epochs": SiteFault("training", epochs=3),
    "a new class mix": SiteFault("class-mix", rows=_mostly_its_rarer_classes),
}
OF_TARGETS = {
    "targets with an offset": SiteFault("relabelled", labels=lambda y, _: y + 2),
    "targets in another unit": SiteFault("relabelled", labels=lambda y, _: 3 * y),
    "targets of the other sign": SiteFault("relabelled", labels=lambda y, _: -y),
    "inputs and targets in another unit": SiteFault("inputs", lambda x: 3 * x, lambda y, _: 3 * y),
}
OF_MASKS = {
    "masks inverted": SiteFault("relabelled", labels=lambda y, _: 1 - y),
    "masks transposed": SiteFault("relabelled", labels=lambda y, _: y.transpose(1, 2)),
    "masks empty": SiteFault("relabelled", labels=lambda y, _: 0 * y),
}
CHANGES = IN_MID_RUN | HARMLESS | OF_TARGETS | OF_MASKS
_TEXTBOOK = Client(pace=0.25, epochs=1)
TEXTBOOK_APPS = {
    "LeNet": Variation(client=_TEXTBOOK, model="lenet"),
    "MLP": Variation(client=_TEXTBOOK, model="mlp"),
    "MLP, no momentum": Variation(client=replace(_TEXTBOOK, momentum=0.0), model="mlp"),
}
TASK_APPS = {
    "regression": Variation(client=Client(pace=0.25)),
    "segmentation": Variation(client=Client(epochs=1), model="segmenter"),
}
APPS = {
    "plain": Variation(),
    "BatchNorm": Variation(model="batch norm"),
    "small last batches": Variation(client=Client(has_small_last_batch=True)),
    "scanners differ": Variation(client=Client(data=_own_scanner), model="batch norm"),
    "pretrained, frozen": Variation(model="batch norm", body="frozen"),
    "pretrained, fine-tuned": Variation(model="batch norm", body="fine-tuned"),
}
LATE_SPECIALIST, LONG = "a late specialist", "a long run"
OTHER_APPS = {
    LATE_SPECIALIST: Variation(specialist_joins=10),
    LONG: Variation(strategy=lambda _, **options: FedAvg(fraction_train=0.6, **options)),
}
