"""make-step: a graph of whole sequences becomes the graph of one step.

Each value keeps its place in the graph, with a step's frames in place of all of them. An operator
that reads earlier frames gets them from a ring, and so does a branch that must wait for another:

    y = Conv3D(x, w, pads=1)       past = npu.Ring(x, clock, keep=2)    the last 3 frames of x
    z = Add(x, y)                  y = Conv3D(past, w, no pads in time)  1 frame late
                                   z = Add(past[1:2], y)
"""

import math
from dataclasses import replace

from irc.diagnostics import IrcError, error
from irc.ir.graph import AnyNode, Graph
from irc.ir.record import Accuracy
from irc.ops import Concat, Slice
from irc.ops.sources import Data
from irc.options import Options
from irc.passes.rewrite import Pass, PassContext
from irc.passes.simplify.merge_duplicates import merge_duplicates
from irc.passes.step import sliding
from irc.passes.step.frames import Frames, NeedsAllFrames, StepBuilder, Unsuited, as_step, resized
from irc.passes.step.joins import joined_in_time
from irc.passes.step.operators import ALL_AT_ONCE, Operand, stepped
from irc.passes.step.shared_rings import share_rings
from irc.passes.step.sliding import Pooled
from irc.passes.step.time_axes import Spot, time_axes
from irc.stepping.timing import Cadence, Stepping, Track
from irc.tensor import Format


class _Walk:
    def __init__(self, source: Graph, axes: dict[str, int], step: int, slides: bool) -> None:
        self.source, self.axes, self.step, self.slides = source, axes, step, slides
        self.b = StepBuilder(source)
        # A refusal waits for a use, as a first frame may turn out to be only padding.
        self.values: dict[str, Frames | IrcError] = {}
        self.sequences: dict[str, Frames] = {}  # the values that are neither refused nor pooled
        self.tracks: dict[str, Track] = {}
        self.sliding: dict[str, int] = {}

    def graph(self) -> Graph:
        for node in self.b:
            if (axis := self.axes.get(node.name)) is not None:
                own = node.type.with_shape(resized(node.type.shape, axis, self.step))
                data = self.b.define(node.name, Data(type=own))
                self.values[node.name] = Frames(data, node.type, Spot(axis), Cadence(self.step))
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
        try:
            self.b.newest = None
            return self._named(node, self._stepped(node))
        except NeedsAllFrames as reason:
            message = f"{node.origin} ({node.op.name}) {reason}, so it cannot run in steps"
            return error("needs-all-frames", message + self._advice(node), node.location)
        except IrcError as refusal:
            return refusal.at(node.location)

    def _advice(self, node: AnyNode) -> str:
        x = self.values.get(node.operands[0])
        if isinstance(x, Frames) and sliding.slidable(node.op, x):
            frames = x.clip.shape[x.spot.axis]
            return f"; --sliding (sliding=True) takes it over the last {frames} frames instead"
        if isinstance(node.op, Slice):
            return "; a slice of time must count its start from the start, and its end from the end"
        return "; --cut can end the graph before it"

    def _operand(self, name: str | None) -> Operand:
        value = self.values.get(name or "")
        if isinstance(value, IrcError):
            raise value
        return value or (self.b.graph[name] if name else None)

    def _stepped(self, node: AnyNode) -> Frames:
        b, op = self.b, node.op
        sequences = {n: self.sequences[n] for n in node.operands if n in self.sequences}
        if isinstance(op, Concat) and any(
            x.spot.axis == op.axis % node.type.rank for x in sequences.values()
        ):
            return joined_in_time(b, node, self.sequences)
        operands = list(map(self._operand, node.inputs))
        if not sequences:
            return sliding.of_pooled(b, op, operands)
        if (x := sequences.get(node.operands[0])) and (reduction := sliding.slidable(op, x)):
            if not self.slides:
                raise NeedsAllFrames(ALL_AT_ONCE)
            self.sliding[node.origin] = x.clip.shape[x.spot.axis]
            return sliding.slid(b, reduction, x)
        return stepped(b, op, *sliding.beside_frames(b, op, operands))

    def _named(self, node: AnyNode, y: Frames) -> Frames:
        """Give the value its name. A sliding output has its frames where time was, or in front."""
        b, shown, axis = self.b, y.node, y.spot.axis
        is_output = self.source.is_output(node.name)
        if is_output and y.spot.lead > 1:
            raise NeedsAllFrames("is an output, and has time merged into the axis before it")
        if is_output and isinstance(y, Pooled):
            axis = y.kept_axis or 0
            in_front = replace(y.clip, shape=(1, *y.clip.shape), format=Format.ND)
            shown = sliding.along_axis(b, y, in_front if y.kept_axis is None else y.clip, axis)
        named = b.name(shown, node)
        self.tracks[node.name] = Track(axis, y.cadence)
        return replace(y, node=named) if shown is y.node else y


def _shortest_step(graph: Graph, axes: dict[str, int], options: Options) -> int:
    step = 1
    while True:
        try:
            _Walk(graph, axes, step, options.sliding).graph()
            return step
        except Unsuited as found:
            step *= found.factor


def _run(graph: Graph, context: PassContext) -> Graph:
    options = context.options
    if not options.step or options.states:
        return graph
    axes = time_axes(graph, options)
    try:
        step = _Walk(graph, axes, options.step, options.sliding).graph()
    except Unsuited:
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
