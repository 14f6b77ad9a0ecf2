"""Simulates the CORE, which holds the multipliers and the accumulator."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from irc.npu.decode import Conv, Element, KernelAxis
from irc.npu.decode.conv import Filter
from irc.runtime.simulator.numbers import saturate, shift_right
from irc.runtime.simulator.windows import patches
from irc.tensor import Array, ceil_div

# One float32 matrix product sums at most this many terms. For int8, that keeps the sum below 2**24
# and so exact. For floats, it keeps BLAS from splitting the sum at places that depend on the
# matrices' sizes.
_LONGEST_SUM = 384
# A float convolution with at most this many terms for each output is summed in float64.
_SHALLOW_TERMS = 1024
# A kernel row gets its own matrix product only if it has at least this many terms.
_LONG_KERNEL_ROW = 96
_MOST_UNFOLDED = 1 << 22  # the most values in one band of the unfolded (im2col) input
# Tiling a depthwise filter along the row pays off only for at least this many pixels.
_MANY_PIXELS = 128


def product_type(shape: Filter) -> type[np.floating]:
    """Return the numpy type in which to multiply by this filter.

    In float64 the order of summation is negligible, so the tiling does not affect the result. But
    float64 takes twice as long, so long sums, which are most of a network's work, use float32.
    """
    shallow = shape.height * shape.width * shape.channels <= _SHALLOW_TERMS
    wide = shape.element is Element.INT16 or (shape.element.is_float and shallow)
    return np.float64 if wide and not shape.depthwise else np.float32


def accumulate(conv: Conv, canvas: Array, weights: Array) -> Array:
    """Convolve the padded input `canvas`, and return the sums as (rows, columns, outputs).

    `weights` has the axes (row, column, channel, kernel).
    """
    if conv.filter.depthwise:
        sums = _depthwise(canvas, weights[..., 0], conv.y, conv.x)
    else:
        sums = _direct(conv, canvas.astype(weights.dtype, copy=False), weights)
    if conv.element.is_float:
        return sums
    sums = sums.astype(np.float64, copy=False)
    return saturate(shift_right(sums, conv.truncate, conv.ties_away) if conv.truncate else sums, 32)


def window_sums(conv: Conv, canvas: Array) -> Array:
    """Return the sum of the inputs under each window, for each channel if it is depthwise."""
    if not conv.filter.depthwise:
        canvas = canvas.sum(axis=2, keepdims=True, dtype=np.float64)
    ones = np.ones((conv.y.kernel, conv.x.kernel, canvas.shape[2]), canvas.dtype)
    return _depthwise(canvas, ones, conv.y, conv.x).astype(np.float64, copy=False)


def _depthwise(canvas: Array, weights: Array, y: KernelAxis, x: KernelAxis) -> Array:
    seen = patches(canvas, y, x).transpose(0, 2, 3, 1, 4)
    if x.stride > 1 or y.outputs * x.outputs < _MANY_PIXELS:
        sums: Array = np.einsum("yijxc,ijc->yxc", seen, weights)
    else:  # Treat each row of pixels as one vector, so that the inner loop is long.
        rows = seen.reshape(*seen.shape[:3], -1)
        sums = np.einsum("yijv,ijv->yv", rows, np.tile(weights, x.outputs))
    return np.reshape(sums, (y.outputs, x.outputs, -1))


def _direct(conv: Conv, canvas: Array, weights: Array) -> Array:
    """Compute a direct convolution in bands of rows, so that the unfolded input stays small."""
    y, x = conv.y, conv.x
    # Packed pixels have fewer channels than the stored weights do.
    weights = weights[:, :, : canvas.shape[2]]
    sum_type = weights.dtype if conv.element.is_float else np.float64
    band = max(1, _MOST_UNFOLDED // (x.outputs * weights[..., 0].size))
    if band >= y.outputs:
        return _band(canvas, weights, y, x, sum_type)
    bands = []
    for top in range(0, y.outputs, band):
        rows = replace(y, outputs=min(band, y.outputs - top))
        bands.append(_band(canvas[top * y.stride :], weights, rows, x, sum_type))
    return np.concatenate(bands)


def _band(
    canvas: Array, weights: Array, y: KernelAxis, x: KernelAxis, sum_type: DTypeLike
) -> Array:
    products = (
        product for factors in _unfold(canvas, weights, y, x) for product in _products(*factors)
    )
    sums = next(products).astype(sum_type, copy=False)
    for product in products:
        sums += product
    return sums.reshape(y.outputs, x.outputs, -1)


def _unfold(
    canvas: Array, weights: Array, y: KernelAxis, x: KernelAxis
) -> Iterator[tuple[Array, Array]]:
    """Unfold a convolution (im2col) into matrix pairs whose products add up to its result.

    Each pair has the shapes (pixels, terms) and (terms, kernels).
    """
    pixels, kernels = y.outputs * x.outputs, weights.shape[3]
    if weights[0, ..., 0].size < _LONG_KERNEL_ROW:
        yield patches(canvas, y, x).reshape(pixels, -1), weights.reshape(-1, kernels)
        return
    # Unfold only along the columns. Each kernel row then reads the same strips, one row further
    # down.
    strips = patches(canvas, KernelAxis(y.span, y.span, 1, 1, 0), x)
    if y.stride == 1:
        strips = strips.reshape(y.span, x.outputs, -1)
    for row in range(y.kernel):
        seen = strips[row * y.dilation :: y.stride][: y.outputs]
        yield seen.reshape(pixels, -1), weights[row].reshape(-1, kernels)


def _products(left: Array, right: Array) -> Iterator[Array]:
    """Yield partial products that add up to `left @ right`.

    In float32, each has at most `_LONGEST_SUM` terms.
    """
    terms = len(right)
    step = terms if right.dtype == np.float64 else ceil_div(terms, ceil_div(terms, _LONGEST_SUM))
    for first in range(0, terms, step):
        yield left[:, first : first + step] @ right[first : first + step]
