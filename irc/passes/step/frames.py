"""The values of a step, and the ring buffers from which operators read their earlier frames."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from irc.ir.copier import Copier
from irc.ir.facts import Facts
from irc.ir.graph import AnyNode, Graph
from irc.ir.steps import clock_of
from irc.ops import Identity, npu
from irc.ops.npu.state import CLOCK
from irc.ops.sources import Data
from irc.ops.traits import Reach
from irc.passes.step.time_axes import TimeAxis
from irc.stepping.timing import Cadence, Stepping, Track
from irc.tensor import Shape, TensorType, ceil_div


@dataclass
class NeedsAllFrames(Exception):
    """Raised for an operator that cannot run in steps."""

    # The predicate of a sentence whose subject is the operator, such as "is bidirectional".
    reason: str = "needs all of time at once"
    advice: str = "--cut can end the graph before this node"


@dataclass
class StrideMismatch(Exception):
    """A stride in time does not divide the step. A step `factor` times as long would do."""

    factor: int


class Padding(NamedTuple):
    """Records that a value is `source` padded in time, and then only reshaped or converted.

    A convolution that reads the value can then pad the ring of `source` itself. That needs one ring
    instead of two, and adds no latency.
    """

    source: Frames
    reach: Reach
    moves: Callable[[AnyNode], AnyNode]  # applies the later reshapes to a window of any length


@dataclass(frozen=True)
class Frames:
    """A value that has a time axis. `node` computes the frames of it that belong to one step."""

    node: AnyNode
    clip: TensorType  # the value's type in the graph of whole sequences
    time: TimeAxis
    cadence: Cadence
    # The value is a slice in time of a longer one. Its padding must then not be written in place,
    # because other readers of the longer value need those frames.
    cropped: bool = False
    padding: Padding | None = None


class FrameWindow(NamedTuple):
    """The consecutive input frames that a convolution or a pool reads in one step."""

    node: AnyNode
    cut: Reach  # with the pads that the operator must still apply to the window
    cadence: Cadence  # the timing of the operator's results


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def rate_after(rate: int, upsampling: int, stride: int) -> int:
    """The frames in a step after an operator that upsamples time and then strides over it."""
    if rate * upsampling % stride:
        raise StrideMismatch(stride // math.gcd(rate * upsampling, stride))
    return rate * upsampling // stride


def as_step(graph: Graph, tracks: Mapping[str, Track], stepping: Stepping) -> Graph:
    """Mark the graph as one step, and record the time axis and the latency of each value."""
    edges = {name: tracks[name] for name in (*graph.inputs, *graph.outputs) if name in tracks}
    facts = {name: Facts(track=track) for name, track in tracks.items()}
    return graph.with_facts(facts).as_step(replace(stepping, tracks=edges, clock=clock_of(graph)))


class StepBuilder(Copier):
    """Builds the graph of one step, and adds the clock input and ring buffers on demand."""

    def name(self, x: AnyNode, node: AnyNode) -> AnyNode:
        """Give x the name and the format of `node`, the node of the source that it replaces."""
        if x.type.shape == node.type.shape:
            x = self.reshape(x, node.type.shape, node.type.format)
        if x is self.newest and not self.inherited.float32:
            return self.rename_newest(node.name)
        return self.define(node.name, Identity(), x.name)

    def finish(self, pruned: bool = True, outputs: Iterable[str] | None = None) -> Graph:
        """The finished graph, in which each `npu.Carry` is an output too.

        It has a clock input only if some operator reads the clock.
        """
        carried = (node.name for node in self.graph if isinstance(node.op, npu.Carry))
        given = self.source.outputs if outputs is None else outputs
        graph = super().finish(pruned, [*given, *carried])
        if not (unused := graph.inputs.keys() - self.source.names - {clock_of(graph)}):
            return graph
        return graph.subgraph(graph.names - unused, graph.outputs)

    @cached_property
    def clock(self) -> AnyNode:
        return self.graph.add(self.names.take("clock"), Data(type=CLOCK))

    def delayed(self, x: Frames, delay: int) -> AnyNode:
        """Delay x through a ring buffer until its total latency is `delay` frames."""
        (axis, sequences), rate, type = x.time, x.cadence.rate, x.node.type
        if delay == x.cadence.delay:
            return x.node
        if sequences > 1:
            apart = self.reshape(
                x.node, (*type.shape[:axis], sequences, rate, *type.shape[axis + 1 :])
            )
            x = replace(x, node=apart, time=TimeAxis(axis + 1))
        frames = self._frames(x, -delay, rate, Reach(border=""), 0)
        return self.reshape(frames, type.shape, type.format)

    def window(self, x: Frames, reach: Reach) -> FrameWindow:
        """Return the frames of x that a sliding operator reads, with the least possible delay.

        Take a kernel of 3, a stride of 2, pads of 1 and four frames a step. The first step brings
        frames 0 to 3, which complete results 0 and 1. Those results read frames -1 to 3, so the
        ring keeps one earlier frame.
        """
        if x.padding and (joined := _merged_with_pad(x.padding.reach, reach)):
            found = self.window(x.padding.source, joined)
            return found._replace(node=x.padding.moves(found.node))
        span, stride, before, after, up = reach[:5]
        own, pads = x.cadence, max(before, after) >= up
        rate, lengths = rate_after(own.rate, up, stride), own.lengths_after(reach.results, stride)
        last_ready = ((own.rate - own.delay) * up + before - span) // stride
        # A result is computed once its inputs have arrived and the sequence is known to be long
        # enough.
        delay = max(rate - 1 - last_ready, -lengths[0], 0)
        # An "edge" or "reflect" border is copied from real frames, which must have arrived.
        if before >= up and reach.border != "constant":
            copied = before if reach.border == "reflect" else 0
            delay = max(delay, (copied + own.delay) // own.rate * rate)
        start, end = -delay * stride - before, (rate - 1 - delay) * stride - before + span - 1
        first, last = min(ceil_div(start, up), (start + span - 1) // up), end // up
        copies = {"edge": reach.spacing, "reflect": 2 * after}.get(reach.border, 0) * (after >= up)
        border = reach if pads else Reach(border="")
        node = self._frames(x, first, last - first + 1, border, copies)
        cut = reach._replace(before=first * up - start, after=end - last * up)
        return FrameWindow(node, cut, Cadence(rate, delay, lengths))

    def _frames(self, x: Frames, first: int, count: int, border: Reach, least: int) -> AnyNode:
        """A window of `count` frames of x, which starts at frame number `first` in step 0.

        The ring behind it keeps at least `least` earlier frames, and pads as `border` says.
        """
        axis, cadence = x.time.axis, x.cadence
        keep = max(-cadence.delay - first, least, 0)
        first += cadence.delay + keep
        if not (keep or border.border):
            return self.part(x.node, axis, first, count)
        ring = npu.Ring(
            state=self.names.take(f"{self.current.origin}_frames"),
            axis=axis,
            keep=keep,
            border=border.border,
            value=border.value,
            spacing=border.spacing,
            shared=x.cropped,
            delay=cadence.delay,
            lengths=cadence.lengths,
        )
        if x.node.type.rank > 1:
            return self.part(self.add(ring, x.node, self.clock), axis, first, count)
        # A ring needs an axis for the channels, so a vector becomes a column.
        column = self.add(ring, self.reshape(x.node, (cadence.rate, 1)), self.clock)
        return self.reshape(self.part(column, axis, first, count), (count,))


def _merged_with_pad(pad: Reach, reach: Reach) -> Reach | None:
    """Merge a Pad into the reach of the operator after it, unless their borders differ."""
    alike = (pad.border, pad.value) == (reach.border, reach.value) and pad.border == "constant"
    if reach.upsampling > 1 or not (alike or max(reach.before, reach.after) <= 0):
        return None
    before, after = pad.before + reach.before, pad.after + reach.after
    return pad._replace(span=reach.span, stride=reach.stride, before=before, after=after)
