"""Batch the public data: a few rows to try the model on, and then all of it."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from flwr_nmi.backend.probing import calls
from flwr_nmi.backend.probing.calls import NoCallError
from flwr_nmi.backend.probing.signatures import Signature, possible_calls
from flwr_nmi.backend.public_data import batches
from flwr_nmi.backend.public_data.batches import Batch, Path
from flwr_nmi.backend.public_data.feeds import Feed, Masking, fill_up
from flwr_nmi.backend.public_data.objects import to_device
from flwr_nmi.backend.public_data.padding import find_lengths, find_padding
from flwr_nmi.backend.public_data.reading import PublicData
from flwr_nmi.backend.running.plan import Call, main_tensor

# Values in a batch's largest activation: on a CPU, few enough to stay in cache, and
# enough to pay for laying out the weights, which convolutions do anew for every batch.
_CPU_BATCH_VALUES = 1 << 21
_ACCELERATOR_BATCH_VALUES = 1 << 25
_BATCH_SIZES = (8, 2_048)
_TRIAL_ROWS = (2, 5)  # two sizes, so that a wrong call cannot run by broadcasting


class Batching:
    """The public data on the device: `blocks` hold all of it, and `trials` a few rows each.

    A loader's own batches are not cut, and a given `batch_size` holds for the trials too.
    """

    def __init__(
        self, model: nn.Module, data: PublicData, batch_size: int | None, device: torch.device
    ) -> None:
        dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)

        def cast(tensor: Tensor) -> Tensor:
            if tensor.is_floating_point() and tensor.isnan().any():
                raise ValueError("data contains NaN; drop or fill those samples")
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        self.are_loader_batches = data.are_loader_batches
        self._size = batch_size
        self.device = device
        self.blocks = [batches.duplicate(block, cast) for block in data.blocks]
        block = self.blocks[0]
        self.lengths = find_lengths(block, next(possible_calls(Signature(model), block)).arguments)
        if self.are_loader_batches:
            self.trials = [block]
        else:
            sizes = [min(batch_size, batches.count_rows(block))] if batch_size else _TRIAL_ROWS
            self.trials = [batches.take(block, _varied_rows(block, size)) for size in sizes]
        self._move(staying=self.lengths)  # packing a sequence needs its lengths on the CPU

    def alternatives(self) -> Iterator[bool]:
        """Change the batches in one more way at each step, for a model that cannot take them."""
        size = None if self.are_loader_batches else self._size
        if size and batches.count_rows(self.trials[0]) < size:
            self.trials = [fill_up(self.trials[0], size)]
            yield True
        if self.lengths and self.device.type != "cpu":  # it may build a mask from the lengths
            self._move(staying=None)
            yield True

    def _move(self, staying: Path | None) -> None:
        def moved(batch: Batch) -> Batch:
            return to_device(batch, self.device, batches.at(batch, staying) if staying else None)

        self.blocks = list(map(moved, self.blocks))
        self.trials = list(map(moved, self.trials))

    def with_other_neighbours(self) -> Batch:
        """Return the last trial's first sample, among copies of its second."""
        rows = batches.count_rows(self.trials[-1])
        return batches.take(self.trials[-1], [0, *[1] * (rows - 1)])

    def count_rows(self, batch: Batch, model: nn.Module, call: Call) -> int:
        """Count a batch's samples. A loader's own has as many as the user's function gives rows."""
        if not self.are_loader_batches:
            return batches.count_rows(batch)
        output = main_tensor(calls.try_call(call, model, batch, str(call)))
        lengths = {len(column) for column in batches.tensors_in(batch).values() if column.ndim}
        shape = [1] if output is None else list(output.shape)
        is_second = len(shape) > 2 and shape[0] not in lengths and lengths == {shape[1]}
        return shape[1] if is_second else shape[0]

    def feeds(self, model: nn.Module, call: Call, masking: Masking, peak_values: int) -> list[Feed]:
        """Cut the data into batches. `peak_values` is one sample's largest activation."""
        if self.are_loader_batches:
            return [masking.feed(b, self.count_rows(b, model, call)) for b in self.blocks]
        on_cpu = self.device.type == "cpu"
        values = _CPU_BATCH_VALUES if on_cpu else _ACCELERATOR_BATCH_VALUES
        size = self._size or int(np.clip(values // max(peak_values, 1), *_BATCH_SIZES))
        # Copies, as each slice of a tensor would be pickled with the whole of it.
        copies = map(batches.duplicate, batches.split(self.blocks, size))
        parts = [(part, batches.count_rows(part)) for part in copies]
        short = next((part for part, rows in parts if rows < size), None)
        if self._size and short is not None and not _runs(call, model, short):
            return [masking.feed(fill_up(part, size), size, rows) for part, rows in parts]
        return [masking.feed(part, rows) for part, rows in parts]


def _varied_rows(block: Batch, count: int) -> list[int]:
    """Pick rows from all over the block. The first is the most padded, so a mask matters."""
    rows = np.linspace(0, batches.count_rows(block) - 1, count).astype(int).tolist()
    if padding := find_padding(block, {}):
        rows[0] = int(padding.real(block).sum(dim=1).argmin())
    return list(rows)


def _runs(call: Call, model: nn.Module, batch: Batch) -> bool:
    with suppress(NoCallError):
        calls.try_call(call, model, batch, "")
        return True
    return False
