"""assign-layouts: gives the cheapest layout to each operator that works in any order of axes.

Convolutions, pools and channel norms require their layouts. A backward walk propagates these to
their operands as preferences. A forward walk then chooses each other node's layout from a few
candidates, such as an operand's current layout or its users' preference. The cost of a candidate
includes the target's estimate for each relayout that it needs.

The node is rewritten to work on its stored shape, with moves before and after it. Where neighbours
agree, those moves cancel in simplify-moves. The moves that remain are views and relayouts.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from irc import ops
from irc.index_map import IndexMap
from irc.ir.facts import Facts
from irc.ir.graph import AnyNode, Graph
from irc.npu.layout import MAX_RANK
from irc.ops import npu
from irc.ops.base import Op
from irc.ops.elementwise import Elementwise
from irc.ops.shapes import along, padded
from irc.ops.traits import ChannelsFirst, Permutable
from irc.passes.analysis.moves import index_map, moved, traced
from irc.passes.layout.arrangement import Arrangement, Stored
from irc.passes.layout.canonicalize_formats import CHANNELS_LAST
from irc.passes.rewrite import Pass, Rewriter, lowering_rule, rewriting
from irc.tensor import DType, Format, Shape, TensorType

_GAIN_US = 1  # A later candidate wins only if it saves more than this.


@dataclass(frozen=True)
class _Flexible:
    """A node that accepts any arrangement in which each `named` axis is a stored axis by itself.

    The named axes are those that the operator refers to, such as a reduction's or a Concat's.
    """

    shape: Shape  # the result's shape, with reduced axes kept as 1
    # The shapes of the inputs that share the node's arrangement, by position and padded to its
    # rank.
    tensors: dict[int, Shape]
    named: Shape = ()
    along_channels: bool = False
    is_product: bool = False
    is_ring: bool = False  # A ring does no work, and its named axis cannot be the channels.

    @staticmethod
    def of(graph: Graph, node: AnyNode) -> _Flexible | None:
        op, types = node.op, [graph[name].type for name in node.operands]
        if graph.is_constant(node.name) or not types or index_map(graph, node):
            return None
        sized = all(type.size for type in (node.type, *types)) and node.type.size > 1
        # Other integers, such as indices, stay on the host, unless they are a convolution's sums.
        is_data = (
            t.dtype.is_float or t.dtype.itemsize == 1 or t.format != Format.ND for t in types
        )
        if not (sized and any(is_data)):
            return None
        x, shape = types[0], node.type.shape
        if isinstance(op, Elementwise | ops.Cast):
            shapes = [padded(type.shape, len(shape)) for type in types]
            shapes[1:] = [op.slope_shape(*types)] if isinstance(op, ops.PRelu) else shapes[1:]
            return _Flexible(shape, {i: s for i, s in enumerate(shapes) if types[i].rank})
        if isinstance(op, npu.Conv2D) and op.is_bare:
            pointwise = types[1].shape[2:] == (1, 1) and not node.input_name(3)
            return _Flexible(shape, {0: x.shape}, (1,), True, True) if pointwise else None
        # A ring that holds a model's own state keeps its declared layout.
        if isinstance(op, npu.Ring):
            return None if op.holds else _Flexible(shape, {0: x.shape}, (op.axis,), is_ring=True)
        if not isinstance(op, Permutable) or not x.rank:
            return None
        named = op.named_axes(x)
        if node.type.rank < x.rank:
            shape = tuple(1 if axis in named else dim for axis, dim in enumerate(x.shape))
        arranged = types if isinstance(op, ops.Concat) else types[:1]
        return _Flexible(
            shape, dict(enumerate(t.shape for t in arranged)), named, op.along_channels
        )

    def stored(self, arrangement: Arrangement, position: int) -> Stored:
        own = self.tensors[position]
        return arrangement.stored(own, own if self.named else self.shape)

    def is_whole(self, position: int) -> bool:
        """Whether the input at `position` spans the whole result, and is not broadcast."""
        return bool(self.named) or self.tensors[position] == self.shape

    def fitted(self, arrangement: Arrangement | None) -> Arrangement | None:
        """Adapt an arrangement so that this node can work in it, or return None."""
        if arrangement is None or len(arrangement.slots) > MAX_RANK:
            return None
        fitted = arrangement.isolating(self.named, self.along_channels)
        return None if self.is_ring and fitted and fitted.position(*self.named) == 1 else fitted


class _Preference(NamedTuple):
    """The layout that a value's users prefer. Unless it is `required`, only its channels matter."""

    shape: Shape
    map: IndexMap  # reads the logical value from the stored tensor
    required: bool

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(stored: Stored, size: int, required: bool) -> _Preference | None:
        map = stored.map.inverse(size)
        return _Preference(stored.shape, map, required) if map else None

    def arrangement(self, shape: Shape) -> Arrangement | None:
        return Arrangement.of_view(shape, self.map, self.shape)


