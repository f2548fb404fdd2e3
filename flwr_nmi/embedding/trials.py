"""The few batches on which a model is tried, and the batches that it then gets."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from flwr_nmi.embedding import batches
from flwr_nmi.embedding.batches import Batch
from flwr_nmi.embedding.calling import Call
from flwr_nmi.embedding.choosing import NoCallError, try_call
from flwr_nmi.embedding.data import PublicData
from flwr_nmi.embedding.feeds import Feed, Masking, fill_up
from flwr_nmi.embedding.padding import find_padding
from flwr_nmi.embedding.pooling import main_tensor

# Values in a batch's largest activation: on a CPU, few enough to stay in cache, and
# enough to pay for laying out the weights, which convolutions do anew for every batch.
_CPU_BATCH_VALUES = 1 << 21
_ACCELERATOR_BATCH_VALUES = 1 << 25
_BATCH_SIZES = (8, 2_048)
_TRIAL_ROWS = (2, 5)  # two sizes, so that no call runs by a lucky broadcast


class Batching:
    """A loader's own batches stay whole, and a given `batch_size` holds from the first trial."""

    def __init__(
        self, data: PublicData, batch_size: int | None, device: torch.device, dtype: torch.dtype
    ) -> None:
        def place(tensor: Tensor) -> Tensor:
            if tensor.is_floating_point() and tensor.isnan().any():
                raise ValueError("data contains NaN; drop or fill those samples")
            return tensor.to(device, dtype if tensor.is_floating_point() else None)

        self.is_whole, self._size, self.device = data.is_whole, batch_size, device
        self.blocks = [batches.duplicate(block, place) for block in data.blocks]
        if self.is_whole:
            self.trials = self.blocks[:1]
        else:
            block, rows = self.blocks[0], batches.count_rows(self.blocks[0])
            sizes = [min(batch_size, rows)] if batch_size else _TRIAL_ROWS
            self.trials = [batches.take(block, _varied_rows(block, size)) for size in sizes]

    def fill_trials(self) -> bool:
        """Bring a short trial up to the given `batch_size`. False if there is nothing to do."""
        if self.is_whole or not self._size or batches.count_rows(self.trials[0]) == self._size:
            return False
        self.trials = [fill_up(self.trials[0], self._size)]
        return True

    def other_company(self) -> Batch:
        """The last trial's first sample, among copies of its second."""
        rows = batches.count_rows(self.trials[-1])
        return batches.take(self.trials[-1], [0, *[1] * (rows - 1)])

    def count_rows(self, batch: Batch, model: nn.Module, call: Call) -> int:
        """The samples in a whole batch are the rows that the user's function gives for it."""
        if not self.is_whole:
            return batches.count_rows(batch)
        output = main_tensor(try_call(call, model, batch, str(call)))
        lengths = {len(column) for column in batches.tensors_in(batch).values() if column.ndim}
        shape = [1] if output is None else list(output.shape)
        is_second = len(shape) > 2 and shape[0] not in lengths and lengths == {shape[1]}
        return shape[1] if is_second else shape[0]

    def feeds(self, model: nn.Module, call: Call, masking: Masking, peak_values: int) -> list[Feed]:
        if self.is_whole:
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
    """Rows from all over the block, the first the most padded: a mask must make a difference."""
    rows = np.linspace(0, batches.count_rows(block) - 1, count).astype(int).tolist()
    if padding := find_padding(block, {}):
        rows[0] = int(padding.real(block).sum(dim=1).argmin())
    return list(rows)


def _runs(call: Call, model: nn.Module, batch: Batch) -> bool:
    with suppress(NoCallError):
        try_call(call, model, batch, "")
        return True
    return False
