"""fold-pixels: packs neighbouring pixels into the channels of a tensor that has few channels.

With 2 channels, 14 of the 16 that a float16 frame stores are padding, and most of the MAC array is
idle. With 8 pixels folded in, all 16 are real, and a row is an eighth as long. int8 pads to 32
channels, so even 16 channels send as much padding as data through the lookup table. The pass folds
only where the estimated time improves.

A convolution reads or writes the folded layout with its weights rearranged. The channels are
ordered (channel, pixel), so element-wise work, slices and concatenations of channels keep their
form, and an instance norm becomes a group norm. The pass follows quantization, so that it knows
each dtype.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from networkx.utils import UnionFind

from irc import ops
from irc.ir.facts import Facts
from irc.ir.graph import AnyNode, Graph
from irc.npu.axes import Axis
from irc.npu.layout import channel_alignment
from irc.ops import npu
from irc.ops.base import Op
from irc.ops.elementwise import Elementwise
from irc.ops.norms import ChannelNorm
from irc.ops.npu.geometry import geometry
from irc.ops.quantization import Quantization
from irc.ops.shapes import padded
from irc.ops.window import Sliding
from irc.passes.analysis.edges import input_edge, output_edge
from irc.passes.analysis.moves import moved
from irc.passes.layout.arrangement import Arrangement, Part, Stored
from irc.passes.lower.estimates import assess_lowered, convolution_us
from irc.passes.lower.long_strides import picked_taps
from irc.passes.lower.lower_convolutions import lower_convolutions
from irc.passes.lower.trials import trial_us, unchanged
from irc.passes.rewrite import Pass, PassContext, Rewriter, lowering_rule, rewriting
from irc.tensor import DType, Shape, TensorType

_FACTORS = (2, 4, 8, 16)
_NORM_SWEEPS = 5


def _folded(whole: Shape, factor: int, shape: Shape | None = None) -> Stored:
    """Return how a tensor of shape `whole` is stored with `factor` pixels folded into its channels.

    If `shape` is given, the result is for an operand of that shape, which broadcasts to `whole`.
    """
    last = len(whole) - 1
    channels, columns = (Part(1), Part(last, factor)), (Part(last, whole[-1] // factor, factor),)
    slots = ((Part(0),), channels, *((Part(axis),) for axis in range(2, last)), columns)
    return Arrangement(slots).stored(shape or whole, whole)


def _fold(rw: Rewriter, x: AnyNode, whole: TensorType, factor: int) -> AnyNode:
    shape, map = _folded(whole.shape, factor, padded(x.type.shape, whole.rank))
    return moved(rw, x, map, shape, whole.format) if x.type.size > 1 else x


def _stored(type: TensorType, factor: int) -> TensorType:
    return type.with_shape(_folded(type.shape, factor).shape) if factor > 1 else type


def _folded_op(graph: Graph, node: AnyNode, factor: int) -> Any:
    """Return the node's operator, with its per-channel attributes adapted to the folding."""
    op: Op = node.op
    if isinstance(op, ops.Slice):
        taken = op.places(graph[node.operands[0]].type)[1]
        return ops.Slice(starts=(taken.start * factor,), ends=(taken.stop * factor,), axes=(1,))
    if isinstance(op, ChannelNorm):
        groups = op.group_count(node.type)
        return ops.GroupNorm(groups=groups, epsilon=op.epsilon, centred=op.centred)
    if isinstance(op, npu.Conv):  # Only weights without zero points are folded.
        op = replace(op, filter_zero_points=(0,))
    if isinstance(op, npu.Epilogue) and op.multipliers[1:]:
        return replace(op, multipliers=tuple(np.repeat(op.multipliers, factor).tolist()))
    return op


class _Convolution:
    """A convolution whose input has `inputs` pixels in its channels, and its result `outputs`.

    `exists` is False if the convolution cannot be rewritten for those factors.
    """

    def __init__(self, graph: Graph, node: AnyNode, inputs: int, outputs: int) -> None:
        x, filter = (graph[name].type for name in node.operands[:2])
        *others, width = node.op.slidings(x.shape[2:], filter.shape[2:])
        folded = Axis(x.shape[-1], kernel=filter.shape[-1], **vars(width)).folded(inputs, outputs)
        is_plain = node.op.groups == 1 and not any(node.op.filter_zero_points)
        self.exists = folded is not None and is_plain and graph.has_constant_weights(node)
        if folded:
            axis, self.taps = folded
            kernels, channels, *taps, _ = filter.shape
            self.x = _stored(x, inputs)
            shape = (outputs * kernels, inputs * channels, *taps, axis.kernel)
            self.filter = filter.with_shape(shape)
            slidings = [*others, Sliding(axis.outputs, axis.stride, before=axis.before)]
            window = geometry(self.x.shape[2:], shape[2:], slidings)
            self.op: npu.Conv = replace(_folded_op(graph, node, outputs), **window)