def _preferences(graph: Graph) -> dict[str, _Preference]:
    """Return each value's preferred layout, which is that of its first user with a preference.

    Required layouts win over preferred ones.
    """
    preferences: dict[str, _Preference] = {}
    for node in reversed(list(graph)):
        for name, preference in _operand_preferences(graph, node, preferences.get(node.name)):
            if preference and (
                name not in preferences or preference.required >= preferences[name].required
            ):
                preferences[name] = preference
    return preferences


def _operand_preferences(
    graph: Graph, node: AnyNode, preference: _Preference | None
) -> Iterator[tuple[str, _Preference | None]]:
    """Yield the layout that the node prefers for each operand, given its result's `preference`."""
    if not node.operands or graph.is_constant(node.name):
        return
    x = graph[node.operands[0]]
    if flexible := _Flexible.of(graph, node):
        preferred = flexible.fitted(preference and preference.arrangement(flexible.shape))
        if flexible.along_channels and not preferred:
            preferred, preference = (
                Arrangement.with_channels(flexible.named[0], flexible.shape),
                None,
            )
        for position, shape in flexible.tensors.items():
            if preferred and flexible.is_whole(position):
                stored = flexible.stored(preferred, position)
                yield (
                    node.operands[position],
                    _Preference.of(
                        stored, math.prod(shape), bool(preference and preference.required)
                    ),
                )
    elif map := index_map(graph, node):
        yield x.name, preference and _before_move(preference, map, x.type.shape)
    elif isinstance(node.op, ChannelsFirst) and x.type.size:
        yield x.name, _Preference(x.type.shape, IndexMap.identity(x.type.size), required=True)


def _before_move(preference: _Preference, map: IndexMap, source: Shape) -> _Preference | None:
    """Propagate a preference backwards through the move `map`, to its source."""
    size, stored = math.prod(source), preference.map.inverse(map.size)
    read = stored and stored.through(map)
    if not read:
        return None
    if found := _Preference.of(Stored(preference.shape, read), size, preference.required):
        return found
    # The move is a slice or a repeat, so only the choice of channels carries over.
    loops = read.on_axes(preference.shape, source)
    axis = loops[1][-1].axis if loops and loops[1:] and loops[1] else None
    if axis is None:
        return None
    return _Preference.of(
        Arrangement.with_channels(axis, source).stored(source), size, required=False
    )


@lowering_rule(on=Op)
def in_best_layout(rw: Rewriter, node: AnyNode) -> AnyNode | None:
    if not (flexible := _Flexible.of(rw.graph, node)):
        return None
    traces = {position: traced(rw.graph, rw.input(node, position)) for position in flexible.tensors}
    fixed_inputs = {at: read for at, read in traces.items() if _is_laid_out(rw.graph, read[0])}
    preference = rw.analysis(_preferences).get(node.name)
    candidates: dict[Stored, tuple[Arrangement, str]] = {}
    for arrangement, why in _candidates(flexible, rw.input(node).type, fixed_inputs, preference):
        if fitted := flexible.fitted(arrangement):
            candidates.setdefault(fitted.stored(flexible.shape), (fitted, why))
    if not candidates:
        return None
    (chosen, why), *others = candidates.values()
    least = _cost(rw, flexible, chosen, fixed_inputs, preference) if others else 0
    for other in others:
        if (cost := _cost(rw, flexible, other[0], fixed_inputs, preference)) < least - _GAIN_US:
            (chosen, why), least = other, cost
    stored = chosen.stored(flexible.shape)
    unmoved = stored == Arrangement.identity(len(flexible.shape)).stored(flexible.shape)
    if unmoved and all(chosen.position(axis) == axis for axis in flexible.named):
        return None
    _add_stored_node(rw, node, flexible, chosen)
    result = rw.annotate_newest(Facts(layout=f"{chosen}, {why}"))
    return moved(rw, result, stored.back, node.type.shape, node.type.format)


# For each input with a fixed layout, by position: the stored node, and the map that reads it.
_FixedInputs = dict[int, tuple[AnyNode, IndexMap]]


def _is_laid_out(graph: Graph, node: AnyNode) -> bool:
    """Whether the node's layout is already fixed.

    Constants and inputs can be packed in any layout.
    """
    has_layout = isinstance(node.op, ChannelsFirst | Elementwise | Permutable | ops.Cast)
    return has_layout and not graph.is_constant(node.name)


