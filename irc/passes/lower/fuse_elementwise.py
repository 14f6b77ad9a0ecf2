"""fuse-elementwise: fuses chains of element-wise operators into as few DPU sweeps as possible.

It runs after the dtypes are chosen, and leaves the host's operators as they are.
"""

from dataclasses import replace

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode
from irc.ir.record import Accuracy
from irc.ops import npu
from irc.ops.elementwise import Elementwise
from irc.ops.npu.links import Chain, Link
from irc.options import Place
from irc.passes.lower.estimates import eventual_us, subgraph_us
from irc.passes.lower.fusion import fusing, saves_time
from irc.passes.precision.choose_precision import choose_precision
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.tensor import DType

_NEGLIGIBLE_STEPS = 1 / 64  # An offset of this many int8 steps changes few results, and by one.


def _is_fusible(node: AnyNode) -> bool:
    return isinstance(node.op, Elementwise) and node.facts.side is Place.NPU


def _is_better(rw: Rewriter, producer: AnyNode, user: AnyNode, fused: AnyNode) -> bool:
    return _is_fusible(user) and saves_time(rw, producer, user, fused)


def _bias_from_least(rw: Rewriter, conv: AnyNode) -> AnyNode | None:
    """Return the bias that gives an int8 convolution the same results with the zero point -128.

    Return None if whole counts of the sums cannot express that offset closely enough.
    """
    op, bias = conv.op, rw.inputs(conv)[2]
    gains = np.broadcast_to(op.multipliers, conv.type.shape[1]) / 2 ** (op.shift + op.output_shift)
    if not (gains.all() and rw.graph.has_constant_weights(conv)):
        return None
    offsets = (op.zero_point - op.saturating().zero_point) / gains
    counts = np.rint(offsets) + (rw.values(bias) if bias else 0)
    is_close = np.abs((offsets - np.rint(offsets)) * gains).max() <= _NEGLIGIBLE_STEPS
    return rw.const(counts, DType.INT32) if is_close and np.abs(counts).max() < 2**30 else None


@lowering_rule(on=ops.Dequantize)
def into_convolution(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    """Let an int8 convolution write float16, if a Dequantize is all that reads it.

    A separate Dequantize takes an int8 convolution and a sweep. Here only the sweep remains, and it
    can fuse with the operators that follow:

        q = npu.Conv2D(x, w, dtype=int8)      ->  q = npu.Conv2D(x, w, ..., as_float16=true)
        y = Dequantize(q, 0.5, zero_point=3)      y = npu.Fused(q, then="Sub(y, 3); Mul(y, 0.5)")
    """
    conv, op = rw.input(node), node.op
    is_plain = isinstance(conv.op, npu.Conv) and not conv.op.links(bool(conv.input_name(3)))
    on_npu = node.facts.side is conv.facts.side is Place.NPU
    converts = (conv.type.dtype, node.type.dtype, op.axis) == (DType.INT8, DType.FLOAT16, None)
    fits = is_plain and on_npu and converts and rw.used_once(conv)
    if not (fits and (bias := _bias_from_least(rw, conv))):
        return None
    rw.credit(conv)
    y = rw.add(replace(conv.op.saturating(), as_float16=True), *rw.inputs(conv)[:2], bias)
    if (op.zero_point, op.scale) != ((0,), (1,)):
        links = Link(ops.Sub(), number=float(op.zero_point[0])), Link(ops.Mul(), number=op.scale[0])
        y = rw.add(npu.Fused(then=Chain(links)), y)
    return (
        y if subgraph_us(rw, y, rw.source) < eventual_us(rw, conv) + eventual_us(rw, node) else None
    )


fuse_elementwise = Pass(
    "fuse-elementwise",
    "Fuse chains of element-wise operators that run on the NPU.",
    rewriting(into_convolution, fusing(_is_fusible, _is_better)),
    Accuracy.ROUNDING,
    requires=(choose_precision,),
)
