"""Classifies each float operator by the form that it would take in int8, if it has one."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from irc import ops
from irc.ir.graph import AnyNode, Graph
from irc.ir.target import Target
from irc.npu.layout import map_shape
from irc.ops import npu, traits
from irc.ops.elementwise import Curve
from irc.ops.norms import ChannelNorm
from irc.ops.npu.elementwise import OPERATIONS
from irc.ops.npu.epilogue import clamp_of
from irc.ops.npu.integers import for_each_channel
from irc.ops.npu.links import Chain, Link
from irc.passes.analysis.flow import readers
from irc.passes.analysis.scaling import by_channel, scaling_of
from irc.tensor import Array, Format, Shape, TensorType

_READERS_OF_SCORES = (ops.Softmax, ops.LogSoftmax, ops.ArgMax, ops.ArgMin)
_FEW_SCORES = 1 << 14  # Unpacking this many int32 values takes about as long as one more task.


@dataclass(frozen=True)
class Form:
    activations: tuple[str, ...]  # These operands must be int8.


@dataclass(frozen=True)
class Selection(Form):
    """The node only moves or selects values, so its result has its operands' encoding."""


class Factors(NamedTuple):
    """The weights of a uniform filter: each kernel's one weight value, and its bias."""

    factors: Array
    bias: Array


@dataclass(frozen=True)
class Linear(Form):
    """The node equals the convolution `op` of its first activation, reshaped to the type `x`."""

    op: npu.Conv
    x: TensorType
    taps: Shape
    factors: Factors | None = None  # set if the node has no filter of its own, like an average

    @property
    def depth_spacing(self) -> int:
        return self.op.dilations[0] if len(self.op.dilations) == 3 else 1

    def with_adjacent_frames(self) -> "Linear":
        """The form with no dilation in depth, since a task reads consecutive frames."""
        if self.depth_spacing == 1:
            return self
        op = replace(self.op, dilations=(1, *self.op.dilations[1:]))
        return replace(
            self, op=op, taps=((self.taps[0] - 1) * self.depth_spacing + 1, *self.taps[1:])
        )


@dataclass(frozen=True)
class Pointwise(Form):
    """The node is the epilogue `op`, in which a second activation is the residual."""

    op: npu.Requantize


@dataclass(frozen=True)
class Tabled(Form):
    """The node is the chain `then`, which a table holds for all 256 values of its operand."""

    then: Chain


@dataclass(frozen=True)
class Leaky(Form):
    """The node multiplies negative values by one slope, or by a slope for each channel."""

    slopes: Array


def form_of(graph: Graph, node: AnyNode) -> Form | None:
    types = [node.type, *(graph[name].type for name in node.operands)]
    if graph.is_constant(node.name) or not node.operands or not node.type.dtype.is_float:
        return None
    if not all(type.is_static and type.size for type in types):
        return None
    op, x = node.op, graph[node.operands[0]]
    if (scaling := scaling_of(graph, node)) and _is_one_activation(scaling.rest):
        factors = Factors(scaling.factors, scaling.offsets)
        return _uniform(scaling.x, (), factors, then=Chain(scaling.rest))
    match op:
        case npu.Pool(divisors=()):
            return Selection((x.name,))
        case npu.Ring(value=0):
            return Selection((x.name,))
        case npu.Conv():
            return _convolution(graph, node)
        case npu.Pool():
            mean = Factors(np.array(1 / math.prod(op.divisors)), np.zeros(()))
            window = {"strides": op.strides, "dilations": op.dilations, "pads": op.pads}
            return _uniform(x, op.taps, mean, **window)
        case ops.ReduceSum() | ops.ReduceMean() if _reduces_channels(op, x.type):
            share = 1 / x.type.shape[1] if isinstance(op, ops.ReduceMean) else 1.0
            return _uniform(x, (), Factors(np.array(share), np.zeros(())), groups=1)
        case Curve():
            return Tabled((x.name,), Chain([Link(op)]))
        case ops.Relu() | ops.LeakyRelu() | ops.PRelu() if isinstance(x.op, ChannelNorm):
            return None  # In float16 the activation fuses with the norm, and is free.
        case ops.LeakyRelu():
            return _leaky(x, np.array([op.negative_slope]))
        case ops.PRelu():
            slope = graph[node.operands[1]]
            shape = ops.PRelu.slope_shape(x.type, slope.type)
            slopes = by_channel(graph, slope, shape)
            return None if slopes is None else _leaky(x, slopes)
        case npu.Fused(then=[Link(operand=1) as first, Link(ops.Relu())]):
            if first.op.name in OPERATIONS:
                return _arithmetic(graph, node, first.op.name, (Link(ops.Relu()),), first.swapped)
    if clamp := clamp_of(op):
        return Pointwise((x.name,), npu.Requantize().with_links([Link(clamp)]))
    if op.name in OPERATIONS:
        return _arithmetic(graph, node, op.name, ())
    if not (isinstance(op, traits.Move) and op.only_moves) or op.fills:
        return None
    return Selection(tuple(node.operands[i] for i in op.moved_inputs(len(node.operands))))


