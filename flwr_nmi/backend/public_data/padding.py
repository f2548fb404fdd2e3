"""Tell a sequence's real positions from its padding."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from flwr_nmi.backend.public_data.batches import LABEL_KEYS, Batch, Path, at, tensors_in
from flwr_nmi.runtime.text import words_in

# Whole names only: "length_of_stay" and "sepal_length" are features.
_LENGTHS = re.compile(r"(?i)((seq|sequence|input|src|source|text|token|valid|x)s?_?)?len(gth)?s?")


@dataclass(frozen=True)
class Padding:
    """How a batch shows its padding: by a mask, by lengths, or by `filler` in the sequence."""

    kind: Literal["mask", "lengths", "filler"]
    path: Path
    sequence: Path
    filler: float = 0

    def real(self, batch: Batch) -> Tensor:
        """Return True at the real positions, with shape (n_samples, n_positions)."""
        column: Tensor = at(batch, self.path)
        if self.kind == "lengths":
            return _up_to(column, at(batch, self.sequence))
        real = column != self.filler
        return real.any(dim=2) if real.ndim == 3 else real


def find_padding(batch: Batch, names: Mapping[Path, str]) -> Padding | None:
    """Find the padding of a batch's sequences, if they have any.

    `names` gives the parameter that takes each part of the batch, where that is known.
    """
    columns = tensors_in(batch)
    if (sequence := _find_sequence(columns, names)) is None:
        return None
    others = {path: column for path, column in columns.items() if path != sequence}
    if mask := next(_masks(others, sequence, columns[sequence], names), None):
        return mask
    lengths = find_lengths(batch, names)
    return Padding("lengths", lengths, sequence) if lengths else find_filler(batch, sequence)


def find_lengths(batch: Batch, names: Mapping[Path, str]) -> Path | None:
    """Find a column that fits the sequences, and is named as lengths are or marks their ends."""
    columns = tensors_in(batch)
    if (place := _find_sequence(columns, names)) is None:
        return None
    sequences = columns[place]
    for path, column in columns.items():
        if column.shape != sequences.shape[:1] or column.is_floating_point():
            continue
        shortest = int(column.min())
        longest = int(column.max())
        # By position alone, a parameter for lengths may be given the labels. Those start at 0.
        is_named = means_lengths(path[-1]) or (means_lengths(names.get(path)) and shortest > 0)
        fits = shortest >= 0 and longest <= sequences.shape[1]
        if fits and (is_named or (shortest > 0 and _marks_the_ends(column, sequences))):
            return path
    return None


def means_lengths(name: object) -> bool:
    return bool(_LENGTHS.fullmatch(str(name)))


def means_mask(name: object) -> bool:
    return "mask" in words_in(name)


def means_padding(name: object) -> bool:
    return bool(words_in(name) & {"pad", "padded", "padding"})


def find_filler(batch: Batch, path: Path) -> Padding | None:
    """Return a token, or a frame of zeros, that stands only in runs at one end of the sequences."""
    column = at(batch, path)
    is_tokens = column.ndim == 2 and not column.is_floating_point()
    if not is_tokens and column.ndim != 3:
        return None
    for end in (-1, 0):  # `mode` runs on the CPU, as MPS lacks it
        filler = int(column[:, end].cpu().mode().values) if is_tokens else 0
        padding = Padding("filler", path, path, filler)
        real = padding.real(batch)
        lengths = real.sum(dim=1)
        if lengths.min() < lengths.max() and _is_one_run(real if end else real.flip(1)):
            return padding
    return None


def is_binary(column: Tensor) -> bool:
    return bool(((column == 0) | (column == 1)).all())


def _name(path: Path, names: Mapping[Path, str]) -> str:
    return f"{path[-1] if path else ''} {names.get(path, '')}"


def _find_sequence(columns: Mapping[Path, Tensor], names: Mapping[Path, str]) -> Path | None:
    for path, column in columns.items():
        is_label = bool(path) and path[-1] in LABEL_KEYS
        is_mask = means_mask(_name(path, names)) or _is_flags(column)
        if column.ndim > 1 and not (is_label or is_mask):
            return path
    return None


def _is_flags(column: Tensor) -> bool:
    return column.ndim == 2 and is_binary(column)


def _is_one_run(real: Tensor) -> bool:
    """Return whether each row is real from its start up to some point, and padding from there."""
    return bool(real[:, 0].all() and (real[:, 1:] <= real[:, :-1]).all())


def _masks(
    columns: Mapping[Path, Tensor], path: Path, sequence: Tensor, names: Mapping[Path, str]
) -> Iterator[Padding]:
    """Yield each column that may be the sequence's mask, with the value that marks padding.

    Hugging Face marks the real positions with 1, and torch's transformers the padding.
    """
    flags = [p for p, c in columns.items() if _is_flags(c) and c.shape == sequence.shape[:2]]
    yield from (Padding("mask", p, path) for p in flags if p[-1] == "attention_mask")
    for flag in flags:
        name = _name(flag, names)
        if not means_mask(name) and (isinstance(flag[-1], str) or sequence.ndim > 3):
            continue
        likelier_first = (1, 0) if means_padding(name) else (0, 1)
        fillers = [filler for filler in likelier_first if _pads(columns[flag] != filler)]
        # Where both readings give runs, the padding is the side on which the sequence is constant.
        fillers.sort(key=lambda filler: len(sequence[columns[flag] == filler].unique()) > 1)
        if fillers and (means_mask(name) or (columns[flag] == fillers[0]).any()):
            yield Padding("mask", flag, path, fillers[0])


def _pads(real: Tensor) -> bool:
    return _is_one_run(real) or _is_one_run(real.flip(1))


def _up_to(lengths: Tensor, sequences: Tensor) -> Tensor:
    """Return True at the real positions, on the sequences' device.

    Lengths may have stayed on the CPU.
    """
    steps = torch.arange(sequences.shape[1], device=sequences.device)
    return steps < lengths.to(sequences.device).unsqueeze(1)


def _marks_the_ends(lengths: Tensor, sequences: Tensor) -> bool:
    """Return whether one value fills all beyond these lengths, and few sequences end in it."""
    beyond = sequences[~_up_to(lengths, sequences)].flatten()
    if not len(beyond) or (beyond != beyond[0]).any():
        return False
    last = sequences[torch.arange(len(lengths)), lengths.cpu().long() - 1].reshape(len(lengths), -1)
    return bool((last != beyond[0]).any(dim=1).float().mean() > 0.5)
