"""Convolutions, which read their depth windows in place."""

import math
from functools import partial

from irc.codegen.context import Context
from irc.codegen.lowerings.activations import pipeline_of
from irc.codegen.lowerings.registry import AnyNode, lowers
from irc.codegen.routes import Declined, Lowered
from irc.codegen.tiles import Epilogue, Operands
from irc.codegen.windows import window_routes
from irc.ir.layers import conv_layer, volume_axes
from irc.npu.layout import Layout
from irc.npu.pipeline import Pipeline
from irc.ops import npu
from irc.tensor import DType

_MODES = {  # operands -> results
    DType.FLOAT16: (DType.FLOAT16, DType.FLOAT32),
    DType.BFLOAT16: (DType.FLOAT32,),
    DType.FLOAT32: (DType.FLOAT32,),
    DType.INT8: (DType.INT32,),
}


def reads_in_place(ctx: Context, window: AnyNode, user: AnyNode) -> bool:
    """Whether `user` is a convolution that can take the frames under `window` where they lie."""
    if not (isinstance(window.op, npu.DepthWindow) and isinstance(user.op, npu.Conv2D)):
        return False
    groups_fit = ctx.input(window).type.shape[1] % user.op.groups == 0
    only_input = user.inputs.count(window.name) == 1 and user.inputs[0] == window.name
    return only_input and groups_fit and not window.op.pad_value and _objection(ctx, user) is None


def _objection(ctx: Context, node: AnyNode) -> str | None:
    operands, result = ctx.input(node).type.dtype, node.type.dtype
    if result not in _MODES.get(operands, ()):
        return f"the NPU has no convolution from {operands} to {result}"
    if result is not DType.FLOAT16 and (node.inputs[3:] or node.op.activation not in ("", "Relu")):
        return f"the NPU has no such epilogue in {result}"
    return None


@lowers(npu.Conv2D)
def convolution(ctx: Context, node: AnyNode) -> Lowered:
    if objection := _objection(ctx, node):
        raise Declined(objection)
    x, filter = ctx.input(node, 0), ctx.input(node, 1)
    sizes, taps = x.type.shape[2:], filter.type.shape[2:]
    slidings = node.op.slidings(sizes, taps)
    if reads_in_place(ctx, x, node):
        window, x = x.op, ctx.input(x)
        sizes, taps, slidings = (
            x.type.shape[2:],
            window.taps + taps,
            [window.sliding(x.type), *slidings],
        )
    axes = volume_axes(sizes, taps, slidings)
    layer = conv_layer(
        x.type, node.type.dtype, node.type.shape[1], node.op.groups, axes, ctx.options
    )
    target = ctx.result(node)
    operands = Operands(
        ctx.volume(x), partial(ctx.packed, filter.name), target, _epilogue(ctx, node)
    )
    macs = (
        node.type.size * math.prod(filter.type.shape[1:]) // math.prod(a.upsampling for a in axes)
    )
    return Lowered(target, window_routes(node.origin, layer, operands), macs)


def _epilogue(ctx: Context, node: AnyNode) -> Epilogue:
    bias, residual = (*node.inputs[2:], None, None)[:2]
    table = Layout(DType.FLOAT32 if node.type.dtype.is_float else DType.INT32, node.type.shape[1:2])
    activation = node.op.activation_op
    pipeline = pipeline_of(activation) if activation else Pipeline()
    if pipeline is None:
        raise Declined(f"the DPU cannot apply {activation} in one pass")
    return Epilogue(
        ctx.packed(bias, table) if bias else None,
        pipeline,
        ctx.volume(ctx.graph[residual]) if residual else None,
        node.op.residual_first,
    )