def keeps_sums(graph: Graph, node: AnyNode, target: Target) -> bool:
    """Whether a convolution gives a few scores to the host, and so should write int32 sums."""
    if not isinstance(node.op, npu.Conv) or node.op.links(bool(node.input_name(3))):
        return False
    ends = readers(graph, node.name, lambda x: isinstance(x.op, traits.View | npu.Strided))
    are_scores = all(isinstance(x.op, _READERS_OF_SCORES) for x in ends)
    return are_scores and node.type.size <= _FEW_SCORES and target.allows("conv-wide-epilogue")


def _reduces_channels(op: ops.ReduceSum | ops.ReduceMean, x: TensorType) -> bool:
    return op.keep_dims and 2 < x.rank < 6 and list(op.reduced_axes(x)) == [1]


def _is_one_activation(links: tuple[Link, ...]) -> bool:
    """Whether the links are at most one clamp or curve, which an int8 convolution can apply."""
    return len(links) < 2 and all(clamp_of(x.op) or isinstance(x.op, Curve) for x in links)


def _convolution(graph: Graph, node: AnyNode) -> Linear | None:
    links = node.op.links(bool(node.input_name(3)))
    fits = node.op.is_plain or _is_one_activation(links)
    if not (fits and graph.has_constant_weights(node)):
        return None
    x, filter = node.operands[:2]
    activations = tuple(name for name in (x, node.input_name(3)) if name)
    return Linear(activations, node.op, graph[x].type, graph[filter].type.shape[2:])


def _uniform(x: AnyNode, taps: Shape, factors: Factors, **attributes: object) -> Linear:
    """Describe a convolution with uniform weights and one kernel a group, by default depthwise."""
    shape = map_shape(x.type.shape)
    seen = TensorType(x.type.dtype, shape, Format.channels_first(len(shape)))
    kind: type = npu.Conv3D if len(shape) == 5 else npu.Conv2D
    op = kind(**{"groups": shape[1], **attributes}, dtype=x.type.dtype)
    return Linear((x.name,), op, seen, taps or (1,) * (len(shape) - 2), factors)


def _leaky(x: AnyNode, slopes: Array) -> Leaky | None:
    return Leaky((x.name,), slopes) if np.isfinite(slopes).all() else None


def _arithmetic(
    graph: Graph, node: AnyNode, operation: str, activation: tuple[Link, ...], swapped: bool = False
) -> Form | None:
    first, second = (graph[name] for name in node.operands[:: -1 if swapped else 1])
    vector = for_each_channel(node.type)
    if operation != ops.Sub.name and first.type.shape == vector != second.type.shape:
        first, second = second, first
    # Only a constant may be broadcast, or a second operand with one value for each channel.
    smaller = (x for x in (first, second) if x.type.shape != node.type.shape)
    if not all(
        graph.is_constant(x.name) or (x is second and x.type.shape == vector) for x in smaller
    ):
        return None
    op = npu.Requantize().with_links([Link(OPERATIONS[operation], 1), *activation])
    return Pointwise((first.name, second.name), op)
