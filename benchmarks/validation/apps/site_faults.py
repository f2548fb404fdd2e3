"""Sites that are wrong from their first round, and the kinds of app that they are tried in."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from benchmarks.data import Samples
from benchmarks.validation.apps.app import Client, Variation


@dataclass(frozen=True)
class SiteFault:
    cause: str
    inputs: Callable[[Tensor], Tensor] = lambda x: x
    labels: Callable[[Tensor, int], Tensor] = lambda y, classes: y

    def within(self, app: Variation) -> Variation:
        """The app, with this fault at one site."""

        def spoil(x: Tensor, y: Tensor, classes: int) -> Samples:
            x, y = app.client.data(x, y, classes)
            return self.inputs(x), self.labels(y, classes)

        faulty = replace(app.client, data=spoil)
        return replace(app, client=faulty, others=app.client, at_one_site=True)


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
    "columns out of place": SiteFault("inputs", lambda x: x.roll(3, dims=1)),
}
APPS = {
    "plain": Variation(),
    "BatchNorm": Variation(model="batch norm"),
    "small last batches": Variation(client=Client(has_small_last_batch=True)),
    "scanners differ": Variation(client=Client(data=_own_scanner), model="batch norm"),
    "pretrained, frozen": Variation(model="batch norm", body="frozen"),
    "pretrained, fine-tuned": Variation(model="batch norm", body="fine-tuned"),
}
LATE_SPECIALIST, NO_LABELS = "a late specialist", "no public labels"
OTHER_APPS = {
    LATE_SPECIALIST: Variation(specialist_joins=10),
    NO_LABELS: Variation(has_labels=False),
}
