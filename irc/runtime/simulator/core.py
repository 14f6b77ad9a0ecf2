"""The CORE: the multipliers and the accumulator."""

import numpy as np

from irc.npu.decode import Conv
from irc.runtime.simulator.numbers import saturate, shift_right
from irc.runtime.simulator.windows import patches
from irc.tensor import Array


def accumulate(conv: Conv, canvas: Array, weights: Array) -> Array:
    """The sums as (rows, columns, outputs): float32, or exact integers in float64."""
    weights = weights[..., : canvas.shape[2]]
    if conv.element.is_float:
        return _correlate(conv, canvas, weights)
    sums = _correlate(conv, canvas.astype(np.float64), weights.astype(np.float64))
    return saturate(shift_right(sums, conv.truncate, conv.ties_away), 32)


def window_sums(conv: Conv, canvas: Array) -> Array:
    """The sum of the inputs under each window; for each channel, if depthwise."""
    axes = (2, 3) if conv.filter.depthwise else (2, 3, 4)
    sums: Array = patches(canvas, conv.y, conv.x).sum(axes, np.float64)
    return sums.reshape(conv.y.outputs, conv.x.outputs, -1)


def _correlate(conv: Conv, canvas: Array, weights: Array) -> Array:
    seen = patches(canvas, conv.y, conv.x)
    if conv.filter.depthwise:
        return np.einsum("yxijc,ijc->yxc", seen, weights[0])  # type: ignore[no-any-return]
    sums: Array = seen.reshape(-1, weights[0].size) @ weights.reshape(len(weights), -1).T
    return sums.reshape(conv.y.outputs, conv.x.outputs, -1)
