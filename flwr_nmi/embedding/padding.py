"""Tell a sequence's real positions from its padding."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from flwr_nmi.embedding.batches import LABEL_KEYS, Batch, Path, at, show_path, tensors_in


@dataclass(frozen=True)
class Padding:
    """Where a batch shows it: in a mask, in lengths, or as `filler` in the sequence itself."""

    kind: Literal["mask", "lengths", "filler"]
    path: Path
    sequence: Path
    filler: float = 0

    def real(self, batch: Batch) -> Tensor:
        """True at the real positions, with shape (n_samples, n_positions)."""
        column: Tensor = at(batch, self.path)
        if self.kind == "lengths":
            steps = torch.arange(at(batch, self.sequence).shape[1], device=column.device)
            return steps < column.unsqueeze(1)
        real = column != self.filler
        return real.any(dim=2) if real.ndim == 3 else real

    def __str__(self) -> str:
        place = show_path("batch", self.path)
        return (
            f"by the lengths in {place}"
            if self.kind == "lengths"
            else f"{self.filler:g} in {place}"
        )


def find_padding(batch: Batch, names: Mapping[Path, str]) -> Padding | None:
    """`names` gives the parameter that takes each part of the batch, where that is known."""
    columns = tensors_in(batch)
    sequence = next((path for path in columns if _is_sequence(path, columns[path], names)), None)
    if sequence is None:
        return None
    others = {path: column for path, column in columns.items() if path != sequence}
    found = (
        *_masks(others, sequence, columns[sequence], names),
        *_lengths(others, sequence, names),
    )
    return next(iter(found), None) or find_filler(batch, sequence)


def find_filler(batch: Batch, path: Path) -> Padding | None:
    """A token, or a frame of zeros, that stands only in runs at one end of the sequences."""
    column = at(batch, path)
    is_tokens = column.ndim == 2 and not column.is_floating_point()
    if not is_tokens and column.ndim != 3:
        return None
    for end in (-1, 0):
        padding = Padding(
            "filler", path, path, int(column[:, end].mode().values) if is_tokens else 0
        )
        real = padding.real(batch)
        lengths = real.sum(dim=1)
        if lengths.min() < lengths.max() and _is_one_run(real if end else real.flip(1)):
            return padding
    return None


def is_binary(column: Tensor) -> bool:
    return bool(((column == 0) | (column == 1)).all())


def _name(path: Path, names: Mapping[Path, str]) -> str:
    return f"{path[-1] if path else ''} {names.get(path, '')}".lower()


def _is_sequence(path: Path, column: Tensor, names: Mapping[Path, str]) -> bool:
    is_label = bool(path) and path[-1] in LABEL_KEYS
    return (
        column.ndim > 1 and not is_label and not ("mask" in _name(path, names) or _is_flags(column))
    )


def _is_flags(column: Tensor) -> bool:
    return column.ndim == 2 and is_binary(column)


def _is_one_run(real: Tensor) -> bool:
    """Whether each row is real from its start up to some point, and padding from there."""
    return bool(real[:, 0].all() and (real[:, 1:] <= real[:, :-1]).all())


def _masks(
    columns: Mapping[Path, Tensor], path: Path, sequence: Tensor, names: Mapping[Path, str]
) -> Iterator[Padding]:
    """Hugging Face marks the real positions with 1, and torch's transformers the padding."""
    flags = [p for p, c in columns.items() if _is_flags(c) and c.shape == sequence.shape[:2]]
    yield from (Padding("mask", p, path) for p in flags if p[-1] == "attention_mask")
    for flag in flags:
        name = _name(flag, names)
        if "mask" not in name and (isinstance(flag[-1], str) or sequence.ndim > 3):
            continue
        fillers = [f for f in ((1, 0) if "pad" in name else (0, 1)) if _pads(columns[flag] != f)]
        # Where both readings give runs, the padding is the side on which the sequence is constant.
        fillers.sort(key=lambda filler: len(sequence[columns[flag] == filler].unique()) > 1)
        if fillers and ("mask" in name or (columns[flag] == fillers[0]).any()):
            yield Padding("mask", flag, path, fillers[0])


def _pads(real: Tensor) -> bool:
    return _is_one_run(real) or _is_one_run(real.flip(1))


def _lengths(
    columns: Mapping[Path, Tensor], sequence: Path, names: Mapping[Path, str]
) -> Iterator[Padding]:
    for path, column in columns.items():
        if column.ndim == 1 and not column.is_floating_point() and "len" in _name(path, names):
            yield Padding("lengths", path, sequence)
