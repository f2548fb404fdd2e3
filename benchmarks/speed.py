"""`DriftMonitor.observe` beside its floor, and beside what a user would write."""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from sklearn.cluster import KMeans
from sklearn.metrics import normalized_mutual_info_score
from torch import Tensor

from benchmarks import models
from benchmarks.data import fashion_mnist
from benchmarks.rounds import TrainedRound, observer, train_round
from benchmarks.tables import machine, table
from benchmarks.timing import race
from flwr_nmi import NMIRepresentations

# The model, its clients, their samples, the public images, and the repeats.
CASES = {
    "mlp": (models.mlp, 50, 320, 2_000, 11),
    "lenet": (models.lenet, 50, 320, 2_000, 3),
    "resnet": (models.resnet18, 10, 128, 500, 3),
}
_BATCH_SIZES = (64, 256, 2_000)


def forward_passes(trained: TrainedRound, public: Tensor, batch: int) -> Iterator[Any]:
    """One plain pass for the global model and for each client's; yields the embeddings."""
    *body, head = trained.model.children()
    for state in (trained.end, *trained.clients.values()):
        trained.model.load_state_dict(state)
        with torch.no_grad():
            embedding = torch.cat([torch.nn.Sequential(*body)(x) for x in public.split(batch)])
            head(embedding)
        yield embedding.numpy()


def floor(trained: TrainedRound, public: Tensor, batch: int) -> None:
    for _ in forward_passes(trained, public, batch):
        pass


def baseline(trained: TrainedRound, public: Tensor, batch: int, starts: int) -> list[float]:
    kmeans = KMeans(10, n_init=starts, random_state=42)
    reference, *clients = map(kmeans.fit_predict, forward_passes(trained, public, batch))
    return [normalized_mutual_info_score(reference, labels) for labels in clients]


def measure(name: str) -> list[object]:
    build, clients, samples, images, repeats = CASES[name]
    torch.manual_seed(0)
    trained, public = train_round(build(), clients, samples), fashion_mnist("t10k")[0][:images]
    floors = race(
        {str(b): partial(floor, trained, public, b) for b in _BATCH_SIZES}, repeats=1 + repeats // 4
    )
    batch = int(min(floors, key=floors.__getitem__))  # the floor gets its best batch size
    seconds = race(
        {
            "floor": partial(floor, trained, public, batch),
            "baseline": partial(baseline, trained, public, batch, 10),
            "one start": partial(baseline, trained, public, batch, 1),
            "monitor": observer(trained, public),
        },
        repeats,
    )

    # The untuned path: plain passes, then the same clustering on one thread.
    reference, *embeddings = forward_passes(trained, public, batch)
    plain = [NMIRepresentations(10, "anchored").compute(reference, e) for e in embeddings]
    first, again = (observer(trained, public)().clients for _ in range(2))
    assert first == again, "scores must repeat exactly"
    gap = max(abs((first[c].nmi or 0) - nmi) for c, nmi in zip(trained.clients, plain, strict=True))
    return [
        f"{name}, {clients} clients, {images:,} images",
        *(f"{value:.3f} s" for value in seconds.values()),
        f"{seconds['baseline'] / seconds['monitor']:.1f}x",
        f"{seconds['monitor'] / seconds['floor']:.2f}x",
        f"{gap:.4f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", choices=CASES)
    only = parser.parse_args().only
    columns = ["floor", "baseline", "baseline, n_init=1", "monitor", "faster than baseline"]
    columns += ["of the floor", "largest gap to untuned NMI"]
    rows = [measure(name) for name in ([only] if only else CASES)]
    print(machine(), table("One round", ["model", *columns], rows), sep="\n")


if __name__ == "__main__":
    main()
