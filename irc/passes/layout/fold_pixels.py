"""fold-pixels: neighbouring pixels of a narrow tensor become its channels, where that is faster.

With 2 channels, 14 of the 16 that a frame holds are padding, and so is most of the MAC array. With
8 pixels folded in, all 16 are real, and a row is an eighth as long. A convolution gives or takes
that layout with its weights rearranged, and element-wise work does not mind it. An instance norm
becomes a group norm.
"""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
from networkx.utils import UnionFind

from irc import ops
from irc.ir.facts import Facts
from irc.ir.graph import AnyNode, Graph
from irc.npu.axes import Axis
from irc.npu.layout import channel_alignment
from irc.ops import npu
from irc.ops.elementwise import Elementwise
from irc.ops.norms import ChannelNorm
from irc.ops.npu.geometry import geometry
from irc.ops.shapes import padded
from irc.ops.window import Sliding
from irc.options import Precision
from irc.passes.analysis.edges import input_edge, output_edge
from irc.passes.analysis.moves import moved
from irc.passes.layout.arrangement import Arrangement, Part, Stored
from irc.passes.lower.estimates import convolution_us
from irc.passes.lower.lower_convolutions import lower_convolutions
from irc.passes.rewrite import Pass, PassContext, Rewriter, lowering_rule, rewriting
from irc.tensor import DType, Shape, TensorType

_NARROW = 8  # channels
_FACTORS = (2, 4, 8, 16)
_NORM_SWEEPS = 5


