"""Finds the time axis of each input, and follows it through the graph."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from irc.diagnostics import IrcError, error, listing, suggestion
from irc.ir.graph import AnyNode, Graph
from irc.ir.shapes import bind_shapes
from irc.ops import CumSum, Reshape, npu
from irc.ops.base import Op
from irc.ops.conv import Convolution
from irc.ops.recurrent import Recurrent
from irc.ops.traits import Steppable, Types
from irc.ops.windowed import Windowed
from irc.options import Options
from irc.tensor import UNKNOWN_DIM, Shape, round_up

_TRIAL_LENGTHS = (1 << 6, 1 << 12, 1 << 18)


class TimeAxis(NamedTuple):
    """The axis of a value that holds time.

    A reshape may have merged a batch into that axis. It then holds several sequences end to end.
    """

    axis: int
    sequences: int = 1


def reshaped(time: TimeAxis, old: Shape, new: Shape, written: Shape = ()) -> TimeAxis | None:
    """The time axis after a reshape from `old` to `new`, or None if time is mixed with other axes.

    If [2, 8, 5] has time on axis 1, then [16, 5] has it on axis 0, which holds 2 sequences.
    A single frame could merge with either neighbour, so a -1 in the `written` shape decides.
    """
    outer = math.prod(old[: time.axis]) * time.sequences
    starts = [math.prod(new[:axis]) for axis in range(len(new) + 1)]
    if old[time.axis] == time.sequences:  # A single frame fits any axis of size 1 at its place.
        ones = [axis for axis, dim in enumerate(new) if (starts[axis], dim) == (outer, 1)]
        if ones:
            return TimeAxis(time.axis if len(old) == len(new) and time.axis in ones else ones[-1])
        if -1 in written and starts[(free := written.index(-1)) + 1] == outer:
            return TimeAxis(free, new[free])
    for axis in range(len(new)):
        if outer % starts[axis] == 0 and starts[axis + 1] % outer == 0 and starts[axis + 1] > outer:
            return TimeAxis(axis, outer // starts[axis])
    return None


def time_of_result(op: Op, time: TimeAxis, position: int, types: Types) -> TimeAxis | None:
    """The time axis of the result, given that of operand number `position`, if it has one."""
    if isinstance(op, Reshape):
        return reshaped(time, types[0].shape, op.infer(types[0]).shape, op.shape)
    if isinstance(op, npu.Ring | CumSum) or (
        isinstance(op, Recurrent) and time.axis == position == 0
    ):
        return time
    if not isinstance(op, Steppable):
        return None
    if (axis := op.result_axis(time.axis, position, types)) is not None:
        return time._replace(axis=axis)
    return time if not position and op.reach(time.axis, types) else None


def propagated_time(graph: Graph, axes: Mapping[str, int]) -> dict[str, TimeAxis]:
    """The time axis of every value that inherits one from the inputs in `axes`."""
    times = {name: TimeAxis(axis) for name, axis in axes.items()}
    for node in graph:
        types = [graph[name].type for name in node.operands]
        for position, name in enumerate(node.operands):
            if name in times and (time := time_of_result(node.op, times[name], position, types)):
                times.setdefault(node.name, time)
    return times


def time_axes(graph: Graph, options: Options) -> dict[str, int]:
    """The time axis of each input that has one.

    The user names some, or else they are guessed from the layers. Another input has time on any
    axis that the graph lines up with one of those.
    """
    inputs, given = graph.inputs, options.time_axis
    if isinstance(given, int):
        given = dict.fromkeys(list(inputs)[:1], given)
    axes = {name: _checked(graph, name, axis) for name, axis in given.items()} or _guessed_axes(
        graph
    )
    frames = {inputs[name].shape[axis] for name, axis in axes.items()}
    if len(frames) > 1:
        message = f"the inputs must have equally many frames, not {listing(sorted(frames), 'and')}"
        raise error("time-axis", message)
    timed = propagated_time(graph, axes).items()
    for name in (name for name in inputs if name not in axes):
        for axis in (a for a, dim in enumerate(inputs[name].shape) if dim in frames - {1}):
            if timed & propagated_time(graph, {name: axis}).items():
                axes[name] = axis
    return axes


def _checked(graph: Graph, name: str, axis: int) -> int:
    """Check a time axis that the user gave, and return it counted from the front.

    For an image input the user counts the model's axes, so the axis is mapped to the pixels'.
    """
    if name not in graph.inputs:
        hint = suggestion(name, graph.inputs) or f"; it has {listing(graph.inputs, 'and')}"
        raise error("time-axis", f"the graph has no input {name} to take frames on{hint}")
    x = graph[name]
    if not -x.type.rank <= axis < x.type.rank:
        raise error("time-axis", f"{name} is {x.type}, which has no axis {axis}", x.location)
    for user in graph.users(name):
        if isinstance(user.op, npu.Normalize):
            return int(graph.users(user.name)[0].op.perm[axis])
    return axis % x.type.rank


def _guessed_axes(graph: Graph) -> dict[str, int]:
    """Guess the inputs' time axes from the layers that read them.

    Time is the depth of the first 3-D layer, or else the length of the first 1-D layer, or else the
    steps of the first recurrent layer.
    """
    layers = [node for node in graph if isinstance(node.op, Convolution | Windowed | Recurrent)]
    candidates = [
        (type.shape[axis], axis, name, propagated_time(graph, {name: axis}))
        for name, type in graph.inputs.items()
        for axis in range(type.rank)
    ]
    for layer in sorted(
        layers, key=lambda layer: (isinstance(layer.op, Recurrent), -layer.type.rank)
    ):
        x = graph[layer.operands[0]]
        long = 0 if isinstance(layer.op, Recurrent) else _long_axis(x)
        if found := [c[:3] for c in candidates if c[3].get(x.name) == (long, 1)]:
            frames = max(found)[0]
            return {name: axis for size, axis, name in found if size == frames}
    message = "no 3-D, 1-D or recurrent layer shows which axis is time"
    raise error("time-axis", f"{message}; give --time-axis NAME=AXIS, or time_axis=")


def _long_axis(x: AnyNode) -> int | None:
    """The depth axis of a 3-D map, or the long axis of a map that is one pixel high or wide."""
    format = x.type.format
    if "D" in format:
        return format.index("D")
    return next((format.index(a) for a, other in ("WH", "HW") if x.type.dim(other) == 1), None)


def with_a_length(graph: Graph, options: Options) -> Graph:
    """Bind the time dim to an arbitrary length, if it is the graph's only unknown dim.

    The step is the same for any length. Longer ones are tried if a short one is too short for the
    layers.
    """
    unknown = {n: type.shape for n, type in graph.inputs.items() if not type.is_static}
    counts = {shape.count(UNKNOWN_DIM) for shape in unknown.values()}
    if not options.step or options.sliding or counts != {1}:
        return graph
    for length in (1,) if options.states else _TRIAL_LENGTHS:
        frames = round_up(length, options.step)
        shapes = {n: [frames if dim < 0 else dim for dim in dims] for n, dims in unknown.items()}
        try:
            bound = bind_shapes(graph, shapes)
            axes = time_axes(bound, options) if all(n.type.is_static for n in bound) else {}
        except IrcError:
            continue
        if all(axes.get(name) == dims.index(UNKNOWN_DIM) for name, dims in unknown.items()):
            return bound
    return graph
