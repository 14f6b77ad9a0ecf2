"""transpose-by-products: transposes a matrix by multiplying an identity matrix with it.

Attention needs its values with the keys as channels. A move transposes in blocks of 8 x 8, and
takes many tasks for a ragged edge, while a product handles any size equally well. Only the kernels
of another npu.MatMul are transposed this way, since both products need tasks that write weights.
"""

import numpy as np

from irc.index_map import IndexMap
from irc.ir.graph import AnyNode
from irc.ops import npu
from irc.passes.analysis.moves import index_map, moved, traced
from irc.passes.lower.estimates import subgraph_us
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.tensor import Format

_LARGEST_IDENTITY = 1024


@lowering_rule(on=npu.MatMul)
def transposed_kernels(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x, kernels, residual = rw.inputs(node)
    assert kernels
    frames, depth, count, _ = kernels.type.shape
    is_moved = index_map(rw.graph, kernels) and rw.used_once(kernels)
    if not is_moved or rw.is_constant(kernels) or count > _LARGEST_IDENTITY:
        return None
    back = IndexMap.transposing(kernels.type.shape, (0, 2, 1, 3))
    before = moved(rw, kernels, back, (frames, count, depth, 1), Format.NCHW)
    identity = rw.const(np.eye(count).reshape(1, count, count, 1), node.type.dtype, Format.NCHW)
    product = rw.add(npu.MatMul(), identity, before)
    source = {traced(rw.graph, kernels)[0].name}
    if subgraph_us(rw, product, source) < subgraph_us(rw, kernels, source):
        return rw.add(node.op, x, product, residual)
    return None


transpose_by_products = Pass(
    "transpose-by-products",
    "Transpose a product's kernels by another product, where that is faster than moving them.",
    rewriting(transposed_kernels),
    after=("simplify-moves",),
)
