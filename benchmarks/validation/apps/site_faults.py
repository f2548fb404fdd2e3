"""Ways in which one site goes wrong, and the kinds of app that they are tried in."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from flwr.serverapp.strategy import FedAvg
from torch import Tensor

from benchmarks.data import Samples
from benchmarks.validation.apps.app import Client, Variation


@dataclass(frozen=True)
class SiteFault:
    """`rows` chooses the samples, from their labels. `epochs` multiplies the usual ones.

    `cause` is the right diagnosis. It is `None` for a change that is no fault.
    """

    cause: str | None
    inputs: Callable[[Tensor], Tensor] = lambda x: x
    labels: Callable[[Tensor, int], Tensor] = lambda y, classes: y
    rows: Callable[[Tensor], Tensor | slice] = lambda y: slice(None)
    pace: float = 1.0
    epochs: int = 1
    at_every_second_site: bool = False
    lasts: int | None = None  # rounds, after which it is mended

    def within(self, app: Variation, onset: int = 1) -> Variation:
        """The app, with this fault from round `onset`."""
        sound = app.client

        def spoil(x: Tensor, y: Tensor, classes: int) -> Samples:
            rows = self.rows(y)
            x, y = sound.data(x[rows], y[rows], classes)
            return self.inputs(x), self.labels(y, classes)

        faulty = replace(
            sound, data=spoil, pace=sound.pace * self.pace, epochs=sound.epochs * self.epochs
        )
        return replace(
            app,
            client=faulty,
            others=sound,
            at_one_site=not self.at_every_second_site,
            at_every_second_site=self.at_every_second_site,
            onset=onset,
            mended_in=None if self.lasts is None else onset + self.lasts,
        )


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


def _turned(x: Tensor) -> Tensor:
    """Turn images by a quarter. A table gets its columns in reverse."""
    side = math.isqrt(x[0].numel())
    if side < 8 or side**2 != x[0].numel():
        return x.flip(1)
    return x.reshape(-1, side, side).rot90(1, (1, 2)).reshape(x.shape)


SITE_FAULTS = {
    "labels shifted by one": SiteFault("relabelled", labels=lambda y, classes: (y + 1) % classes),
    "its two commonest classes swapped": SiteFault("relabelled", labels=_swap_the_commonest),
    "labels shuffled": SiteFault("label-noise", labels=lambda y, _: y[torch.randperm(len(y))]),
    "inputs times 255": SiteFault("inputs", lambda x: 255 * x),
    "inputs inverted": SiteFault(None, lambda x: 1 - x),
    "columns out of place": SiteFault(None, lambda x: x.roll(3, dims=-1)),
}
IN_MID_RUN = SITE_FAULTS | {
    "half the labels random": SiteFault("label-noise", labels=_half_at_random),
    "inputs blank": SiteFault("inputs", torch.zeros_like),
    "no training": SiteFault("stalled", pace=0.0),
}
HARMLESS = {
    "three times the epochs": SiteFault(None, epochs=3),
    "a new class mix": SiteFault(None, rows=_mostly_its_rarer_classes),
}
OF_LABELS = [name for name, fault in IN_MID_RUN.items() if fault.cause and "label" in fault.cause]
MENDED = {f"{name}, then mended": replace(IN_MID_RUN[name], lasts=6) for name in OF_LABELS}
_AT_ONE_SITE = {
    "inputs turned": SiteFault(None, _turned),
    "inputs inverted": SITE_FAULTS["inputs inverted"],
    "columns out of place": SITE_FAULTS["columns out of place"],
    "another gain and offset": SiteFault(None, lambda x: 0.6 * x + x.std()),
}
OTHER_INPUTS = _AT_ONE_SITE | {
    f"{name}, at every second site": replace(change, at_every_second_site=True)
    for name, change in _AT_ONE_SITE.items()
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
CHANGES = IN_MID_RUN | HARMLESS | MENDED | OTHER_INPUTS | OF_TARGETS | OF_MASKS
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
LATE_SPECIALIST = "a late specialist"
LONG = "a long run"
OTHER_APPS = {
    LATE_SPECIALIST: Variation(specialist_joins=10),
    LONG: Variation(strategy=lambda _, **options: FedAvg(fraction_train=0.6, **options)),
}
