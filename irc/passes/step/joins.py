"""Converts a Concat along time into a Pad, which works for a sequence of any length.

| Concat | Is |
|---|---|
| `Concat(zeros, x[:-1])`, a temporal shift | x[:-1] padded with a constant |
| `Concat(x[:1], x[:1], x)`, as causal layers pad | x padded in the mode "edge" |
| `Concat(s[:1], x)`, the export of `s[1:] = x` | x padded with zeros, plus the start of s |
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from irc.ir.graph import AnyNode, Graph
from irc.ops import Add, BroadcastTo, Concat, Pad, Slice, Sub, Tile
from irc.passes.step.frames import Frames, NeedsAllFrames, StepBuilder
from irc.passes.step.operators import stepped

_NOT_PADDING = "concatenates along time a part that is neither constant nor an end of a sequence"
_TO_THE_END = 1 << 62

Sequences = Callable[[str], Frames | None]  # returns the named value if it is a sequence


def joined_in_time(b: StepBuilder, node: AnyNode, sequence: Sequences) -> Frames:
    """The step of a Concat along time. One operand must be a sequence, and the rest its padding."""
    graph, names, axis = b.source, node.operands, node.op.axis % node.type.rank
    (at, y), *others = ((at, x) for at, name in enumerate(names) if (x := sequence(name)))
    if others:
        raise NeedsAllFrames("puts one sequence after the end of another")
    widths: dict[tuple[str, float], list[int]] = defaultdict(lambda: [0, 0])  # for each border
    ends = []
    for side, parts in enumerate([names[:at], names[at + 1 :]]):
        borders = {_border(graph, graph[name], graph[names[at]], axis, side) for name in parts}
        if borders == {None} and len(parts) == 1:
            ends.append(_zero_but_for_end(b, node, graph[parts[0]], side, sequence))
            borders = {("constant", 0.0)}
        if len(borders) > 1 or None in borders:
            raise NeedsAllFrames(_NOT_PADDING)
        for border in filter(None, borders):
            widths[border][side] = sum(graph[name].type.shape[axis] for name in parts)
    for border, (before, after) in widths.items():
        y = _padded(b, y, before, after, *border)
    return reduce(partial(stepped, b, Add()), ends, y)


def _padded(
    b: StepBuilder, x: Frames, before: int, after: int, mode: str = "constant", value: float = 0
) -> Frames:
    pads = (0, 0) * x.time.axis + (before, after) + (0, 0) * (x.clip.rank - x.time.axis - 1)
    return stepped(b, Pad(pads=pads, mode=mode, value=value), x)


def _border(
    graph: Graph, part: AnyNode, middle: AnyNode, axis: int, side: int
) -> tuple[str, float] | None:
    """The mode and the value of a Pad that would put `part` beside `middle`, if there is one."""
    if graph.is_constant(part.name):
        values = np.unique(graph.constant(part.name).values)
        return ("constant", float(values[0])) if len(values) == 1 else None
    while isinstance(part.op, Tile | BroadcastTo | Concat) and len(set(part.operands)) == 1:
        if graph[part.operands[0]].type.rank != part.type.rank:
            break
        part = graph[part.operands[0]]
    whole = middle.name, [range(dim) for dim in middle.type.shape]
    for name, own in (whole, _taken(graph, middle)) if isinstance(part.op, Slice) else ():
        outermost = own[axis][-1:] if side else own[axis][:1]
        steady = not side or own[axis].step == 1
        if steady and _taken(graph, part) == (name, [*own[:axis], outermost, *own[axis + 1 :]]):
            return "edge", 0.0
    return None


def _taken(graph: Graph, node: AnyNode) -> tuple[str, list[range]]:
    """The value that a Slice reads and its range on each axis. Any other node is read whole."""
    if isinstance(node.op, Slice):
        return node.operands[0], node.op.places(graph[node.operands[0]].type)
    return node.name, [range(dim) for dim in node.type.shape]


def _zero_but_for_end(
    b: StepBuilder, node: AnyNode, part: AnyNode, side: int, sequence: Sequences
) -> Frames:
    """Given `part`, the first or last frames of a sequence s, return s with all other frames zero.

    A stream cannot slice off its start, so `s[:1]` with zeros after it is computed as `s -
    Pad(s[1:])`.
    """
    (name, places), axis = _taken(b.source, part), node.op.axis % node.type.rank
    length, frames, source = node.type.shape[axis], part.type.shape[axis], sequence(name)
    end = range(length - frames, length) if side else range(frames)
    is_alike = source and source.time == (axis, 1) and source.clip.shape[axis] == length
    if not (source and is_alike and places[axis] == end and min(p.step for p in places) > 0):
        raise NeedsAllFrames(_NOT_PADDING)
    whole = stepped(b, part.op.resized(axis, _TO_THE_END, [source.clip]), source)
    start, stop = (0, -frames) if side else (frames, _TO_THE_END)
    rest = stepped(b, Slice(starts=(start,), ends=(stop,), axes=(axis,)), whole)
    return stepped(b, Sub(), whole, _padded(b, rest, start, frames - start))
