"""Activations: clamps and slopes in the BN stage, curves through the lookup table."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from irc import ops
from irc.codegen.context import Context
from irc.codegen.lowerings.registry import AnyNode, lowers, require_dtype
from irc.codegen.lowerings.streaming import constant_table, streamed
from irc.codegen.routes import Declined, Lowered
from irc.codegen.streams import Stream
from irc.npu.cubes import Volume
from irc.npu.pipeline import PER_CHANNEL, RELU, Combine, Lookup, Operation, Pipeline, Rescale, Stage
from irc.npu.tasks import Port
from irc.ops import npu
from irc.ops.elementwise import Unary
from irc.tensor import Array, DType

_LARGEST = float(np.finfo(np.float16).max)
_INDEXES = np.arange(-16384, 16385, 32)
_GATE_BITS, _SIGNED_BITS = 15, 14
_UNSCALE = Stage(multiply=2.0**-_SIGNED_BITS)
# Table indexes for one unit of x: past the table's ends each curve is flat to float16's eye.
_INDEX_GAIN: dict[type[Unary], int] = {
    ops.Sigmoid: 1400,
    ops.Tanh: 3072,
    ops.Erf: 5120,
    ops.Gelu: 3584,
    ops.Mish: 1400,
    ops.Elu: 1600,
}


def _lookup(curve: Callable[[Array], Array], gain: int, bits: int, offset: int = 0) -> Pipeline:
    entries = np.maximum(
        np.rint(curve(_INDEXES / gain) * 2**bits) - offset, 0 if offset else -np.inf
    )
    values = entries.astype(int).tolist()
    tables = Lookup(tuple(values[:513]), tuple(values[512:]))
    return Pipeline(bn=Stage(add=0.0, multiply=gain), ew=Combine(lookup=tables))


@cache
def _gate(op: Unary) -> Pipeline:
    """The curve from 0 to 1 that `op` is, or that it multiplies x by.

    Lowering the exponent scales the result for free, but would turn a 0 into 4: the offset keeps
    every result at 1 or more, and 1 comes out as zero.
    """

    def curve(x: Array) -> Array:
        if isinstance(op, ops.Sigmoid):
            return op.apply(x)
        nonzero = np.where(x == 0, 1e-9, x)
        return np.asarray(op.apply(nonzero) / nonzero)

    pipeline = _lookup(curve, _INDEX_GAIN[type(op)], _GATE_BITS, offset=1)
    return pipeline._replace(output=Rescale(offset=1), minus_exponent=_GATE_BITS)


def pipeline_of(op: Unary) -> Pipeline | None:
    """The one pass that applies `op` and leaves the BS stage free, if there is one."""
    match op:
        case ops.Relu():
            return Pipeline(bn=Stage(ceiling=RELU))
        case ops.Clip(min=0, max=ceiling) if ceiling is None or ceiling > 0:
            return Pipeline(bn=Stage(ceiling=RELU if ceiling is None else ceiling))
        case ops.LeakyRelu(negative_slope=slope) if abs(slope) <= _LARGEST:
            return Pipeline(bn=Stage(multiply=slope, negatives_only=True))
        case ops.Abs():
            return Pipeline(bn=Stage(multiply=-1.0, negatives_only=True))
        case ops.Neg():
            return Pipeline(bn=Stage(multiply=-1.0))
        case ops.HardSigmoid(alpha=alpha, beta=beta) if abs(alpha) <= _LARGEST:
            return Pipeline(bn=Stage(multiply=alpha, add=beta, ceiling=1.0))
        case ops.Sigmoid():
            return _gate(op)
    return None


def _streams(op: Unary, x: Volume) -> tuple[str, list[Stream]]:
    times_x = Stream(Pipeline(ew=Combine(Operation.MULTIPLY)), x)
    if pipeline := pipeline_of(op):
        return "lookup table" if pipeline.ew.lookup else "one DPU pass", [Stream(pipeline)]
    match op:
        case ops.Clip(min=low, max=high):
            bounds = {Operation.MAXIMUM: low, Operation.MINIMUM: high}
            active = [Combine(*bound) for bound in bounds.items() if bound[1] is not None]
            return "maximum and minimum", [Stream(Pipeline(ew=ew)) for ew in active or [Combine()]]
        case ops.Square():
            return "one DPU pass", [times_x]
        case npu.Step():  # two gains lift the least positive float16 above 1, and stay finite
            mask = Pipeline(Stage(multiply=_LARGEST), Stage(multiply=_LARGEST, ceiling=1.0))
            return "gain and clamp", [Stream(mask)]
        case ops.HardSwish():  # a sixth is no float16, so the clamp comes before it
            gate = Pipeline(Stage(add=3.0, ceiling=6.0), Stage(multiply=1 / 6))
            return "clamped gate, then multiply", [Stream(gate), times_x]
        case ops.SiLU() | ops.Gelu() | ops.Mish():
            gate = _gate(ops.Sigmoid() if isinstance(op, ops.SiLU) else op)
            return "lookup table gate, then multiply", [Stream(gate), times_x]
        case ops.Tanh() | ops.Erf():  # these cross 0, so a second pass must scale them
            curve = _lookup(op.apply, _INDEX_GAIN[type(op)], _SIGNED_BITS)
            return "lookup table, then scale", [Stream(curve), Stream(Pipeline(bs=_UNSCALE))]
        case ops.Elu(alpha=alpha) if 0 < alpha <= 1:  # below 0, such a curve lies above x
            curve = _lookup(
                lambda x: op.apply(np.minimum(x, 0)), _INDEX_GAIN[ops.Elu], _SIGNED_BITS
            )
            larger = Pipeline(bs=_UNSCALE, ew=Combine(Operation.MAXIMUM))
            return "lookup table, then maximum", [Stream(curve), Stream(larger, x)]
    raise Declined(f"the DPU has no route for {op.name} with these attributes")


@lowers(ops.Relu, ops.Clip, ops.LeakyRelu, ops.Abs, ops.Neg, ops.Square, ops.Elu, npu.Step)
@lowers(
    ops.Sigmoid, ops.HardSigmoid, ops.Tanh, ops.Erf, ops.SiLU, ops.HardSwish, ops.Gelu, ops.Mish
)
def activation(ctx: Context, node: AnyNode) -> Lowered:
    require_dtype(node, DType.FLOAT16)
    x, target = ctx.volume(ctx.input(node)), ctx.result(node)
    name, streams = _streams(node.op, x)
    return Lowered(target, [streamed(ctx, node, name, x, target, streams)])


@lowers(ops.PRelu)
def prelu(ctx: Context, node: AnyNode) -> Lowered:
    require_dtype(node, DType.FLOAT16)
    x, slope = ctx.input(node, 0), ctx.input(node, 1)
    shape = ops.PRelu.slope_shape(x.type, slope.type)
    if not ctx.graph.is_constant(slope.name) or slope.type.size != math.prod(shape[:2][-1:]):
        raise Declined("its slopes are not constants along the channels")
    slopes = ctx.values(slope.name).astype(np.float32)
    source, target = ctx.volume(x), ctx.result(node)

    def multiplying(pipeline: Pipeline, values: Array) -> Stream:
        return Stream(
            pipeline, tables={Port.BN_TABLE: constant_table(node, target, values, DType.FLOAT16)}
        )

    direct = multiplying(Pipeline(bn=Stage(multiply=PER_CHANNEL, negatives_only=True)), slopes)
    negatives = Pipeline(Stage(multiply=-1.0, ceiling=RELU), Stage(multiply=PER_CHANNEL))
    plus_x = Stream(Pipeline(ew=Combine(Operation.ADD)), source)
    routes = {
        "a slope for each channel": [direct],
        "x + relu(-x) * (1 - slope)": [multiplying(negatives, 1 - slopes), plus_x],
    }
    return Lowered(target, [streamed(ctx, node, n, source, target, s) for n, s in routes.items()])
