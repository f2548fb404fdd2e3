"""The public inputs on the other scales that apps commonly use."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from flwr_nmi.backend.public_data.batches import duplicate, tensors_in
from flwr_nmi.backend.public_data.feeds import Feed

_SAME = 0.1  # a factor this near to 1, with a shift this small a share of the spread, is no change


def rescaled_feeds(feeds: Sequence[Feed]) -> Iterator[tuple[str, list[Feed]]]:
    """Each scaling in words, and the feeds with it. The largest float tensor is the input."""
    floats = [t for t in tensors_in(feeds[0].batch).values() if t.is_floating_point()]
    inputs = max(floats, key=Tensor.numel, default=None)
    if inputs is None or inputs.ndim < 2 or not (spread := float(inputs.float().std())) > 0:
        return
    low, span = float(inputs.min()), float(inputs.max() - inputs.min())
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