def _is_narrow(node: AnyNode) -> bool:
    return 2 * node.type.shape[1] <= channel_alignment(node.type.dtype)


class _Planner:
    """Chooses `factors`, the number of pixels that each value holds in its channels.

    A group starts at a convolution whose result is narrow, meaning that at least half its stored
    channels are padding. It includes the nodes that follow at the same width. 1 x 1 convolutions
    join even if they have many channels: they cost little more when folded, and may lead to a
    strided convolution, which unfolds for free. Each group in turn takes the fastest factor, for
    all its values or for just the narrow ones, given the factors of the other groups.
    """

    def __init__(self, graph: Graph, context: PassContext) -> None:
        self._graph, self._target, self._options = graph, context.target, context.options
        self._free = input_edge(graph) | output_edge(graph)
        self._work_us = cache(self._estimate)
        self.factors: dict[str, int] = {}
        joined: UnionFind[str] = UnionFind()
        members: dict[str, AnyNode] = {}
        for node in graph:
            given = [members[name] for name in node.operands if name in members]
            alike = [x.name for x in given if x.type.shape[-1:] == node.type.shape[-1:]]
            if self._can_fold(node, bool(alike)):
                members[node.name] = node
                joined.union(node.name, *alike)
        groups: dict[str, list[AnyNode]] = defaultdict(list)
        for name, node in members.items():
            groups[joined[name]].append(node)
        for group in [*groups.values()] * 2:  # In the second round, every neighbour has a factor.
            self.factors = min(self._choices(group), key=partial(self._microseconds, group))

    def _can_fold(self, node: AnyNode, follows_member: bool) -> bool:
        graph, op, type = self._graph, node.op, node.type
        has_dtype = type.dtype is DType.INT8 or self._options.computes_in_float16(type.dtype)
        if graph.is_constant(node.name) or node.name in self._free or not has_dtype:
            return False
        if type.rank < 4 or not type.size:
            return False
        given = [graph[name].type for name in node.operands if not graph.is_constant(name)]
        match op:
            case npu.Conv():
                parts = [user for user in graph.users(node.name) if isinstance(user.op, ops.Slice)]
                follows_member &= graph[node.operands[1]].type.shape[-1] == 1
                return op.groups == 1 and (follows_member or any(map(_is_narrow, [node, *parts])))
            case ops.Concat():
                return follows_member and op.axis == 1
            case ops.Slice():
                keeps_pixels = op.places(given[0])[2:] == [range(n) for n in given[0].shape[2:]]
                is_run = op.steps is None and type.shape[0] == given[0].shape[0]
                return follows_member and keeps_pixels and is_run
            case Elementwise() | ChannelNorm() | npu.Requantize() | Quantization(axis=None):
                return follows_member and all(x.shape == type.shape for x in given)
        return False

    def _choices(self, group: list[AnyNode]) -> Iterator[dict[str, int]]:
        unfolded = self.factors | {node.name: 1 for node in group}
        yield unfolded
        narrow = list(filter(_is_narrow, group))
        for factor in _FACTORS:
            fills = (factor * x.type.shape[1] / channel_alignment(x.type.dtype) for x in narrow)
            if min(fills, default=np.inf) <= 2 and group[0].type.shape[-1] % factor == 0:
                yield from (unfolded | {x.name: factor for x in nodes} for nodes in (narrow, group))

    def read_as(self, node: AnyNode, factors: Mapping[str, int]) -> int:
        """Return the fold factor of a node's first operand.

        Only a convolution's can differ from its own.
        """
        own = factors.get(node.name, 1)
        if not isinstance(node.op, npu.Conv):
            return own
        options = (factors.get(node.operands[0], 1), own)
        return next((n for n in options if _Convolution(self._graph, node, n, own).exists), 1)

    def _estimate(self, name: str, inputs: int, outputs: int) -> float:
        graph, target, node = self._graph, self._target, self._graph[name]
        stored = _stored(node.type, outputs)
        if isinstance(node.op, Elementwise | ChannelNorm):
            # An element-wise node counts as half a sweep, since it may be fused.
            sweeps = _NORM_SWEEPS if isinstance(node.op, ChannelNorm) else 0.5
            return sweeps * target.estimate(ops.Relu(), stored.with_dtype(DType.FLOAT16))
        if not isinstance(node.op, npu.Conv):
            operands = (_stored(graph[x].type, outputs) for x in node.operands)
            return trial_us(target, unchanged, _folded_op(graph, node, outputs), *operands)
        if inputs == outputs == 1:
            return assess_lowered(target, graph, node).microseconds
        conv, residual = _Convolution(graph, node, inputs, outputs), node.input_name(3)
        if not conv.exists:
            return np.inf
        filter = ops.Const.filled(conv.filter, 1)
        return convolution_us(target, conv.op, conv.x, filter, None, stored if residual else None)

    def _microseconds(self, group: list[AnyNode], factors: Mapping[str, int]) -> float:
        """Estimate the time of the group and its users, including relayouts and transfers."""
        graph, total = self._graph, 0.0
        nodes = {x.name: x for node in group for x in (node, *graph.users(node.name))}
        transfers = {(x.name, factors[x.name]) for x in group if graph.is_output(x.name)}
        relayouts = set()
        for name, node in nodes.items():
            own, first = factors.get(name, 1), self.read_as(node, factors)
            if name in factors or isinstance(node.op, npu.Conv):
                total += self._work_us(name, first, own)
            for position, x in enumerate(node.operands):
                held, wanted = factors.get(x, 1), own if position else first
                if name in self._free or x in self._free:
                    transfers.add((x, max(held, wanted)))
                elif held != wanted and not graph.is_constant(x):
                    relayouts.add((x, max(held, wanted)))
        for name, factor in sorted(relayouts):
            shape, map = _folded(graph[name].type.shape, factor)
            total += self._target.estimate(npu.Strided.of(map, shape), graph[name].type)
        sent = (_stored(graph[name].type, factor) for name, factor in sorted(transfers))
        return total + sum(self._target.transfer_us(type) for type in sent)


