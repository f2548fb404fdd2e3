"""Try the model on a few rows: how they are batched, and how the user's functions are called."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flwr_nmi.backend.probing import calls
from flwr_nmi.backend.probing.calls import BoundCall, NoCallError, Signature
from flwr_nmi.backend.probing.tracing import ForwardTrace
from flwr_nmi.backend.public_data import batches
from flwr_nmi.backend.public_data.batches import Batch, Path
from flwr_nmi.backend.public_data.feeds import Feed, Masking, fill_up
from flwr_nmi.backend.public_data.padding import find_lengths, find_padding
from flwr_nmi.backend.public_data.reading import PublicData, to_device
from flwr_nmi.backend.running.passes import listening
from flwr_nmi.backend.running.plan import Call, main_tensor

# Values in a batch's largest activation: on a CPU, few enough to stay in cache, and
# enough to pay for laying out the weights, which convolutions do anew for every batch.
_CPU_BATCH_VALUES = 1 << 21
_ACCELERATOR_BATCH_VALUES = 1 << 25
_BATCH_SIZES = (8, 2_048)
_TRIAL_ROWS = (2, 5)  # two sizes, so that a wrong call cannot run by broadcasting
# The two parts of what an `EmbedAndPredict` returns.
EMBEDDED = (0,)
PREDICTED = (1,)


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
        self.lengths = find_lengths(
            block, next(calls.possible_calls(Signature(model), block)).arguments
        )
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
        """A loader's own batch has as many samples as the user's function gives rows for it."""
        if not self.are_loader_batches:
            return batches.count_rows(batch)
        output = main_tensor(calls.try_call(call, model, batch, str(call)))
        lengths = {len(column) for column in batches.tensors_in(batch).values() if column.ndim}
        shape = [1] if output is None else list(output.shape)
        is_second = len(shape) > 2 and shape[0] not in lengths and lengths == {shape[1]}
        return shape[1] if is_second else shape[0]

    def feeds(self, model: nn.Module, call: Call, masking: Masking, peak_values: int) -> list[Feed]:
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
    """Rows from all over the block. The first is the most padded, so that a mask matters."""
    rows = np.linspace(0, batches.count_rows(block) - 1, count).astype(int).tolist()
    if padding := find_padding(block, {}):
        rows[0] = int(padding.real(block).sum(dim=1).argmin())
    return list(rows)


def _runs(call: Call, model: nn.Module, batch: Batch) -> bool:
    with suppress(NoCallError):
        calls.try_call(call, model, batch, "")
        return True
    return False


@dataclass(frozen=True)
class UserOutput:
    """`output_fn`, which may return an array."""

    function: Call

    def __call__(self, model: nn.Module, batch: Batch) -> Any:
        output = self.function(model, batch)
        return torch.as_tensor(output) if hasattr(output, "__array__") else output

    def __str__(self) -> str:
        return "output_fn(model, batch)"


@dataclass(frozen=True)
class EmbedAndPredict:
    """With `reuses_forward`, the predictions are those of the call that `embed_fn` itself makes."""

    embed_fn: Call
    predict: Call | None = None
    reuses_forward: bool = False

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Any, Any]:
        if self.reuses_forward:
            outputs: list[Any] = []
            with listening(model, lambda _, output: outputs.append(output)):
                embedding = self.embed_fn(model, batch)
            return embedding, outputs[0] if len(outputs) == 1 else None
        predictions = self.predict(model, batches.duplicate(batch)) if self.predict else None
        return self.embed_fn(model, batch), predictions

    def __str__(self) -> str:
        return "embed_fn(model, batch)" + (f" and {self.predict}" if self.predict else "")


def with_predictions(
    embedded: ForwardTrace, embed_fn: Call, lengths: Path | None
) -> EmbedAndPredict:
    """`embed_fn`, and the model's predictions if they can be had without a guess."""
    model = embedded.model
    batch = embedded.batch
    reusing = EmbedAndPredict(embed_fn, reuses_forward=True)
    is_script = isinstance(model, torch.jit.ScriptModule)
    if not is_script and reusing(model, batches.duplicate(batch))[1] is not None:
        return reusing
    with suppress(ValueError):
        call = calls.choose_call(model, [batch], lengths)
        if _gives_the_same_input(call, embedded):
            return EmbedAndPredict(embed_fn, call)
    return EmbedAndPredict(embed_fn)


def _gives_the_same_input(call: BoundCall, embedded: ForwardTrace) -> bool:
    """`embed_fn` may prepare the batch, and then a plain call would get the wrong input."""
    plain = ForwardTrace(embedded.model, call, embedded.batch, embedded.rows, may_rearrange=False)
    ours = plain.first_input
    theirs = embedded.first_input
    return ours is not None and theirs is not None and torch.equal(ours, theirs)
