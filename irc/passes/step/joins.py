"""Converts a Concat along time into a Pad, which works for a sequence of any length.

| Concat | Is |
|---|---|
| `Concat(zeros, x[:-1])`, a temporal shift | x[:-1] padded with a constant |
| `Concat(x[:1], x[:1], x)`, as causal layers pad | x padded in the mode "edge" |
| `Concat(s[:1], x)`, the export of `s[1:] = x` | x padded with zeros, plus the start of s |
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from irc.ir.graph import AnyNode, Graph
from irc.ops import Add, BroadcastTo, Concat, Pad, Slice, Sub, Tile
from irc.passes.step.frames import Frames, NeedsAllFrames, StepBuilder
from irc.passes.step.operators import stepped

_NOT_PADDING = "concatenates along time a part that is neither constant nor an end of a sequence"
_TO_THE_END = 1 << 62


def joined_in_time(b: StepBuilder, node: AnyNode, sequences: Mapping[str, Frames]) -> Frames:
    """The step of a Concat along time. One operand must be a sequence, and the rest its padding."""
    graph, names, axis = b.source, node.operands, node.op.axis % node.type.rank
    middles = [position for position, name in enumerate(names) if name in sequences]
    if len(middles) != 1:
        raise NeedsAllFrames("puts one sequence after the end of another")
    middle, pads, ends = graph[names[middles[0]]], [], []
    for side, parts in enumerate([names[: middles[0]], names[middles[0] + 1 :]]):
        borders = {_border(graph, graph[name], middle, axis, side) for name in parts}
        if borders == {None} and len(parts) == 1:
            ends.append(_zero_but_for_end(b, node, graph[parts[0]], side, sequences))
            borders = {("constant", 0.0)}
        if len(borders) > 1 or None in borders:
            raise NeedsAllFrames(_NOT_PADDING)
        frames = sum(graph[name].type.shape[axis] for name in parts)
        pads += [_pad(node, side, frames, *border) for border in borders if border]
    if len({(pad.mode, pad.value) for pad in pads}) < len(pads):
        pads = [replace(pads[0], pads=tuple(map(max, pads[0].pads, pads[1].pads)))]
    y = sequences[middle.name]
    for pad in pads:
        y = stepped(b, pad, y)
    for end in ends:
        y = stepped(b, Add(), y, end)
    return y


def _pad(node: AnyNode, side: int, frames: int, mode: str = "constant", value: float = 0) -> Pad:
    """A Pad by `frames` on the Concat's axis: at the start if `side` is 0, else at the end."""
    widths = [0] * 2 * node.type.rank
    widths[2 * (node.op.axis % node.type.rank) + side] = frames
    return Pad(pads=tuple(widths), mode=mode, value=value)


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
    b: StepBuilder, node: AnyNode, part: AnyNode, side: int, sequences: Mapping[str, Frames]
) -> Frames:
    """Given `part`, the first or last frames of a sequence s, return s with all other frames zero.

    A stream cannot slice off its start, so `s[:1]` with zeros after it is computed as `s -
    Pad(s[1:])`.
    """
    (name, places), axis = _taken(b.source, part), node.op.axis % node.type.rank
    length, frames, source = node.type.shape[axis], part.type.shape[axis], sequences.get(name)
    end = range(length - frames, length) if side else range(frames)
    is_alike = source and source.time == (axis, 1) and source.clip.shape[axis] == length
    if not (source and is_alike and places[axis] == end and min(p.step for p in places) > 0):
        raise NeedsAllFrames(_NOT_PADDING)

    def taking(start: int, stop: int) -> Slice:
        runs: Sequence[range] = [*places[:axis], range(start, stop), *places[axis + 1 :]]
        starts, ends, steps = zip(*((run.start, run.stop, run.step) for run in runs), strict=True)
        return Slice(starts=starts, ends=ends, steps=steps)

    rest = stepped(b, taking(0, -frames) if side else taking(frames, _TO_THE_END), source)
    rest = stepped(b, _pad(node, side, frames), rest)
    return stepped(b, Sub(), stepped(b, taking(0, _TO_THE_END), source), rest)
