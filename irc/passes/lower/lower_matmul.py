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
from irc.ops import Add, Dequantize, MatMul, Mul, npu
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
    left, kernels = _matrices(rw, node.op, x1, x2)
    (*batch, rows, depth), columns = left.type.shape, kernels.type.shape[-2]
    frames = math.prod(batch)
    if _npu_packs_best(rw, x1, x2, (frames, depth, rows, 1), columns):
        y: AnyNode = rw.add(npu.MatMul(), *(_as_frames(rw, x, frames) for x in (left, kernels)))
        y = _swapped(rw, rw.reshape(y, (*batch, columns, rows)))
        y = rw.add(Add(), y, bias) if bias else y
    elif kernels.type.rank > 2:  # Each pair of matrices is one group of a convolution.
        x = rw.reshape(_swapped(rw, left), (1, frames * depth, rows, 1), Format.NCHW)
        filter = rw.reshape(kernels, (frames * columns, depth, 1, 1), Format.NCHW)
        bias = bias and rw.reshape(rw.broadcast(bias, (frames, columns)), (frames * columns,))
        y = convolve(rw, x, filter, bias, groups=frames)
        y = _swapped(rw, rw.reshape(y, (*batch, columns, rows)))
    else:
        x, filter = (rw.reshape(x, (*x.type.shape, 1, 1), Format.NCHW) for x in (left, kernels))
        y = convolve(rw, x, filter, bias)
    return rw.reshape(y, node.type.shape, node.type.format)


def _matrices(rw: Rewriter, op: MatMul, x1: AnyNode, x2: AnyNode) -> list[AnyNode]:
    """Return the operands as [..., M, K] and [..., N, K], broadcast to the same batch.

    If the whole batch shares one right operand, there is no batch, and M counts all the rows.
    """
    left_shape, (*batch, depth, columns) = op.matrix_shapes(x1.type, x2.type)
    left = _swapped(rw, x1) if op.transpose_x1 else x1
    kernels = x2 if op.transpose_x2 or x2.type.rank == 1 else _swapped(rw, x2)
    if math.prod(batch) == 1:
        return [rw.reshape(x, (x.type.size // depth, depth)) for x in (left, kernels)]
    whole = np.broadcast_shapes(left_shape[:-2], batch)
    matrices = rw.reshape(left, left_shape), rw.reshape(kernels, (*batch, columns, depth))
    return [rw.broadcast(x, (*whole, *x.type.shape[-2:])) for x in matrices]


def _as_frames(rw: Rewriter, x: AnyNode, frames: int) -> AnyNode:
    """Return matrices [..., M, K] as the frames [frames, K, M, 1] that npu.MatMul takes."""
    rows, depth = x.type.shape[-2:]
    return rw.reshape(_swapped(rw, x), (frames, depth, rows, 1), Format.NCHW)


def _with_smaller_operand_scaled(rw: Rewriter, x1: AnyNode, x2: AnyNode) -> tuple[AnyNode, AnyNode]:
    """Turn `q @ (k * s)` into `(q * s) @ k` if q is smaller than k, as in a decoder's attention.

    PyTorch exports attention in the first form, which costs one more sweep over all the keys.
    """
    if isinstance(x2.op, Mul) and rw.used_once(x2) and x1.type.size < x2.type.size:
        keys, scale = sorted(rw.operands(x2), key=rw.is_constant)
        is_number = rw.is_constant(scale) and scale.type.size == 1 and keys.type == x2.type
        if is_number and x1.type.dtype.is_float and 0 < rw.values(scale).item() < 1:
            return rw.add(Mul(), x1, rw.reshape(scale, ())), keys
    return x1, x2


def _swapped(rw: Rewriter, x: AnyNode) -> AnyNode:
    rank = x.type.rank
    return rw.transpose(x, (*range(rank - 2), rank - 1, rank - 2))


def _npu_packs_best(rw: Rewriter, x1: AnyNode, x2: AnyNode, left: Shape, columns: int) -> bool:
    """Whether tasks can pack x2 as weights faster than a trip through the host would.

    `left` is the shape of x1 as frames.
    """
    dtype, chains = x1.type.dtype, [sources(rw.graph, x) for x in (x1, x2)]
    if rw.is_constant(x2) or not rw.computes_in_float16(dtype):
        return False
    if all(any(isinstance(x.op, Dequantize) for x in chain) for chain in chains):
        return False  # Both are quantized, and a convolution can multiply them as integers.
    if not chains[1][-1].operands:  # x2 is a graph input, which the host must pack anyway.
        return False
    frames, depth, rows, _ = left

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


lower_matmul = Pass("lower-matmul", "Turn matrix products into convolutions.", rewriting(matmul))
