"""`DriftMonitor.observe` beside its floor, and beside what a user would write."""

import argparse
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from sklearn.cluster import KMeans
from sklearn.metrics import normalized_mutual_info_score
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks import models
from benchmarks.data import fashion_mnist
from benchmarks.language import lora_round
from benchmarks.rounds import TrainedRound, observer, resized, train_round
from benchmarks.tables import machine, table
from benchmarks.timing import race
from flwr_nmi import NMIRepresentations


@dataclass(frozen=True)
class Case:
    """Each client has `samples` of its own, and trains all layers or the `last_layers`."""

    build: Callable[[], nn.Module]
    clients: int
    samples: int
    images: int
    repeats: int = 3
    last_layers: int | None = None
    side: int = 28


CASES = {
    "mlp": Case(models.mlp, 50, 320, 2_000, repeats=31),
    "lenet": Case(models.lenet, 50, 320, 2_000, repeats=11),
    "resnet": Case(models.resnet18, 10, 128, 500),
    "resnet-last-block": Case(models.resnet18, 10, 128, 500, last_layers=4),
    "resnet-head": Case(models.resnet18, 20, 128, 500, last_layers=1),
    "resnet-224": Case(models.resnet18, 4, 8, 48, side=224),
}
_BATCH_SIZES = (8, 64, 256, 2_000)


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


def baseline(trained: TrainedRound, public: Tensor, batch: int) -> list[float]:
    kmeans = KMeans(10, n_init=10, random_state=42)
    reference, *clients = map(kmeans.fit_predict, forward_passes(trained, public, batch))
    return [normalized_mutual_info_score(reference, labels) for labels in clients]


def prepare(name: str) -> tuple[TrainedRound, TensorDataset]:
    """Train a case's round, and return it with its labelled public data."""
    case = CASES[name]
    torch.manual_seed(0)
    trained = train_round(case.build(), case.clients, case.samples, case.last_layers, case.side)
    images, labels = (part[: case.images] for part in fashion_mnist("t10k"))
    return trained, TensorDataset(resized(images, case.side), labels)


def measure(name: str) -> list[object]:
    case = CASES[name]
    trained, labelled = prepare(name)
    public, _ = labelled.tensors
    one = replace(trained, clients=dict(list(trained.clients.items())[: case.repeats // 2]))
    sizes = _BATCH_SIZES[:2] if case.side > 28 else _BATCH_SIZES[1:]
    floors = race({str(b): partial(floor, one, public, b) for b in sizes}, repeats=3)
    batch = int(min(floors, key=floors.__getitem__))  # the floor gets its best batch size
    calls: dict[str, Callable[[], object]] = {
        "floor": partial(floor, trained, public, batch),
        "monitor": observer(trained, labelled),
    }
    if name == "mlp":
        calls["no labels"] = observer(trained, public)
    if not case.last_layers:
        calls["baseline"] = partial(baseline, trained, public, batch)
    seconds = race(calls, case.repeats)
    gap = "" if case.last_layers else f"{_gap_to_untuned(trained, public, batch):.4f}"
    return [f"{name}, {case.clients} clients, {case.images:,} images", *_figures(seconds), gap]


def measure_language() -> list[object]:
    trained, texts = lora_round()
    batches = {str(size): partial(_text_floor, trained, texts, size) for size in (8, 64)}
    seconds = race(batches | {"monitor": observer(trained, texts)}, repeats=3)
    seconds["floor"] = min(seconds[size] for size in batches)
    title = f"distilgpt2 with LoRA, {len(trained.clients)} clients, {len(texts['input_ids'])} texts"
    return [title, *_figures(seconds), ""]


def _text_floor(trained: TrainedRound, texts: Mapping[str, Tensor], batch: int) -> None:
    for state in (trained.end, *trained.clients.values()):
        trained.model.load_state_dict(state, strict=False)
        with torch.no_grad():
            for ids, mask in zip(*(column.split(batch) for column in texts.values()), strict=True):
                trained.model(input_ids=ids, attention_mask=mask, use_cache=False)


def _gap_to_untuned(trained: TrainedRound, public: Tensor, batch: int) -> float:
    """Against plain passes, and the same clustering on one thread."""
    reference, *embeddings = forward_passes(trained, public, batch)
    plain = [NMIRepresentations(10, "anchored").compute(reference, e) for e in embeddings]
    first, again = (observer(trained, public)().clients for _ in range(2))
    assert first == again, "scores must repeat exactly"
    return max(
        abs((first[c].nmi or 0) - nmi) for c, nmi in zip(trained.clients, plain, strict=True)
    )


def _figures(seconds: Mapping[str, float]) -> list[str]:
    least = seconds["floor"]
    ours = seconds["monitor"]
    usual = seconds.get("baseline")
    return [
        f"{least:.3f} s",
        f"{ours:.3f} s",
        f"{ours / least:.2f}x",
        f"{seconds['no labels'] / least:.2f}x" if "no labels" in seconds else "",
        f"{usual / ours:.1f}x" if usual else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", choices=[*CASES, "lora"], nargs="+", default=[*CASES, "lora"])
    rows = [
        measure(name) if name in CASES else measure_language() for name in parser.parse_args().only
    ]
    columns = ["floor", "monitor", "of the floor", "without labels", "faster than baseline"]
    columns.append("gap to untuned NMI")
    print(machine(), table("One round", ["model", *columns], rows), sep="\n")


if __name__ == "__main__":
    main()
