"""make-step: a graph of whole sequences becomes the graph of one step.

Each value keeps its node, but holds only one step's frames. An operator that needs earlier frames
reads them from a ring buffer. Where two branches meet, the faster one is delayed through a ring:

    y = Conv3D(x, w, pads=1)       past = npu.Ring(x, clock, keep=2)    the last 3 frames of x
    z = Add(x, y)                  y = Conv3D(past, w, no pads in time)  1 frame late
                                   z = Add(past[1:2], y)
"""

import math
from dataclasses import replace

from irc.diagnostics import IrcError, error
from irc.ir.graph import AnyNode, Graph
from irc.ir.record import Accuracy
from irc.ops import Concat, CumSum, Slice
from irc.ops.sources import Data
from irc.options import Options
from irc.passes.rewrite import Pass, PassContext
from irc.passes.simplify.merge_duplicates import merge_duplicates
from irc.passes.step import sliding
from irc.passes.step.frames import (
    Frames,
    NeedsAllFrames,
    StepBuilder,
    StrideMismatch,
    as_step,
    resized,
)
from irc.passes.step.joins import joined_in_time
from irc.passes.step.operators import ALL_AT_ONCE, Operand, stepped
from irc.passes.step.recurrences import recurrent_layer, recurs_along_time, running_sum
from irc.passes.step.shared_rings import share_rings
from irc.passes.step.sliding import SlidingValue
from irc.passes.step.time_axes import TimeAxis, time_axes
from irc.stepping.timing import Cadence, Stepping, Track
from irc.tensor import Format


