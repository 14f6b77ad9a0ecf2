"""Implements the host's kernels, which compute in float32 block by block and round once.

An operator that has no kernel here runs its numpy reference, with the same fast casts around it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from irc import ops
from irc.ops import npu
from irc.ops.base import Op
from irc.ops.elementwise import Binary, Unary
from irc.ops.norms import ChannelNorm
from irc.ops.npu.host import ResizePixels
from irc.ops.shapes import channel_axis
from irc.program.steps import Compute
from irc.runtime import blocks, functions
from irc.runtime.casts import FAST, Operand, converted, narrowed, widened
from irc.tensor import Array, DType, Tensor, TensorType, ceil_div

_LEAST_ROWS = 2048
# When broadcasting, numpy copies rows that are shorter than its ufunc buffer. A small buffer avoids
# that.
_BUFFER = 512


def operands(step: Compute, values: Mapping[str, Array]) -> list[Tensor | None]:
    return [
        None if name is None or type is None else Operand(type, values[name].reshape(type.shape))
        for name, type in zip(step.inputs, step.input_types, strict=True)
    ]


def run(step: Compute, values: Mapping[str, Array]) -> Array:
    """Compute a step from the host's arrays, which `values` holds by name."""
    if step.is_reshape:  # Whatever reads an array gives it its shape.
        return values[step.inputs[0] or ""]
    op, given, result = step.op, operands(step, values), step.result
    if not result.size:
        return np.zeros(result.shape, result.dtype.numpy)
    with np.errstate(all="ignore"):
        y = _by_kernel(op, given, result)
        return narrowed(np.asarray(op.reference(*given)) if y is None else y, result.dtype)


def _by_kernel(op: Op, operands: Sequence[Tensor | None], result: TensorType) -> Array | None:
    x, *others = operands
    if x is None or not x.type.size:
        return None
    if isinstance(op, ops.Cast) and x.type.dtype is not result.dtype:
        return x.values
    if x.type.dtype not in FAST or not type(op).__module__.startswith("irc."):
        return None
    y = np.empty(result.shape, result.dtype.numpy)
    match op:
        case ops.Quantize(scale=[_], zero_point=[_], axis=None):
            blocks.copy(y, x.array, partial(converted, op, x.type.dtype))
        case Unary() | Binary():
            _map(functions.elementwise(op), [o.array for o in operands if o], y)
        case ops.Softmax() | ops.LogSoftmax():
            function = functions.softmax if isinstance(op, ops.Softmax) else functions.log_softmax
            _by_rows(function, np.moveaxis(x.array, op.axis, -1), np.moveaxis(y, op.axis, -1), 1)
        case ops.LayerNorm(centred=True):
            axes = x.type.rank - op.axis % x.type.rank
            _normalize(x.array, y, axes, op.epsilon, *(p.values if p else None for p in others))
        case ChannelNorm(centred=True):
            source, target = (np.moveaxis(a, channel_axis(x.type), 1) for a in (x.array, y))
            shape = (len(source), op.group_count(x.type), -1, *source.shape[2:])
            along = (*shape[1:3], *(1,) * (x.type.rank - 2))
            parameters = (p.values.reshape(along) if p else None for p in others)
            grouped = source.reshape(shape), target.reshape(shape)
            _normalize(*grouped, x.type.rank - 1, op.epsilon, *parameters)
        case ops.Resize(only_moves=False) if result.size < x.type.size:
            return ResizePixels(**op.attributes(), dtype=DType.FLOAT32).reference(x)
        case npu.NormScale():
            groups = x.values.reshape(x.type.shape[0] * op.groups, -1)
            scales: Array = 1 / np.sqrt(
                functions.centre(groups, np.empty_like(groups)) + op.epsilon
            )
            return scales.repeat(x.type.shape[1] // op.groups).reshape(result.shape)
        case _:
            return None
    return y


def _map(function: Callable[..., Array], operands: Sequence[Array], y: Array) -> None:
    source, dtype = DType.of(operands[0]), DType.of(y)
    stretched = [np.broadcast_to(operand, y.shape or (1,)) for operand in operands]
    y = np.atleast_1d(y)
    for index in blocks.blocks(y.shape):
        y[index] = narrowed(function(*(widened(x[index], source) for x in stretched)), dtype)


def _by_rows(
    function: Callable[..., None], x: Array, y: Array, axes: int, *more: Array | None
) -> None:
    """Call `function(block, out, *more)` on blocks of x, writing the results to y.

    The last `axes` axes are never split. Each array of `more` is broadcast to x and sliced like the
    block.
    """
    dtype, outer = DType.of(x), x.ndim - axes
    stretched = [array if array is None else np.broadcast_to(array, x.shape) for array in more]
    in_place = dtype is DType.FLOAT32 and (axes == 1 or y.flags.c_contiguous)
    np.setbufsize(_BUFFER)  # The setting lasts until `run` leaves its `np.errstate`.
    length = math.prod(x.shape[outer:])
    # The rows are strided, so numpy's inner loop runs across them. A block then needs many rows.
    if axes == 1 and y.strides[-1] > y.itemsize:
        length = min(length, blocks.BLOCK // _LEAST_ROWS)
    elif in_place:  # Without temporaries, a block four times as large fits the cache.
        length = ceil_div(length, 4)
    for index in blocks.blocks(x.shape[:outer], length):
        block = widened(x[index], dtype)
        out = y[index] if in_place else np.empty(block.shape, np.float32)
        function(block, out, *(array if array is None else array[index] for array in stretched))
        if not in_place:
            y[index] = narrowed(out, dtype)


def _normalize(x: Array, y: Array, axes: int, epsilon: float, *parameters: Array | None) -> None:
    def normalize(
        block: Array, out: Array, gamma: Array | None = None, beta: Array | None = None
    ) -> None:
        shape = (*block.shape[: x.ndim - axes], -1)
        rows = out.reshape(shape)
        rows *= 1 / np.sqrt(functions.centre(block.reshape(shape), rows) + epsilon)
        if gamma is not None:
            out *= gamma
        if beta is not None:
            out += beta

    _by_rows(normalize, x, y, axes, *parameters)
