"""fold-input-scales: folds a batch norm or a normalization of an input into the first layer.

A sweep over three channels costs as much as one over 16 or 32. It also keeps fold-stems from
folding the layer's taps while the input is packed. Since a convolution is linear,

    conv(x * factors + offsets, w) = conv(x, w * factors) + conv(offsets, w)

The last term is a bias, except where a window covers padding, which gets no offset. A constant
correction map, which is zero away from the border, makes up the difference.
"""

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode, Graph
from irc.ir.record import Accuracy
from irc.ops import npu
from irc.ops.shapes import along
from irc.passes.analysis.edges import input_edge
from irc.passes.analysis.scaling import scaling_of
from irc.passes.lower.lower_convolutions import lower_convolutions
from irc.passes.rewrite import Pass, PassContext, Rewriter, lowering_rule, rewriting
from irc.passes.simplify.fold_scales import fits_float16, is_plain
from irc.tensor import Array, DType

_MOST_GROWTH = 8  # the largest correction map, as a multiple of the input's size


def _run(graph: Graph, context: PassContext) -> Graph:
    packed = input_edge(graph)

    @lowering_rule(on=npu.Conv)
    def into_first_layer(rw: Rewriter, node: AnyNode) -> AnyNode | None:
        op, x, filter, bias = node.op, rw.input(node), rw.input(node, 1), rw.inputs(node)[2]
        factors: Array = np.ones(x.type.shape[1])
        offsets: Array = np.zeros(x.type.shape[1])
        while rw.used_once(x) and (step := scaling_of(rw.graph, x)) and not step.rest:
            x, factors, offsets = step.x, factors * step.factors, offsets + factors * step.offsets
        is_stem = x.name in packed - {node.operands[0]} and op.dtype.is_float and op.groups == 1
        if not (is_stem and is_plain(rw, filter)) or op.links(bool(node.input_name(3))):
            return None
        old, by_channel = rw.values(filter), along(1, -1, x.type.rank)
        weights = old * factors.reshape(by_channel)
        sums = old.reshape(*old.shape[:2], -1).sum(2, np.float64) @ offsets
        needs_map = offsets.any() and (max(op.pads, default=0) > 0 or op.upsampling)
        is_vast = needs_map and node.type.size > _MOST_GROWTH * x.type.size
        if is_vast or not fits_float16(old, weights, sums):
            return None
        rw.absorb_back_to(x)
        added = rw.const(sums, DType.FLOAT32)
        total = rw.add(ops.Add(), rw.cast(bias, DType.FLOAT32), added) if bias else added
        y = rw.add(op, x, rw.const(weights, x.type.dtype, filter.type.format), total)
        if not needs_map:
            return y
        flat = rw.const(offsets.reshape(by_channel), x.type.dtype, x.type.format)
        flat = rw.add(ops.BroadcastTo(shape=x.type.shape), flat)
        return rw.add(ops.Add(), y, rw.add(op, flat, filter, rw.add(ops.Neg(), added)))

    return rewriting(into_first_layer)(graph, context)


fold_input_scales = Pass(
    "fold-input-scales",
    "Fold per-channel arithmetic on an input into the first layer.",
    _run,
    Accuracy.ROUNDING,
    requires=(lower_convolutions,),
    after=("lower-elementwise",),
)
