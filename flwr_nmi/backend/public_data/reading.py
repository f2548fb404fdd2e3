"""Read the public data once, so that every model sees the same rows in the same order."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from flwr_nmi.backend.public_data import batches
from flwr_nmi.backend.public_data.batches import Batch
from flwr_nmi.backend.public_data.objects import contents
from flwr_nmi.runtime.guard import require_memory
from flwr_nmi.runtime.random_state import GlobalGenerators, PrivateGenerator
from flwr_nmi.runtime.text import describe

_READ_ROWS = 256
_EMPTY = "data is empty; pass a few hundred public samples or more"


@dataclass(frozen=True)
class PublicData:
    """The public data as it was read: so many `samples`, of the `total` that were offered.

    With `are_loader_batches`, the blocks are a loader's own, which only the user's function can
    read. Both counts are then estimates.
    """

    blocks: list[Batch]
    samples: int
    total: int
    fingerprint: str
    are_loader_batches: bool = False

    @property
    def is_a_sample(self) -> bool:
        return self.samples < self.total


def read_public_data(
    data: Any, max_samples: int | None, seed: int, keep_batches: bool = False
) -> PublicData:
    """Copy `data`, or a seeded sample of its rows or, with `keep_batches`, of its batches.

    What a transform draws from NumPy or `random` is undone. That it does so is told by a second
    reading that differs, as the generators may have been moved by another thread.
    """
    before = GlobalGenerators()
    public = _read_once(data, max_samples, seed, keep_batches)
    if before.have_moved:
        with suppress(ValueError):  # a stream may be used up
            if _read_once(data, max_samples, seed, keep_batches).fingerprint != public.fingerprint:
                before.restore()
    return public


def _read_once(data: Any, max_samples: int | None, seed: int, keep_batches: bool) -> PublicData:
    with PrivateGenerator(seed):
        rng = np.random.default_rng(seed)
        is_samples = isinstance(data, IterableDataset) or hasattr(data, "__getitem__")
        if keep_batches and isinstance(data, Iterable) and not is_samples:
            return _read_loader_batches(data, max_samples, rng)
        return _read(data, max_samples, rng)


def _read_loader_batches(loader: Any, limit: int | None, rng: np.random.Generator) -> PublicData:
    """Return a random choice of batches in their own order, with about `limit` rows."""
    kept: list[tuple[float, int, Batch]] = []
    held = 0
    total = 0
    with _restoring_generators(loader):
        for batch in loader:
            rows = _estimate_rows(batch, loader)
            kept.append((rng.random(), rows, batches.duplicate(batch, batches.to_plain)))
            held += rows
            total += rows
            while limit is not None and held > limit and len(kept) > 1:
                held -= kept.pop(max(range(len(kept)), key=lambda index: kept[index][0]))[1]
            size = sum(part.nbytes for part in contents(batch) if isinstance(part, Tensor))
            _check_fits(size * len(kept), held)
    if not (blocks := [batch for *_, batch in kept]):
        raise ValueError(_EMPTY)
    fingerprint = _fingerprint(map(contents, blocks))
    return PublicData(blocks, held, total, fingerprint, are_loader_batches=True)


def _read(data: Any, max_samples: int | None, rng: np.random.Generator) -> PublicData:
    try:
        if isinstance(data, str | bytes):
            raise TypeError("it is a string")
        if _is_one_batch(data):
            blocks, total = _sample_stream([data], max_samples, rng)
        elif hasattr(data, "__getitem__") and not isinstance(data, IterableDataset):
            blocks = _sample_dataset(data, max_samples, rng)
            total = len(data)
        else:
            with _restoring_generators(data):
                stream = map(_as_batch, data) if isinstance(data, IterableDataset) else data
                blocks, total = _sample_stream(stream, max_samples, rng)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"cannot read data of type {type(data).__name__} ({describe(error)}); pass a tensor, "
            "a NumPy array, a DataFrame, or a Dataset or DataLoader of tensors, (x, y) pairs or "
            "dicts. Batches of any other kind need a DataLoader, and output_fn or embed_fn"
        ) from error
    if total == 0:
        raise ValueError(_EMPTY)
    blocks = batches.join(blocks)
    samples = sum(map(batches.count_rows, blocks))
    return PublicData(blocks, samples, total, _fingerprint(map(batches.columns, blocks)))


def _is_one_batch(data: Any) -> bool:
    is_pair = isinstance(data, tuple) and len(data) <= 3
    return is_pair or batches.is_table(data) or isinstance(data, Tensor | np.ndarray | Mapping)


def _sample_dataset(dataset: Any, limit: int | None, rng: np.random.Generator) -> list[Batch]:
    rows = _lowest(rng.random(len(dataset)), limit)
    if rows:
        _check_fits(batches.count_bytes(_as_batch(dataset[0])) * len(rows), len(rows))
    return [
        block
        for start in range(0, len(rows), _READ_ROWS)
        for block in batches.join([_as_batch(dataset[i]) for i in rows[start : start + _READ_ROWS]])
    ]


def _sample_stream(
    stream: Iterable[Any], limit: int | None, rng: np.random.Generator
) -> tuple[list[Batch], int]:
    """Return a uniform sample of a stream, and how many rows it had.

    The sample is the rows with the lowest random keys, which takes one pass and bounded memory.
    """
    kept: list[tuple[Batch, Any]] = []
    held = 0
    total = 0
    for batch in stream:
        if isinstance(batch, Tensor | np.ndarray) and limit is not None and len(batch) > limit:
            keys = rng.random(len(batch))  # spares a copy of a huge or memory-mapped array
            rows = _lowest(keys, limit)
            total += len(batch)
            batch = batches.to_plain(batch[rows])
            keys = keys[rows]
        else:
            if isinstance(batch, Tensor | np.ndarray):
                _check_fits(batch.nbytes, len(batch))
            batch = batches.to_plain(batch)
            keys = rng.random(batches.count_rows(batch))
            total += len(keys)
        if len(keys):
            kept.append((batch, keys))
            held += len(keys)
            _check_fits(batches.count_bytes(batch) // len(keys) * held, held)
        if limit is not None and held > 2 * limit:
            kept = _prune(kept, limit)
            held = limit
    if limit is not None and held > limit:
        kept = _prune(kept, limit)
    return [batch for batch, _ in kept], total


def _prune(kept: list[tuple[Batch, Any]], limit: int) -> list[tuple[Batch, Any]]:
    highest = np.sort(np.concatenate([keys for _, keys in kept]))[limit - 1]
    return [
        (batches.take(batch, rows), keys[rows])
        for batch, keys in kept
        if (rows := np.flatnonzero(keys <= highest).tolist())
    ]


def _lowest(keys: Any, limit: int | None) -> list[int]:
    return sorted(np.argsort(keys)[:limit].tolist())


def _check_fits(size: int, rows: int) -> None:
    require_memory(2 * size, f"keeping {rows:,} public samples", "lower max_samples")


def _as_batch(sample: Any) -> Batch:
    if isinstance(sample, Mapping):  # Hugging Face rows hold token ids and pixels as lists
        sample = {k: np.asarray(v) if _holds_numbers(v) else v for k, v in sample.items()}
    elif isinstance(sample, list) and _holds_numbers(sample):
        sample = np.asarray(sample)
    return batches.to_plain(default_collate([batches.duplicate(sample, batches.to_plain)]))


def _holds_numbers(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
        if isinstance(value, int | float):
            return True
    return False


@contextmanager
def _restoring_generators(loader: Any) -> Iterator[None]:
    """Put a loader's own generators back afterwards.

    A DataLoader may shuffle with a generator that training draws from too.
    """
    owners = (loader, getattr(loader, "sampler", None))
    generators = [g for owner in owners if (g := getattr(owner, "generator", None)) is not None]
    states = [(g, g.get_state()) for g in generators if isinstance(g, torch.Generator)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def _fingerprint(blocks: Iterable[Iterable[Any]]) -> str:
    digest = hashlib.sha256()
    for block in blocks:
        for column in block:
            if isinstance(column, Tensor):
                digest.update(f"{column.dtype}{tuple(column.shape)}".encode())
                digest.update(column.contiguous().flatten().view(torch.uint8).numpy().data)
            else:
                digest.update(ascii(column).encode())
    return digest.hexdigest()[:16]


def _estimate_rows(batch: Batch, loader: Any) -> int:
    """Estimate how many samples a loader's own batch has.

    Only the user's function knows for sure: a batch of graphs has a row for each node.
    """
    lengths = [len(part) for part in contents(batch) if isinstance(part, Tensor) and part.ndim]
    stated = getattr(loader, "batch_size", None)
    if isinstance(stated, int):
        return min(stated, max(lengths, default=stated))
    if lengths:
        return min(lengths)
    return len(batch) if isinstance(batch, list) else 1
