"""simplify-moves: merges each chain of moves into one, or removes it if its moves cancel."""

import numpy as np

from irc.index_map import IndexMap
from irc.ir.graph import AnyNode
from irc.ops import Cast, Identity, Reshape, Transpose
from irc.ops.traits import Move
from irc.passes.analysis.moves import index_map, moved, traced
from irc.passes.layout.assign_layouts import assign_layouts
from irc.passes.rewrite import Pass, Rewriter, rewriting, rule
from irc.tensor import DType


@rule(on=Identity)
def identity(rw: Rewriter, node: AnyNode) -> AnyNode:
    return rw.input(node)


@rule(on=Cast)
def needless_cast(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x = rw.input(node)
    if isinstance(x.op, Cast) and _holds(x.type.dtype, node.type.dtype):
        x = rw.input(x) if rw.input(x).type.dtype is node.type.dtype else x
    return x if x.type.dtype is node.type.dtype else None


def _holds(outer: DType, inner: DType) -> bool:
    """Whether `outer` can represent every value of `inner` exactly."""
    if inner is DType.HIFLOAT8:
        return outer in (DType.FLOAT32, DType.FLOAT64)
    return outer.itemsize > inner.itemsize and bool(np.can_cast(inner.numpy, outer.numpy))


@rule(on=Move)
def merge_moves(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    x = rw.input(node)
    if not (own := index_map(rw.graph, node)):
        return None
    source, map = traced(rw.graph, x, own)
    keeps_order = own == IndexMap.identity(x.type.size)
    if keeps_order and isinstance(node.op, Reshape) and not rw.used_once(x):
        # x is computed anyway for its other users, and a reshape of x is more likely to be free.
        if map != IndexMap.identity(source.type.size):
            return None
    elif source is x and not keeps_order:
        return None
    return moved(rw, source, map, node.type.shape, node.type.format)


@rule(on=Transpose)
def merge_transposes(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Merge consecutive transposes with unknown dims, for which `merge_moves` has no index map."""
    x, perm = rw.input(node), node.op.perm
    if node.type.is_static:
        return None
    if isinstance(x.op, Transpose):
        x, perm = rw.input(x), [x.op.perm[axis] for axis in perm]
    return rw.transpose(x, perm, node.type.format) if x.type.has_rank else None


simplify_moves = Pass(
    "simplify-moves",
    "Merge each chain of moves into one, and cancel casts.",
    rewriting(identity, needless_cast, merge_moves, merge_transposes),
    requires=(assign_layouts,),
)
