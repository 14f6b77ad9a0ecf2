"""fuse-epilogues: an activation and a residual add join the task that computes their input."""

import math
from dataclasses import replace

from irc.ir.record import Accuracy
from irc.ops import Add, Clip, Relu, Sigmoid, npu
from irc.ops.base import Op
from irc.ops.npu.elementwise import OPERATIONS
from irc.ops.npu.epilogue import ACTIVATIONS
from irc.passes.lower_convolutions import lower_convolutions
from irc.passes.rewrite import AnyNode, Pass, Rewriter, lowering_rule, rewriting


def _ceiling(op: Op) -> float | None:
    """The upper end, if `op` clamps to a range from 0, as each stage of the DPU can."""
    if isinstance(op, Clip) and op.min == 0 and (op.max is None or op.max > 0):
        return math.inf if op.max is None else op.max
    return math.inf if isinstance(op, Relu) else None


@lowering_rule(on=tuple(ACTIVATIONS.values()))
def activation_into_conv(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    conv, op, ceiling = rw.input(node), node.op, _ceiling(node.op)
    if not isinstance(conv.op, npu.Conv) or conv.op.activation or not rw.used_once(conv):
        return None
    has_residual = rw.inputs(conv)[3] is not None
    if ceiling is not None:
        op = Relu() if ceiling == math.inf else Clip(min=0, max=ceiling)
    # Relu is all that is known to work after the EW stage's add.
    if (has_residual and not isinstance(op, Relu)) or (ceiling is None and isinstance(op, Clip)):
        return None
    if not (isinstance(op, Relu) or rw.options.computes_in_float16(node.type.dtype)):
        return None
    rw.credit(conv)
    return rw.add(
        replace(conv.op.with_activation(op), residual_first=has_residual), *rw.inputs(conv)
    )


@lowering_rule(on=Add)
def residual_into_conv(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    first, second = rw.input(node, 0), rw.input(node, 1)
    if first.type.shape != second.type.shape or not rw.options.computes_in_float16(node.type.dtype):
        return None
    for conv, residual in ((first, second), (second, first)):
        if isinstance(conv.op, npu.Conv) and rw.used_once(conv):
            x, filter, bias, taken = rw.inputs(conv)
            if taken is None and conv.op.activation != Sigmoid.name:  # its LUT is in the EW stage
                rw.credit(conv)
                return rw.add(conv.op, x, filter, bias, residual)
    return None


@lowering_rule(on=(Relu, Clip))
def relu_into_arithmetic(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    source = rw.input(node)
    if (
        _ceiling(node.op) != math.inf
        or source.op.name not in OPERATIONS
        or not rw.used_once(source)
    ):
        return None
    if not rw.options.computes_in_float16(node.type.dtype):
        return None
    rw.credit(source)
    return rw.add(npu.Rectified(operation=source.op.name), *rw.inputs(source))


fuse_epilogues = Pass(
    "fuse-epilogues",
    "Fuse activations and residual adds into the operators before them.",
    rewriting(activation_into_conv, residual_into_conv, relu_into_arithmetic),
    Accuracy.ROUNDING,
    requires=(lower_convolutions,),
)