class _StepConverter:
    """Converts the nodes in order, for a step of `step` frames on the inputs' time `axes`."""

    def __init__(self, source: Graph, axes: dict[str, int], step: int, options: Options) -> None:
        self.source, self.axes, self.step, self.options = source, axes, step, options
        self.b = StepBuilder(source)
        # A node's error is stored, and raised only if its value is used. `x[:1]` cannot run in
        # steps, but a Concat that pads x with it never reads it.
        self.values: dict[str, Frames | IrcError] = {}
        self.sequences: dict[str, Frames] = {}  # the `values` that have a time axis in the source
        self.tracks: dict[str, Track] = {}
        self.sliding: dict[str, int] = {}  # the window of each sliding operator, in frames

    def graph(self) -> Graph:
        for node in self.b:
            if (axis := self.axes.get(node.name)) is not None:
                own = node.type.with_shape(resized(node.type.shape, axis, self.step))
                data = self.b.define(node.name, Data(type=own))
                self.values[node.name] = Frames(data, node.type, TimeAxis(axis), Cadence(self.step))
                self.tracks[node.name] = Track(axis, Cadence(self.step))
            elif any(name in self.values for name in node.operands):
                self.values[node.name] = self._attempt(node)
            elif self.source.is_output(node.name):
                message = f"the output {node.name} depends on no input that has time"
                raise error("time-axis", f"{message}, so it has no frames", node.location)
            else:
                self.b.keep(node)
            if isinstance(value := self.values.get(node.name), Frames) and type(value) is Frames:
                self.sequences[node.name] = value
        for name in self.source.outputs:
            self._operand(name)
        return as_step(self.b.finish(), self.tracks, Stepping(sliding=self.sliding))

    def _attempt(self, node: AnyNode) -> Frames | IrcError:
        """Convert a node that depends on time, or return the error that says why that fails."""
        try:
            self.b.newest = None
            y = self._stepped(node)
            if (
                y.clip.format is Format.ND
                and y.clip.shape == node.type.shape
                and y.clip != node.type
            ):
                # The format came from an operand that the step does not need, such as a border.
                relabelled = self.b.reshape(y.node, y.node.type.shape, node.type.format)
                y = replace(y, node=relabelled, clip=node.type)
            return self._named(node, y)
        except NeedsAllFrames as reason:
            message = f"{node.origin} ({node.op.name}) {reason}, so it cannot run in steps"
            return error("needs-all-frames", message + self._advice(node), node.location)
        except IrcError as refusal:
            return refusal.at(node.location)

    def _advice(self, node: AnyNode) -> str:
        """What the user can do about a node that cannot run in steps, as the end of a message."""
        x = self.values.get(node.operands[0])
        if isinstance(x, Frames) and sliding.reduction_over_time(node.op, x):
            frames = x.clip.shape[x.time.axis]
            return f"; --sliding (sliding=True) takes it over the last {frames} frames instead"
        if isinstance(x, Frames) and sliding.takes_last_frame(self.source, node, x):
            return "; it reads the last frame, so use --sliding (sliding=True) to get every frame"
        if isinstance(node.op, Slice):
            return "; a slice of time must count its start from the start, and its end from the end"
        return "; --cut can end the graph before this node"

    def _operand(self, name: str | None) -> Operand:
        """The converted value of an operand. If its conversion failed, that error is raised now."""
        value = self.values.get(name or "")
        if isinstance(value, IrcError):
            raise value
        return value or (self.b.graph[name] if name else None)

    def _stepped(self, node: AnyNode) -> Frames:
        """Add the nodes that compute one step of `node`, by the method that suits its operator."""
        b, op = self.b, node.op
        sequences = {n: self.sequences[n] for n in node.operands if n in self.sequences}
        if isinstance(op, Concat) and any(
            x.time.axis == op.axis % node.type.rank for x in sequences.values()
        ):
            return joined_in_time(b, node, self.sequences)
        operands = list(map(self._operand, node.inputs))
        if not sequences:
            return sliding.of_sliding_values(b, op, operands)
        x = sequences.get(node.operands[0])
        if x and recurs_along_time(op, x):
            if isinstance(op, CumSum):
                return running_sum(b, op, x)
            return recurrent_layer(b, op, x, operands[1:], self.options.error_budget)
        if x and self.options.sliding and sliding.takes_last_frame(self.source, node, x):
            return sliding.last_frame(b, node.type, x)
        if x and (reduction := sliding.reduction_over_time(op, x)):
            if not self.options.sliding:
                raise NeedsAllFrames(ALL_AT_ONCE)
            self.sliding[node.origin] = x.clip.shape[x.time.axis]
            return sliding.sliding_reduction(b, reduction, x)
        return stepped(b, op, *sliding.beside_frames(b, op, operands))

    def _named(self, node: AnyNode, y: Frames) -> Frames:
        """Give y the name of `node`, and record its time axis and latency.

        A sliding value that is an output gets a time axis: the one that its reduction kept, or a
        new first axis.
        """
        b, shown, axis = self.b, y.node, y.time.axis
        is_output = self.source.is_output(node.name)
        if is_output and y.time.sequences > 1:
            raise NeedsAllFrames("is an output, and has time merged into the axis before it")
        if is_output and isinstance(y, SlidingValue):
            axis = y.kept_axis or 0
            in_front = replace(y.clip, shape=(1, *y.clip.shape), format=Format.ND)
            shown = sliding.along_axis(b, y, in_front if y.kept_axis is None else y.clip, axis)
        named = b.name(shown, node)
        self.tracks[node.name] = Track(axis, y.cadence)
        return replace(y, node=named) if shown is y.node else y


def _shortest_step(graph: Graph, axes: dict[str, int], options: Options) -> int:
    """The least number of frames that every stride in time divides."""
    step = 1
    while True:
        try:
            _StepConverter(graph, axes, step, options).graph()
            return step
        except StrideMismatch as found:
            step *= found.factor


def _run(graph: Graph, context: PassContext) -> Graph:
    options = context.options
    if not options.step or options.states:
        return graph
    axes = time_axes(graph, options)
    try:
        step = _StepConverter(graph, axes, options.step, options).graph()
    except StrideMismatch:
        shortest = _shortest_step(graph, axes, options)
        nearest = math.ceil(options.step / shortest) * shortest
        message = f"the graph's strides in time do not divide a step of {options.step}"
        raise error(
            "step-stride", f"{message}; take a multiple of {shortest}, such as {nearest}"
        ) from None
    return share_rings(merge_duplicates.run(step, context), context)


make_step = Pass(
    "make-step",
    "Turn a graph of whole sequences into one step, which keeps earlier frames in rings.",
    _run,
    Accuracy.ROUNDING,
)
