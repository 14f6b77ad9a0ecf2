"""The numpy cross-correlation on which every convolution's reference is built."""

import itertools
from collections.abc import Sequence

import numpy as np

from irc.ops.window import Sliding
from irc.tensor import Array, DType


def correlate(
    x: Array, filter: Array, bias: Array | None, axes: Sequence[Sliding], groups: int
) -> Array:
    """Cross-correlate `x` [N, C, ...] with `filter` [O, C / groups, ...], padding with zeros.

    The padding is never materialized: each kernel tap is applied only where it overlaps the input.
    Integers are summed in float64, which is exact here, and saturate to int32 as on the chip.
    """
    integers = x.dtype.kind == "i"
    work = np.float64 if integers else x.dtype
    batch, kernels, channels = x.shape[0], filter.shape[0], filter.shape[1]
    pixels = np.moveaxis(x.reshape(batch, groups, channels, *x.shape[2:]), (1, 2), (0, -1))
    pixels = pixels.astype(work, order="C")
    weights = filter.reshape(groups, kernels // groups, channels, *filter.shape[2:])
    weights = np.moveaxis(weights, (0, 2, 1), (-3, -2, -1)).astype(work, order="C")
    sums = np.zeros((groups, batch, *(axis.outputs for axis in axes), kernels // groups), work)
    reaches = [
        [(tap, *reach) for tap in range(taps) if (reach := axis.reach(tap, size))]
        for axis, size, taps in zip(axes, x.shape[2:], filter.shape[2:], strict=True)
    ]
    everything = (slice(None), slice(None))
    for position in itertools.product(*reaches):
        tap, outputs, inputs = zip(*position, strict=True)
        target = sums[everything + outputs]
        met = pixels[everything + inputs].reshape(groups, target[0, ..., 0].size, channels)
        products = met * weights[tap] if channels == 1 else met @ weights[tap]
        target += products.reshape(target.shape)
    y = np.moveaxis(sums, (0, -1), (1, 2)).reshape(batch, kernels, *sums.shape[2:-1])
    if bias is not None:
        y += bias.reshape(-1, *[1] * len(axes))
    return np.clip(y, *DType.INT32.bounds).astype(np.int64) if integers else y
