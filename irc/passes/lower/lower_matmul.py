"""lower-matmul: turns a matrix product into a convolution with the right operand as its kernels.

The product's rows become the batch here. assign-layouts later makes them frames or pixels, to match
the layout of the left operand.

A right operand that is not constant must be packed as weights on each run. npu.MatMul packs it with
tasks, and a convolution leaves that to the host. The convolution is chosen if it is faster, or if
tasks may not write weights.
"""

import math

import numpy as np

from irc.ir.graph import AnyNode
from irc.npu.layout import channel_alignment
from irc.ops import Add, BroadcastTo, Dequantize, MatMul, Mul, npu
from irc.ops.conv import BIAS_DTYPES
from irc.passes.analysis.edges import sources
from irc.passes.lower.lower_convolutions import convolve
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.tensor import DType, Format, Shape, TensorType


@lowering_rule(on=MatMul)
def matmul(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x1, x2, bias = rw.input(node, 0), rw.input(node, 1), rw.inputs(node)[2]
    if x1.type.dtype not in BIAS_DTYPES:
        return None
    if bias and bias.type.dtype is not BIAS_DTYPES[x1.type.dtype]:
        bias = rw.cast(bias, BIAS_DTYPES[x1.type.dtype])
    x1, x2 = _with_smaller_operand_scaled(rw, x1, x2)
    left_shape, right_shape = node.op.matrix_shapes(x1.type, x2.type)
    left = _swapped(rw, x1) if node.op.transpose_x1 else x1
    right = x2 if node.op.transpose_x2 or x2.type.rank == 1 else _swapped(rw, x2)
    *batches, depth, columns = right_shape
    if _npu_packs_best(rw, x1, x2, left_shape, right_shape):
        y = _as_npu_matmul(
            rw, rw.reshape(left, left_shape), rw.reshape(right, (*batches, columns, depth))
        )
        y = rw.add(Add(), y, bias) if bias else y
    elif math.prod(batches) > 1:
        y = _as_grouped_convolution(rw, rw.reshape(left, left_shape), right, bias)
    else:
        rows = rw.reshape(left, (left.type.size // depth, depth, 1, 1), Format.NCHW)
        y = convolve(rw, rows, rw.reshape(right, (columns, depth, 1, 1), Format.NCHW), bias)
    return rw.reshape(y, node.type.shape, node.type.format)


def _with_smaller_operand_scaled(rw: Rewriter, x1: AnyNode, x2: AnyNode) -> tuple[AnyNode, AnyNode]:
    """Turn `q @ (k * s)` into `(q * s) @ k` if q is smaller than k, as in a decoder's attention.

    PyTorch exports attention in the first form, which costs one more sweep over all the keys.
    """
    if isinstance(x2.op, Mul) and rw.used_once(x2) and x1.type.size < x2.type.size:
        keys, scale = sorted((rw.input(x2, 0), rw.input(x2, 1)), key=rw.is_constant)
        is_number = rw.is_constant(scale) and scale.type.size == 1 and keys.type == x2.type
        if is_number and x1.type.dtype.is_float and 0 < rw.values(scale).item() < 1:
            return rw.add(Mul(), x1, rw.reshape(scale, ())), keys
    return x1, x2


def _swapped(rw: Rewriter, x: AnyNode) -> AnyNode:
    rank = x.type.rank
    return rw.transpose(x, (*range(rank - 2), rank - 1, rank - 2))


def _npu_packs_best(rw: Rewriter, x1: AnyNode, x2: AnyNode, left: Shape, right: Shape) -> bool:
    """Whether tasks can pack x2 as weights faster than a trip through the host would."""
    dtype, chains = x1.type.dtype, [sources(rw.graph, x) for x in (x1, x2)]
    if rw.is_constant(x2) or not rw.computes_in_float16(dtype):
        return False
    if all(any(isinstance(x.op, Dequantize) for x in chain) for chain in chains):
        return False  # Both are quantized, and a convolution can multiply them as integers.
    if not chains[1][-1].operands:  # x2 is a graph input, which the host must pack anyway.
        return False
    *batches, depth, columns = right
    frames = math.prod(np.broadcast_shapes(left[:-2], batches)) if math.prod(batches) > 1 else 1
    rows = left[-2] if frames > 1 else math.prod(left[:-1])

    def tensor(*shape: int) -> TensorType:
        return TensorType(dtype, shape, Format.NCHW)

    x, kernels = tensor(frames, depth, rows, 1), tensor(frames, depth, columns, 1)
    grouped = npu.Conv2D(groups=frames, dtype=dtype)
    merged = tensor(1, frames * depth, rows, 1), tensor(frames * columns, depth, 1, 1)
    crossing = [kernels, kernels]  # The kernels go to the host and come back.
    if frames > 1:  # Groups have the same layout as frames only if their channels need no padding.
        sides = (x, tensor(frames, columns, rows, 1))
        crossing += [side for side in sides if side.shape[1] % channel_alignment(DType.FLOAT16)]
    by_host = rw.target.estimate(grouped, *merged) + sum(map(rw.target.transfer_us, crossing))
    return rw.target.estimate(npu.MatMul(), x, kernels) < by_host


def _broadcast_to_batch(rw: Rewriter, x: AnyNode, batch: Shape) -> AnyNode:
    shape = batch + x.type.shape[-2:]
    return x if x.type.shape == shape else rw.add(BroadcastTo(shape=shape), x)


def _as_npu_matmul(rw: Rewriter, left: AnyNode, kernels: AnyNode) -> AnyNode:
    """Lower to npu.MatMul, with one frame for each pair of matrices. `kernels` is [..., N, K].

    If the whole batch shares one matrix of kernels, all the rows form a single frame.
    """
    columns, depth = kernels.type.shape[-2:]
    if kernels.type.size == columns * depth:
        left, kernels = (rw.reshape(x, (x.type.size // depth, depth)) for x in (left, kernels))
    batch: Shape = np.broadcast_shapes(left.type.shape[:-2], kernels.type.shape[:-2])

    def as_frames(x: AnyNode) -> AnyNode:
        shape = (math.prod(batch), depth, x.type.shape[-2], 1)
        return rw.reshape(_swapped(rw, _broadcast_to_batch(rw, x, batch)), shape, Format.NCHW)

    y = rw.add(npu.MatMul(), as_frames(left), as_frames(kernels))
    return _swapped(rw, rw.reshape(y, (*batch, columns, left.type.shape[-2])))


def _as_grouped_convolution(
    rw: Rewriter, left: AnyNode, kernels: AnyNode, bias: AnyNode | None
) -> AnyNode:
    """Lower to a grouped convolution, with one group per pair of matrices.

    `kernels` is [..., N, K].
    """
    batch: Shape = np.broadcast_shapes(left.type.shape[:-2], kernels.type.shape[:-2])
    (rows, depth), columns, groups = left.type.shape[-2:], kernels.type.shape[-2], math.prod(batch)
    left, kernels = _broadcast_to_batch(rw, left, batch), _broadcast_to_batch(rw, kernels, batch)
    x = rw.reshape(_swapped(rw, left), (1, groups * depth, rows, 1), Format.NCHW)
    filter = rw.reshape(kernels, (groups * columns, depth, 1, 1), Format.NCHW)
    if bias:
        bias = rw.reshape(rw.add(BroadcastTo(shape=(groups, columns)), bias), (groups * columns,))
    y = convolve(rw, x, filter, bias, groups=groups)
    return _swapped(rw, rw.reshape(y, (*batch, columns, rows)))


lower_matmul = Pass("lower-matmul", "Turn matrix products into convolutions.", rewriting(matmul))
