"""make-step: a graph of whole sequences becomes the graph of one step.

Each value keeps its node, but holds only one step's frames. An operator that needs earlier frames
reads them from a ring buffer. Where two branches meet, the faster one is delayed through a ring:

    y = Conv3D(x, w, pads=1)       past = npu.Ring(x, clock, keep=2)    the last 3 frames of x
    z = Add(x, y)                  y = Conv3D(past, w, no pads in time)  1 frame late
                                   z = Add(past[1:2], y)
"""

from dataclasses import replace

from irc.diagnostics import IrcError, error
from irc.ir.graph import AnyNode, Graph
from irc.ir.record import Accuracy
from irc.ops import Concat, CumSum
from irc.ops.recurrent import Recurrent
from irc.ops.shapes import with_dims
from irc.ops.sources import Data
from irc.options import Options
from irc.passes.rewrite import Pass, PassContext, rewriting
from irc.passes.simplify.merge_duplicates import merge_duplicates
from irc.passes.step import sliding
from irc.passes.step.frames import (
    Frames,
    NeedsAllFrames,
    StepBuilder,
    StrideMismatch,
    as_step,
)
from irc.passes.step.joins import joined_in_time
from irc.passes.step.operators import Operand, stepped
from irc.passes.step.recurrences import recurrent_layer, running_sum
from irc.passes.step.shared_rings import read_shared_ring
from irc.passes.step.time_axes import TimeAxis, time_axes
from irc.stepping.timing import Cadence, Stepping, Track
from irc.tensor import round_up

_SLIDING = "--sliding (sliding=True)"


class _StepConverter:
    """Converts the nodes of a graph in order."""

    def __init__(self, source: Graph, options: Options) -> None:
        self.source, self.options, self.b = source, options, StepBuilder(source)
        # A node's error is stored, and raised only if its value is used. `x[:1]` cannot run in
        # steps, but a Concat that pads x with it never reads it.
        self.values: dict[str, Frames | IrcError] = {}
        self.tracks: dict[str, Track] = {}
        self.windows: dict[str, int] = {}  # the window of each sliding operator, in frames

    def graph(self, axes: dict[str, int], step: int) -> Graph:
        """Return the graph of a step of `step` frames on the inputs' time `axes`."""
        for node in self.b:
            if (axis := axes.get(node.name)) is not None:
                data = self.b.define(node.name, Data(type=with_dims(node.type, [(axis, step)])))
                self.values[node.name] = Frames(data, node.type, TimeAxis(axis), Cadence(step))
                self.tracks[node.name] = Track(axis, Cadence(step))
            elif any(name in self.values for name in node.operands):
                self.values[node.name] = self._attempt(node)
            elif self.source.is_output(node.name):
                message = f"the output {node.name} depends on no input that has time"
                raise error("time-axis", f"{message}, so it has no frames", node.location)
            else:
                self.b.keep(node)
        for name in self.source.outputs:
            self._operand(name)
        return as_step(self.b.finish(), self.tracks, Stepping(sliding=self.windows))

    def _attempt(self, node: AnyNode) -> Frames | IrcError:
        """Convert a node that depends on time, or return the error that says why that fails."""
        try:
            return self._named(node, self._stepped(node))
        except NeedsAllFrames as found:
            message = f"{node.origin} ({node.op.name}) {found.reason}, so it cannot run in steps"
            return error("needs-all-frames", f"{message}; {found.advice}", node.location)
        except IrcError as refusal:
            return refusal.at(node.location)

    def _operand(self, name: str | None) -> Operand:
        """The converted value of an operand. If its conversion failed, that error is raised now."""
        value = self.values.get(name or "")
        if isinstance(value, IrcError):
            raise value
        return value or (self.b.graph[name] if name else None)

    def _sequence(self, name: str) -> Frames | None:
        """The converted value, if it has a time axis in the source graph."""
        return value if type(value := self.values.get(name)) is Frames else None

    def _stepped(self, node: AnyNode) -> Frames:
        """Add the nodes that compute one step of `node`, by the method that suits its operator."""
        b, op, x = self.b, node.op, self._sequence(node.operands[0])
        axes = {each.time.axis for each in filter(None, map(self._sequence, node.operands))}
        if isinstance(op, Concat) and op.axis % node.type.rank in axes:
            return joined_in_time(b, node, self._sequence)
        operands = list(map(self._operand, node.inputs))
        if not axes:
            return sliding.of_sliding_values(b, op, operands, node.type)
        if x and isinstance(op, CumSum) and x.time == (op.axis % x.clip.rank, 1):
            return running_sum(b, op, x)
        if x and isinstance(op, Recurrent) and x.time == (0, 1):
            return recurrent_layer(b, op, x, operands[1:], self.options.error_budget)
        if x and sliding.takes_last_frame(self.source, node, x):
            self._need_sliding(f"it reads the last frame, so use {_SLIDING} to get every frame")
            return sliding.latest(b, x, node.type)
        if x and (reduction := sliding.reduction_over_time(op, x)):
            frames = self.windows[node.origin] = x.clip.shape[x.time.axis]
            self._need_sliding(f"{_SLIDING} takes it over the last {frames} frames instead")
            return sliding.latest(b, x, node.type, reduction)
        return stepped(b, op, *sliding.beside_frames(b, op, operands))

    def _need_sliding(self, advice: str) -> None:
        if not self.options.sliding:
            raise NeedsAllFrames(advice=advice)

    def _named(self, node: AnyNode, y: Frames) -> Frames:
        """Give y the name and the format of `node`, and record its time axis and latency."""
        b, is_output = self.b, self.source.is_output(node.name)
        if is_output and y.time.sequences > 1:
            raise NeedsAllFrames("is an output, and has time merged into the axis before it")
        # The format may come from an operand that the step does not need, such as a border.
        y = replace(y, node=b.reshape(y.node, y.node.type.shape, node.type.format), clip=node.type)
        shown = y.as_output(b) if is_output and isinstance(y, sliding.SlidingValue) else y
        named = b.name(shown.node, node)
        self.tracks[node.name] = Track(shown.time.axis, y.cadence)
        return replace(y, node=named) if shown.node is y.node else y


def _shortest_step(graph: Graph, axes: dict[str, int], options: Options, step: int = 1) -> int:
    """The least multiple of `step` that every stride in time divides."""
    try:
        _StepConverter(graph, options).graph(axes, step)
    except StrideMismatch as found:
        return _shortest_step(graph, axes, options, step * found.factor)
    return step


def _run(graph: Graph, context: PassContext) -> Graph:
    options = context.options
    if not options.step or options.states:
        return graph
    axes = time_axes(graph, options)
    try:
        step = _StepConverter(graph.pruned(), options).graph(axes, options.step)
    except StrideMismatch:
        shortest = _shortest_step(graph, axes, options)
        message = f"the graph's strides in time do not divide a step of {options.step}"
        advice = f"take a multiple of {shortest}, such as {round_up(options.step, shortest)}"
        raise error("step-stride", f"{message}; {advice}") from None
    shared = rewriting(read_shared_ring)(merge_duplicates.run(step, context), context)
    return merge_duplicates.run(shared, context)


make_step = Pass(
    "make-step",
    "Turn a graph of whole sequences into one step, which keeps earlier frames in rings.",
    _run,
    Accuracy.ROUNDING,
)