def _candidates(
    flexible: _Flexible, x: TensorType, fixed_inputs: _FixedInputs, preference: _Preference | None
) -> Iterator[tuple[Arrangement | None, str]]:
    """Yield the arrangements to try, each with a reason to show to users.

    Ties go to the earlier one. An operand's layout is first, so that the node can fuse with its
    producer.
    """
    shape, identity = flexible.shape, Arrangement.identity(len(flexible.shape))
    for position, (source, map) in fixed_inputs.items():
        own = flexible.tensors[position]
        if flexible.is_whole(position):
            unmoved = (source.type.shape, map) == (own, IndexMap.identity(map.size))
            found = identity if unmoved else Arrangement.of_view(own, map, source.type.shape)
            yield found, "as its input is stored"
    # A preference that came through a slice may have rows and columns swapped.
    if flexible.is_ring:
        yield identity, "as it is written"
    if preference:
        yield preference.arrangement(shape), "as a later layer needs"
    if x.format in CHANNELS_LAST and x.rank == len(shape):
        yield Arrangement.with_channels(len(shape) - 1, shape), "as its format says"
    yield identity, "as it is written"
    if flexible.is_ring:
        axis = max(axis for axis in range(len(shape)) if axis not in flexible.named)
        yield Arrangement.with_channels(axis, shape), "as its frames cannot be the channels"
    elif len(shape) > 1 and math.prod(shape[2:]) == 1:
        yield Arrangement.with_channels(1, shape), "with its rows as pixels"
    elif len(shape) > MAX_RANK:
        yield Arrangement.with_channels(len(shape) - 1, shape), "to have at most five axes"


def _cost(
    rw: Rewriter,
    flexible: _Flexible,
    arrangement: Arrangement,
    fixed_inputs: _FixedInputs,
    preference: _Preference | None,
) -> float:
    """Estimate the time of the node in this arrangement, plus the relayouts before and after it.

    The node's own time is approximated by that of a per-channel multiplication.
    """
    shape, map = arrangement.stored(flexible.shape)
    tensor = TensorType(DType.FLOAT16, shape)
    factors = tensor.with_shape(along(1, shape[1], len(shape)) if shape[1:] else shape)
    if flexible.is_ring:
        cost = 0.0
    elif flexible.is_product:  # A product takes frames as rows, so their number does not matter.
        cost = rw.target.estimate(ops.Relu(), tensor)
    else:
        cost = rw.target.estimate(ops.Mul(), tensor, ops.Const.filled(factors, 1))
    for position, (source, read) in fixed_inputs.items():
        stored = flexible.stored(arrangement, position)
        cost += _relayout_us(rw, source.type.shape, stored.map.through(read), stored.shape)
    preferred = preference and preference.arrangement(flexible.shape)
    if (
        preference
        and preferred
        and (preference.required or _channel_axes(preferred) != _channel_axes(arrangement))
    ):
        back, forth = map.inverse(map.size), preference.map.inverse(map.size)
        cost += _relayout_us(rw, shape, back and forth and forth.through(back), preference.shape)
    return cost


def _channel_axes(arrangement: Arrangement) -> set[int]:
    return {part.axis for part in arrangement.channels}


def _relayout_us(rw: Rewriter, source: Shape, map: IndexMap | None, shape: Shape) -> float:
    x = TensorType(DType.FLOAT16, source)
    through_host = rw.target.transfer_us(x) + rw.target.transfer_us(x.with_shape(shape))
    on_npu = rw.target.estimate(npu.Strided.of(map, shape), x) if map else math.inf
    return on_npu if on_npu < math.inf else 4 * through_host


def _add_stored_node(
    rw: Rewriter, node: AnyNode, flexible: _Flexible, arrangement: Arrangement
) -> None:
    """Add the node in its stored shape, after moves that give its inputs that arrangement."""
    inputs, rank = rw.inputs(node), len(arrangement.slots)
    for position in flexible.tensors:
        shape, map = flexible.stored(arrangement, position)
        x = rw.input(node, position)
        inputs[position] = moved(rw, x, map, shape, Format.channels_first(rank))
    op: Op = node.op
    if isinstance(op, Permutable):
        axes = {axis: arrangement.position(axis) for axis in flexible.named}
        op = op.renumbered(rw.input(node).type, axes, rank)
    elif isinstance(op, npu.Conv) and rank == 5:
        filter = rw.input(node, 1)
        op = npu.Conv3D(groups=op.groups, dtype=op.dtype)
        inputs[1] = rw.reshape(filter, (*filter.type.shape, 1), Format.NCDHW)
    rw.add(op, *inputs)


assign_layouts = Pass(
    "assign-layouts",
    "Choose which axes of each value are its frames, its channels and its pixels.",
    rewriting(in_best_layout),
    after=("canonicalize-formats", "fold-repeats", "fold-dilations", "lower-matmul"),
)
