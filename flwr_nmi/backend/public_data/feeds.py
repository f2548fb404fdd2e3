"""The public data, cut into the batches that the model is given, and those on other scales."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from flwr_nmi.backend.public_data import batches
from flwr_nmi.backend.public_data.batches import Batch, Path, at, duplicate, tensors_in
from flwr_nmi.backend.public_data.padding import Padding, find_filler, find_padding

IGNORED_LABEL = -100  # torch's default ignore_index
_SAME = 0.1  # a factor this near to 1, with a shift this small a share of the spread, is no change


@dataclass(frozen=True)
class Feed:
    """One batch of `rows` samples. Any beyond `kept` only fill it up to a fixed size.

    `real` is true at the input's real positions. `real_outputs` is the same, but for an
    encoder-decoder model. `chosen` lists the (row, unit) pairs that are compared, if not all.
    """

    batch: Batch
    rows: int
    kept: int
    real: Tensor | None = None
    real_outputs: Tensor | None = None
    chosen: Tensor | None = None

    def real_units(self, units: int) -> Tensor:
        """Return True at each (row, unit) that may be compared."""
        mask = self.real_outputs
        if mask is None or mask.shape[1] != units:
            return torch.ones(self.kept, units, dtype=torch.bool)
        return mask[: self.kept].cpu()

    def pick(self, values: Tensor) -> Tensor:
        """Go from shape (rows, units, ...) to (n_chosen, ...)."""
        if self.chosen is None:
            return values[: self.kept].flatten(0, 1)
        return values[self.chosen[:, 0], self.chosen[:, 1]]


@dataclass(frozen=True)
class Masking:
    """How the batches show their padding. `decoded` is what a decoder is given, if there is one."""

    inputs: Padding | None
    decoded: Path | None
    decoder: Padding | None

    def feed(self, batch: Batch, rows: int, kept: int | None = None) -> Feed:
        real = self.inputs.real(batch) if self.inputs else None
        if real is not None and len(real) != rows:  # the rows of a graph's tables are no samples
            real = None
        real_outputs = real
        if self.decoded:
            real_outputs = at(batch, self.decoded) != IGNORED_LABEL
            if self.decoder:
                real_outputs &= self.decoder.real(batch)
        return Feed(batch, rows, kept or rows, real, real_outputs)


def find_masking(blocks: Sequence[Batch], inputs: Mapping[Path, str]) -> Masking:
    """Find how the data shows its padding, by the first block that has any."""
    padding = next(filter(None, (find_padding(block, inputs) for block in blocks)), None)
    by_name = {name: path for path, name in inputs.items()}
    decoded = by_name.get("labels") or by_name.get("decoder_input_ids")
    if decoded is None or at(blocks[0], decoded).ndim != 2:
        return Masking(padding, None, None)
    if mask := by_name.get("decoder_attention_mask"):
        return Masking(padding, decoded, Padding("mask", mask, decoded))
    fillers = (find_filler(block, decoded) for block in blocks)
    return Masking(padding, decoded, next(filter(None, fillers), None))


def fill_up(batch: Batch, size: int) -> Batch:
    """Return `size` rows, repeating the batch's own as often as it takes."""
    rows = batches.count_rows(batch)
    return batch if rows == size else batches.take(batch, [row % rows for row in range(size)])


def rescaled_feeds(feeds: Sequence[Feed]) -> Iterator[tuple[str, list[Feed]]]:
    """Yield each scaling in words, and the feeds with it. The largest float tensor is the input."""
    floats = [t for t in tensors_in(feeds[0].batch).values() if t.is_floating_point()]
    inputs = max(floats, key=Tensor.numel, default=None)
    if inputs is None or inputs.ndim < 2 or not (spread := float(inputs.float().std())) > 0:
        return
    low = float(inputs.min())
    span = float(inputs.max() - inputs.min())
    scalings = {  # a factor and a shift each
        "multiplied by 255": (255.0, 0.0),
        "divided by 255": (1 / 255, 0.0),
        "standardised": (1 / spread, -float(inputs.float().mean()) / spread),
        "scaled from 0 to 1": (1 / span, -low / span),
        "scaled from -1 to 1": (2 / span, -2 * low / span - 1),
        "scaled from 0 to 255": (255 / span, -255 * low / span),
    }
    for name, (factor, shift) in scalings.items():
        if abs(factor - 1) > _SAME or abs(shift) > _SAME * spread:
            change = partial(_rescale, like=inputs, factor=factor, shift=shift)
            yield name, [replace(feed, batch=duplicate(feed.batch, change)) for feed in feeds]


def _rescale(tensor: Tensor, like: Tensor, factor: float, shift: float) -> Tensor:
    is_input = tensor.dtype == like.dtype and tensor.ndim == like.ndim
    return factor * tensor + shift if is_input else tensor
