"""Quicker forms of common layers, for a CPU."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

_FEW_POSITIONS = 4
_FEW_IN_CHANNELS = 3
_FEW_OUT_CHANNELS = 6
_COLUMNS = 4  # of its output, that a narrow convolution computes at once


def quick_convolution(layer: nn.Module) -> type[nn.Module] | None:
    """Return the class that a convolution runs quicker as, or `None` for any other layer."""
    if not isinstance(layer, nn.Conv2d):
        return None
    if type(layer) is not nn.Conv2d or not _is_plain(layer):
        return type(layer)  # it keeps its class, and only runs channels-last
    is_narrow = layer.in_channels <= _FEW_IN_CHANNELS and layer.out_channels <= _FEW_OUT_CHANNELS
    return _NarrowConv if is_narrow and layer.stride == (1, 1) else _SmallMapConv


def quick_pooling(layer: nn.Module) -> type[nn.Module] | None:
    """Return the class that a 2 x 2 max pooling runs quicker as, or `None` for any other."""
    if type(layer) is not nn.MaxPool2d or layer.ceil_mode or layer.return_indices:
        return None
    options = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
    return _HalvingMaxPool if options in ((2, 2, 0, 1), ((2, 2), (2, 2), 0, 1)) else None


def _is_plain(conv: nn.Conv2d) -> bool:
    has_zeros_around = conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
    return has_zeros_around and conv.groups == 1 and set(conv.dilation) == {1}


class _HalvingMaxPool(nn.MaxPool2d):
    """Pools without noting where each maximum was, which torch's own spends most time on."""

    def forward(self, input: Tensor) -> Tensor:
        rows = torch.maximum(input[..., :-1:2, :], input[..., 1::2, :])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


class _SmallMapConv(nn.Conv2d):
    """A convolution that skips the padding of a very small map.

    On small images, a deep network ends in maps so small that a kernel lies mostly on padding.
    There, one matrix product for each position, over its real inputs alone, is far quicker.
    """

    def forward(self, input: Tensor) -> Tensor:
        rows, columns = (self._windows(axis, size) for axis, size in enumerate(input.shape[-2:]))
        is_small = 0 < len(rows) * len(columns) <= _FEW_POSITIONS
        # With AVX-512, torch's channels-last convolution returns wrong values for this shape.
        hits_torch_bug = len(columns) == self.in_channels == 1 and self.stride[1] > 1
        if input.ndim != 4 or not (is_small or hits_torch_bug):
            return super().forward(input)
        maps = input.movedim(1, -1)
        kernels = self.weight.movedim(1, -1)
        positions = [
            linear(
                maps[:, row, column].flatten(1),
                kernels[:, kernel_row, kernel_column].flatten(1),
                self.bias,
            )
            for row, kernel_row in rows
            for column, kernel_column in columns
        ]
        shape = len(input), len(rows), len(columns), self.out_channels
        return torch.stack(positions, dim=1).view(shape).movedim(-1, 1)

    def _windows(self, axis: int, size: int) -> list[tuple[slice, slice]]:
        """Return, for each output along an axis, the inputs that it reads and their weights."""
        kernel = self.kernel_size[axis]
        padding = int(self.padding[axis])
        starts = range(-padding, size + padding - kernel + 1, self.stride[axis])
        return [(_clipped(start, kernel), _clipped(-start, size)) for start in starts]


class _NarrowConv(_SmallMapConv):
    """A convolution that computes several output columns at once.

    With few channels, as in LeNet, a convolution leaves the CPU's vector registers part empty.
    To fill them, shifted copies of the kernel compute several output columns as extra channels.
    """

    def forward(self, input: Tensor) -> Tensor:
        columns = len(self._windows(1, input.shape[-1]))
        hits_torch_bug = columns == _COLUMNS  # they would become one strided column; see above
        if input.ndim != 4 or columns % _COLUMNS or hits_torch_bug:
            return super().forward(input)
        shifted = [pad(self.weight, (shift, _COLUMNS - 1 - shift)) for shift in range(_COLUMNS)]
        kernels = torch.cat(shifted).to(memory_format=torch.channels_last)
        bias = None if self.bias is None else self.bias.repeat(_COLUMNS)
        top, left = map(int, self.padding)  # with a stride, conv2d's own padding is slow
        padded = pad(input, (left, left, top, top))
        maps = nn.functional.conv2d(padded, kernels, bias, (1, _COLUMNS)).movedim(1, -1)
        return maps.reshape(*maps.shape[:2], -1, self.out_channels).movedim(-1, 1)


def _clipped(start: int, length: int) -> slice:
    return slice(max(start, 0), max(start + length, 0))