def _convolution(rw: Rewriter, node: AnyNode, inputs: int, outputs: int) -> AnyNode:
    x, filter, bias, residual = rw.inputs(node)
    assert x and filter
    conv, last = _Convolution(rw.graph, node, inputs, outputs), filter.type.rank - 1
    picked = picked_taps(rw, filter, last, conv.taps, node.op)
    order = (0, last, 1, last + 1, *range(2, last), last + 2)
    filter = rw.reshape(rw.transpose(picked, order), conv.filter.shape, conv.filter.format)
    x, residual = _fold(rw, x, x.type, inputs), residual and _fold(rw, residual, node.type, outputs)
    return rw.add(conv.op, x, filter, _repeated(rw, bias, outputs), residual)


def _repeated(rw: Rewriter, vector: AnyNode | None, factor: int) -> AnyNode | None:
    return vector and rw.gather(vector, 0, np.arange(vector.type.size).repeat(factor))


def _operands(rw: Rewriter, node: AnyNode, factor: int) -> list[AnyNode | None]:
    x, *others = rw.operands(node)
    if isinstance(node.op, ChannelNorm):
        parameters = (_repeated(rw, each, factor) for each in rw.inputs(node)[1:])
        return [_fold(rw, x, x.type, factor), *parameters]
    if isinstance(node.op, ops.PRelu):
        others = [rw.reshape(others[0], node.op.slope_shape(node.type, others[0].type))]
    broadcasts = isinstance(node.op, Elementwise)
    return [_fold(rw, y, node.type if broadcasts else y.type, factor) for y in (x, *others)]


def _run(graph: Graph, context: PassContext) -> Graph:
    planner = _Planner(graph, context)

    @lowering_rule(on=Op)
    def fold(rw: Rewriter, node: AnyNode) -> AnyNode | None:
        factor = planner.factors.get(node.name, 1)
        inputs = planner.read_as(graph[node.name], planner.factors)
        if inputs == factor == 1:
            return None
        if isinstance(node.op, npu.Conv):
            y = _convolution(rw, node, inputs, factor)
        else:
            y = rw.add(_folded_op(rw.graph, node, factor), *_operands(rw, node, factor))
        if factor == 1:
            return y
        note = Facts(layout=f"{factor} pixels in the channels, to fill their padding")
        back = _folded(node.type.shape, factor).back
        return moved(rw, rw.annotate_newest(note), back, node.type.shape, node.type.format)

    folds = any(factor > 1 for factor in planner.factors.values())
    return rewriting(fold)(graph, context) if folds else graph


fold_pixels = Pass(
    "fold-pixels",
    "Fold neighbouring pixels into the channels of tensors that have few channels.",
    _run,
    requires=(lower_convolutions,),
    after=("lower-quantized",),
)
