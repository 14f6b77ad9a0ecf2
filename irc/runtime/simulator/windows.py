"""Implements padding and sliding windows for both convolutions and pools."""

import numpy as np

from irc.npu.decode import KernelAxis
from irc.tensor import Array


def padded(values: Array, y: KernelAxis, x: KernelAxis, pad: Array) -> Array:
    """Return the region of the padded input that the windows cover, as (rows, columns,
    channels).
    """
    if not (y.reads_padding or x.reads_padding):
        return values[: y.span, : x.span]
    canvas = np.empty((y.span, x.span, values.shape[2]), values.dtype)
    canvas[...] = pad
    inside = canvas[y.pad :: y.spread, x.pad :: x.spread][: y.size, : x.size]
    inside[...] = values[: inside.shape[0], : inside.shape[1]]
    return canvas


def taps(canvas: Array, window: KernelAxis, axis: int) -> list[Array]:
    """Return, for each kernel position along one axis, the inputs that all outputs read there."""
    reach = (window.outputs - 1) * window.stride + 1
    starts = range(0, window.kernel * window.dilation, window.dilation)
    before = (slice(None),) * axis
    places = ((*before, slice(start, start + reach, window.stride)) for start in starts)
    return [canvas[place] for place in places]


def patches(canvas: Array, y: KernelAxis, x: KernelAxis) -> Array:
    """View the input as (output row, output column, kernel row, kernel column, channel)."""
    row, column, channel = canvas.strides
    shape = (y.outputs, x.outputs, y.kernel, x.kernel, canvas.shape[2])
    strides = (row * y.stride, column * x.stride, row * y.dilation, column * x.dilation, channel)
    return np.lib.stride_tricks.as_strided(canvas, shape, strides, writeable=False)