def _folded(whole: Shape, factor: int, shape: Shape | None = None) -> Stored:
    """A tensor, or one of `shape` that broadcasts to it, with channels of (channel, pixel)."""
    last = len(whole) - 1
    channels, columns = (Part(1), Part(last, factor)), (Part(last, whole[-1] // factor, factor),)
    slots = ((Part(0),), channels, *((Part(axis),) for axis in range(2, last)), columns)
    return Arrangement(slots).stored(shape or whole, whole)


def _fold(rw: Rewriter, x: AnyNode, whole: TensorType, factor: int) -> AnyNode:
    shape, map = _folded(whole.shape, factor, padded(x.type.shape, whole.rank))
    return moved(rw, x, map, shape, whole.format) if x.type.size > 1 else x


def _unfold(rw: Rewriter, y: AnyNode, type: TensorType, factor: int) -> AnyNode:
    return moved(rw, y, _folded(type.shape, factor).back, type.shape, type.format)


class _Convolution:
    """A convolution from `inputs` pixels at a time to `outputs`, if there is one."""

    def __init__(self, graph: Graph, node: AnyNode, inputs: int, outputs: int) -> None:
        x, filter = (graph[name].type for name in node.operands[:2])
        *others, width = node.op.slidings(x.shape[2:], filter.shape[2:])
        folded = Axis(x.shape[-1], kernel=filter.shape[-1], **vars(width)).folded(inputs, outputs)
        self.exists = folded is not None and node.op.groups == 1
        if folded:
            axis, self.taps = folded
            kernels, channels, *taps, _ = filter.shape
            self.x = x.with_shape(_folded(x.shape, inputs).shape)
            shape = (outputs * kernels, inputs * channels, *taps, axis.kernel)
            self.filter = filter.with_shape(shape)
            slidings = [*others, Sliding(axis.outputs, axis.stride, before=axis.before)]
            self.op = replace(node.op, **geometry(self.x.shape[2:], shape[2:], slidings))


class _Planner:
    """Narrow values that are computed from one another are folded alike, or not at all."""

    def __init__(self, graph: Graph, context: PassContext) -> None:
        self._graph, self._target = graph, context.target
        self._free = input_edge(graph) | output_edge(graph)
        self.groups: dict[str, list[AnyNode]] = defaultdict(list)
        joined: UnionFind[str] = UnionFind()
        narrow: dict[str, AnyNode] = {}
        for node in graph:
            if self._can_fold(node, narrow) and context.options.computes_in_float16(
                node.type.dtype
            ):
                narrow[node.name] = node
                joined.union(node.name, *(name for name in node.operands if name in narrow))
        for name, node in narrow.items():
            self.groups[joined[name]].append(node)

    def _can_fold(self, node: AnyNode, narrow: dict[str, AnyNode]) -> bool:
        graph, type = self._graph, node.type
        if graph.is_constant(node.name) or type.rank < 4 or not 0 < type.shape[1] <= _NARROW:
            return False
        if isinstance(node.op, npu.Conv):
            return graph.has_constant_weights(node) and not node.input_name(3)
        given = [graph[name] for name in node.operands if not graph.is_constant(name)]
        whole = all(x.type.shape == type.shape for x in given)
        joins = any(x.name in narrow for x in given)
        return isinstance(node.op, Elementwise | ChannelNorm) and whole and joins

    def factor(self, group: list[AnyNode]) -> int:
        widest = max(node.type.shape[1] for node in group)
        factors = [
            factor
            for factor in _FACTORS
            if factor * widest <= 2 * channel_alignment(DType.FLOAT16)
            and not any(node.type.shape[-1] % factor for node in group)
        ]
        return min((1, *factors), key=partial(self._microseconds, group)) if factors else 1

    def _microseconds(self, group: list[AnyNode], factor: int) -> float:
        """Its work, and the relayout or the transfer of each value that enters or leaves it."""
        graph, target, names = self._graph, self._target, {node.name for node in group}
        total = 0.0
        crossing: dict[str, bool] = {}  # and whether the host has the value on its other side
        for node in group:
            stored = node.type.with_shape(_folded(node.type.shape, factor).shape)
            if isinstance(node.op, npu.Conv):
                conv = _Convolution(graph, node, factor if node.operands[0] in names else 1, factor)
                if not conv.exists:
                    return np.inf
                total += convolution_us(target, conv.op, conv.x, ops.Const.filled(conv.filter, 1))
            else:
                sweeps = _NORM_SWEEPS if isinstance(node.op, ChannelNorm) else 0.5  # if it fuses
                total += sweeps * target.estimate(ops.Relu(), stored)
                given = (name for name in node.operands if not graph.is_constant(name))
                crossing |= {name: name in self._free for name in given if name not in names}
            outside = [user.name for user in graph.users(node.name) if user.name not in names]
            if outside or graph.is_output(node.name):
                crossing[node.name] = self._free.issuperset(outside)
        for name, by_host in crossing.items():
            type = graph[name].type
            shape, map = _folded(type.shape, factor)
            relayout = partial(target.estimate, npu.Strided.of(map, shape), type)
            total += target.transfer_us(type.with_shape(shape)) if by_host else relayout()
        return total


def _convolution(rw: Rewriter, node: AnyNode, inputs: int, outputs: int) -> AnyNode:
    x, filter, bias = rw.input(node, 0), rw.input(node, 1), rw.inputs(node)[2]
    conv, last = _Convolution(rw.graph, node, inputs, outputs), filter.type.rank - 1
    with_zero = rw.add(ops.Pad(pads=(0,) * (2 * last + 1) + (1,)), filter)
    picked = rw.add(ops.Gather(axis=last), with_zero, rw.const(conv.taps, DType.INT64))
    order = (0, last, 1, last + 1, *range(2, last), last + 2)
    filter = rw.reshape(rw.transpose(picked, order), conv.filter.shape, conv.filter.format)
    return rw.add(conv.op, _fold(rw, x, x.type, inputs), filter, _repeated(rw, bias, outputs))


def _repeated(rw: Rewriter, vector: AnyNode | None, factor: int) -> AnyNode | None:
    if vector is None:
        return None
    return rw.add(
        ops.Gather(), vector, rw.const(np.arange(vector.type.size).repeat(factor), DType.INT64)
    )


def _norm(rw: Rewriter, node: AnyNode, factor: int) -> AnyNode:
    groups = node.op.group_count(node.type)
    op = ops.GroupNorm(groups=groups, epsilon=node.op.epsilon, centred=node.op.centred)
    parameters = (_repeated(rw, each, factor) for each in rw.inputs(node)[1:])
    return rw.add(op, _fold(rw, rw.input(node), node.type, factor), *parameters)


def _run(graph: Graph, context: PassContext) -> Graph:
    if context.options.precision is Precision.INT8:
        return graph
    planner = _Planner(graph, context)
    factors: dict[str, int] = {}
    for group in planner.groups.values():
        if (factor := planner.factor(group)) > 1:
            factors |= {node.name: factor for node in group}
    facts = {}

    @lowering_rule(on=(npu.Conv, Elementwise, ChannelNorm))
    def fold(rw: Rewriter, node: AnyNode) -> AnyNode | None:
        if not (factor := factors.get(node.name)):
            return None
        if isinstance(node.op, npu.Conv):
            y = _convolution(rw, node, factors.get(graph[node.name].operands[0], 1), factor)
        elif isinstance(node.op, ChannelNorm):
            y = _norm(rw, node, factor)
        else:
            operands = [rw.graph[name] for name in node.operands]
            if isinstance(node.op, ops.PRelu):
                shape = node.op.slope_shape(node.type, operands[1].type)
                operands[1] = rw.reshape(operands[1], shape)
            y = rw.add(node.op, *(_fold(rw, x, node.type, factor) for x in operands))
        facts[y.name] = Facts(layout=f"{factor} pixels in the channels, as it is narrow")
        return _unfold(rw, y, node.type, factor)

    return rewriting(fold)(graph, context).with_facts(facts) if factors else graph


fold_pixels = Pass(
    "fold-pixels",
    "Put neighbouring pixels of narrow tensors into their channels.",
    _run,
    requires=(lower_convolutions,),
)
