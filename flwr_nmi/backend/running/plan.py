"""How to run one architecture: what probing settles once, and every pass then follows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from flwr_nmi.backend.public_data.batches import Batch, Path, at
from flwr_nmi.backend.public_data.coding import LabelCoding
from flwr_nmi.backend.public_data.feeds import Feed
from flwr_nmi.backend.running.entry_layer import EntryLayer
from flwr_nmi.backend.tasks import Scale, Task
from flwr_nmi.metrics.arrays import Labels

if TYPE_CHECKING:
    from flwr_nmi.backend.running.passes import CachingEmbedder

Call = Callable[[nn.Module, Batch], Any]
Tuning = Callable[[nn.Module], type[nn.Module] | None]  # a layer's quicker class, if it has one

OUTPUT = "output"  # as a layer's name, it stands for the predictions
_PREFERRED_KEYS = ("logits", "last_hidden_state", "out")


class UnknownPaddingError(ValueError):
    """A layer's positions are not the input's, so its padding cannot be left out."""


def main_tensor(output: Any) -> Tensor | None:
    """Return the tensor that matters in a tuple, dict, dataclass or Hugging Face output."""
    if isinstance(output, Tensor):
        tensor = output.to_padded_tensor(0.0) if output.is_nested else output
        return tensor if tensor.ndim else None  # a scalar is a loss
    if hasattr(output, "__array__"):
        return main_tensor(torch.as_tensor(output))
    if hasattr(output, "__dataclass_fields__") and not isinstance(output, Mapping):
        output = vars(output)
    if isinstance(output, Mapping):
        output = [*(output.get(key) for key in _PREFERRED_KEYS), *output.values()]
    if isinstance(output, list | tuple):
        return next((t for t in map(main_tensor, output) if t is not None), None)
    return None


@dataclass(frozen=True)
class Pooling:
    """Where a layer keeps its samples and its features. Every other axis is averaged."""

    batch_axis: int
    channels_first: bool
    virtual_tokens: int = 0  # that prompt tuning puts before the text

    def width(self, shape: tuple[int, ...]) -> int:
        features = [size for axis, size in enumerate(shape) if axis != self.batch_axis]
        return features[0 if self.channels_first else -1] if features else 1

    def __call__(self, tensor: Tensor, rows: int, mask: Tensor | None) -> Tensor:
        """Return a new float32 tensor of shape (rows, features), safe from later in-place steps."""
        if self.batch_axis:
            tensor = tensor.movedim(self.batch_axis, 0)
        if tensor.ndim <= 2 and len(tensor) == rows:
            return tensor.reshape(rows, -1).to(torch.float32, copy=True)
        if self.channels_first:
            tensor = tensor.movedim(1, -1)
        tokens = tensor.reshape(rows, -1, tensor.shape[-1]).float()
        if mask is None or tokens.shape[1] == 1:
            return tokens.mean(dim=1)
        if tokens.shape[1] == self.virtual_tokens + mask.shape[1]:
            tokens = tokens[:, self.virtual_tokens :]
        if mask.shape != tokens.shape[:2]:
            if tensor.ndim > 3 or mask.all():
                return tokens.mean(dim=1)
            raise UnknownPaddingError(
                f"has {tokens.shape[1]} positions where the padded input has {mask.shape[1]}"
            )
        real = mask.to(tokens.device).unsqueeze(-1)  # a user's function may return to the CPU
        return tokens.masked_fill(~real, 0).sum(dim=1) / real.sum(dim=1).clamp(min=1)


@dataclass(frozen=True)
class Tap:
    """A point at which activations are captured.

    That is a module's input or output or, with no module, a part of the model's result. With
    `is_before_decoder`, its positions are the input's and not the decoder's.
    """

    name: str
    module: str | None
    takes_input: bool
    path: Path
    pooling: Pooling
    width: int
    is_before_decoder: bool = False

    def tensor(self, value: Any) -> Tensor:
        tensor = main_tensor(at(value, self.path))
        if tensor is None:
            raise TypeError(f'"{self.name}" gave {type(value).__name__}, which holds no tensor')
        return tensor.detach()


@dataclass(frozen=True)
class OutputAxes:
    """Where the predictions keep their samples and their outputs. With one output, no axis."""

    batch_axis: int
    output_axis: int | None
    virtual_tokens: int = 0  # that prompt tuning puts before the text

    def __call__(self, tensor: Tensor, rows: int) -> Tensor:
        """Reshape to (rows, units, outputs), where a sample's units are its pixels or tokens."""
        if self.output_axis is None:
            return tensor.movedim(self.batch_axis, 0).reshape(rows, -1, 1)
        moved = tensor.movedim((self.batch_axis, self.output_axis), (0, -1))
        return moved.reshape(rows, -1, moved.shape[-1])[:, self.virtual_tokens :]


@dataclass(frozen=True)
class Readout:
    """Where a model's predictions are, and what they mean.

    A sample has `units` predictions (its pixels or tokens, or one), each `width` wide. The task
    `is_assumed` if it was inferred from their shape alone.
    """

    path: Path
    layout: OutputAxes
    width: int
    units: int
    scale: Scale
    task: Task
    is_assumed: bool
    labels: Path | None
    labels_are_values: bool  # one for each output, as against a class number for each unit
    coding: LabelCoding

    def __call__(self, result: Any, feed: Feed) -> Tensor:
        """Return a new float32 tensor of shape (n_units, width)."""
        values = self.layout(at(result, self.path).detach(), feed.rows)
        return feed.pick(values).to(torch.float32, copy=True)


@dataclass(frozen=True)
class Plan:
    """How to run one architecture: settled once, then the same for every model."""

    call: Call
    feeds: list[Feed]
    taps: list[Tap]  # where to watch it
    readout: Readout | None  # how to read its predictions
    copies_input: bool  # the call changes its batch, so each pass gets a copy
    is_random: bool  # it draws with torch, even in eval mode
    seed: int
    is_compiled: bool = False  # a pass reaches code that the app has given to `torch.compile`
    parameter_order: tuple[str, ...] = ()  # by their first use in a pass
    entry_layer: EntryLayer | None = None
    speedups: tuple[str, ...] = ()  # the names of those in use, which set the fields below
    tunings: tuple[Tuning, ...] = ()  # applied to each working copy
    head: str | None = None  # a last layer that is applied to the compared positions alone
    row_order: Labels | None = None  # puts samples that were batched by length back in place
    new_prefix_cache: Callable[[], "CachingEmbedder"] | None = None

    @property
    def samples(self) -> int:
        return sum(feed.kept for feed in self.feeds)

    @property
    def embedding_bytes(self) -> int:
        """The size of one model's watched layers, as float32."""
        return 4 * self.samples * sum(tap.width for tap in self.taps)
