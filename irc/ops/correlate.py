"""The numpy cross-correlation on which every convolution's reference is built."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from irc.ops.window import Sliding
from irc.tensor import Array, DType

_MOST_COLUMNS = 1 << 23  # An unfolded input may have so many elements.
_ALL = (slice(None), slice(None))


def correlate(
    x: Array, filter: Array, bias: Array | None, axes: Sequence[Sliding], groups: int
) -> Array:
    """Cross-correlate `x` [N, C, ...] with `filter` [O, C / groups, ...], padding with zeros.

    Integers are summed in float64, which is exact here, and saturate to int32 as on the chip.
    """
    integers = x.dtype.kind == "i"
    x, filter = (a.astype(np.float64 if integers else x.dtype, copy=False) for a in (x, filter))
    places = math.prod(axis.outputs for axis in axes) * math.prod(filter.shape[2:])
    unfolds = math.prod(x.shape[:2]) * places <= max(_MOST_COLUMNS, x.size)
    y = (_by_columns if unfolds else _by_taps)(x, filter, axes, groups)
    if bias is not None:
        y += bias.reshape(-1, *[1] * len(axes))
    return np.clip(y, *DType.INT32.bounds).astype(np.int64) if integers else y


def _overlaps(x: Array, filter: Array, axes: Sequence[Sliding]) -> Iterator[tuple[Any, ...]]:
    """Each tap that overlaps the input, with the slices of the outputs and of the inputs there."""
    reaches = [
        [(tap, *reach) for tap in range(taps) if (reach := axis.reach(tap, size))]
        for axis, size, taps in zip(axes, x.shape[2:], filter.shape[2:], strict=True)
    ]
    return (tuple(zip(*position, strict=True)) for position in itertools.product(*reaches))


def _by_columns(x: Array, filter: Array, axes: Sequence[Sliding], groups: int) -> Array:
    """One matrix product with the unfolded input (im2col), which reads the filter in place."""
    sizes = [axis.outputs for axis in axes]
    columns = np.zeros((*x.shape[:2], *filter.shape[2:], *sizes), x.dtype)
    for tap, outputs, inputs in _overlaps(x, filter, axes):
        columns[_ALL + tap + outputs] = x[_ALL + inputs]
    depth = math.prod(filter.shape[1:])
    kernels = filter.reshape(groups, len(filter) // groups, depth)
    if math.prod(sizes) == 1:  # The rows of a matrix product are the batch.
        y = (columns.reshape(len(x), groups, depth).swapaxes(0, 1) @ kernels.mT).swapaxes(0, 1)
    else:
        y = kernels @ columns.reshape(len(x), groups, depth, math.prod(sizes))
    return np.asarray(y).reshape(len(x), len(filter), *sizes)


def _by_taps(x: Array, filter: Array, axes: Sequence[Sliding], groups: int) -> Array:
    """A matrix product for each tap, where it overlaps the input. No padding is materialized."""
    batch, kernels, channels = x.shape[0], filter.shape[0], filter.shape[1]
    pixels = np.moveaxis(x.reshape(batch, groups, channels, *x.shape[2:]), (1, 2), (0, -1)).copy()
    weights = filter.reshape(groups, kernels // groups, channels, *filter.shape[2:])
    weights = np.moveaxis(weights, (0, 2, 1), (-3, -2, -1)).copy()
    sums = np.zeros((groups, batch, *(axis.outputs for axis in axes), kernels // groups), x.dtype)
    for tap, outputs, inputs in _overlaps(x, filter, axes):
        target = sums[_ALL + outputs]
        met = pixels[_ALL + inputs].reshape(groups, target[0, ..., 0].size, channels)
        products = met * weights[tap] if channels == 1 else met @ weights[tap]
        target += products.reshape(target.shape)
    return np.moveaxis(sums, (0, -1), (1, 2)).reshape(batch, kernels, *sums.shape[2:-1])
