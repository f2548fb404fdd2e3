"""How to run one architecture: what probing settles once, and every pass then follows."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from flwr_nmi.backend.public_data.batches import Batch, Path, at
from flwr_nmi.backend.public_data.feeds import Feed
from flwr_nmi.backend.running.pooling import Pooling, main_tensor
from flwr_nmi.backend.tasks import Scale, Task
from flwr_nmi.metrics.arrays import Labels

if TYPE_CHECKING:
    from flwr_nmi.backend.running.passes import CachingEmbedder

Call = Callable[[nn.Module, Batch], Any]

OUTPUT = "output"  # as a layer's name, it stands for the predictions


@dataclass(frozen=True)
class Tap:
    """A point at which activations are captured: a module's input or output or, with no
    module, a part of the model's result.

    With `is_before_decoder`, its positions are the input's and not the decoder's.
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

    def __call__(self, tensor: Tensor, rows: int) -> Tensor:
        """With shape (rows, units, outputs): a sample's units are its pixels or its tokens."""
        if self.output_axis is None:
            return tensor.movedim(self.batch_axis, 0).reshape(rows, -1, 1)
        moved = tensor.movedim((self.batch_axis, self.output_axis), (0, -1))
        return moved.reshape(rows, -1, moved.shape[-1])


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

    def __call__(self, result: Any, feed: Feed) -> Tensor:
        """A new float32 tensor of shape (n_units, width)."""
        values = self.layout(at(result, self.path).detach(), feed.rows)
        return feed.pick(values).to(torch.float32, copy=True)


class Randomness(Enum):
    """What a model draws from in eval mode."""

    NONE = auto()
    TORCH = auto()
    SHARED = auto()  # NumPy's or Python's global generator, of which there is no private copy


@dataclass(frozen=True)
class Plan:
    """How to run one architecture: settled once, then the same for every model.

    Parameters
    ----------
    call, feeds, taps, readout
        How to call the model, on which batches, where to watch it, and how to read its predictions.
    copies_input : bool
        The call changes its batch, so each pass gets a copy.
    is_compiled : bool
        A pass reaches code that the app has given to `torch.compile`.
    parameter_order : tuple of str
        The parameters, by their first use in a pass.
    speedups : tuple of str
        The names of those in use. They set the fields after this one.
    """

    call: Call
    feeds: list[Feed]
    taps: list[Tap]
    readout: Readout | None
    copies_input: bool
    randomness: Randomness
    seed: int
    is_compiled: bool = False
    parameter_order: tuple[str, ...] = ()
    speedups: tuple[str, ...] = ()
    stops_early: bool = False  # after the last watched layer
    tunings: tuple[Callable[[nn.Module], object], ...] = ()  # applied to each working copy
    head: str | None = None  # a last layer that is applied to the compared positions alone
    row_order: Labels | None = None  # puts samples that were batched by length back in place
    new_prefix_cache: Callable[[], "CachingEmbedder"] | None = None
