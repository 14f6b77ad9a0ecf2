"""The values of a step, and the rings through which an operator sees their earlier frames."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from irc.ir.copier import Copier
from irc.ir.facts import Facts
from irc.ir.graph import AnyNode, Graph
from irc.ir.steps import clock_of
from irc.ops import Identity, Slice, npu
from irc.ops.npu.state import CLOCK
from irc.ops.sources import Data
from irc.ops.traits import Reach
from irc.passes.step.time_axes import Spot
from irc.stepping.timing import Cadence, Stepping, Track
from irc.tensor import Shape, TensorType, ceil_div


class NeedsAllFrames(Exception):
    """The operator cannot work a step at a time. The argument ends a sentence about it."""


class Unsuited(Exception):
    """The step would have to be `factor` times as long for a stride to divide it."""

    def __init__(self, factor: int) -> None:
        self.factor = factor


class Padding(NamedTuple):
    """A value is `source` with a border in time, and then moved frame by frame."""

    source: Frames
    reach: Reach
    moves: Callable[[AnyNode], AnyNode]  # of any number of frames


@dataclass(frozen=True)
class Frames:
    """What one step computes of a value that has the type `clip` in the whole graph."""

    node: AnyNode
    clip: TensorType
    spot: Spot
    cadence: Cadence
    cropped: bool = False  # frames outside its sequence may be inside another reader's
    padding: Padding | None = None  # so that a window can pad the source, and wait for nothing


class FrameWindow(NamedTuple):
    """The `frames` that one step's results read, with the pads that are left for the operator."""

    node: AnyNode
    frames: int
    cut: Reach
    cadence: Cadence  # of the results


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def rate_after(rate: int, upsampling: int, stride: int) -> int:
    if rate * upsampling % stride:
        raise Unsuited(stride // math.gcd(rate * upsampling, stride))
    return rate * upsampling // stride


def as_step(graph: Graph, tracks: Mapping[str, Track], stepping: Stepping) -> Graph:
    """The graph, knowing how a sequence passes through it. Dumps show every value's track."""
    edges = {name: tracks[name] for name in (*graph.inputs, *graph.outputs) if name in tracks}
    facts = {name: Facts(track=track) for name, track in tracks.items() if name in graph}
    return graph.with_facts(facts).as_step(replace(stepping, tracks=edges, clock=clock_of(graph)))


class StepBuilder(Copier):
    def __init__(self, source: Graph) -> None:
        super().__init__(source)
        self._clock = ""

    def name(self, x: AnyNode, node: AnyNode) -> AnyNode:
        """Let x be the value of a node of the source."""
        if x.type.shape == node.type.shape:
            x = self.reshape(x, node.type.shape, node.type.format)
        if x is self.newest and not self.inherited.float32:
            return self.rename_newest(node.name)
        return self.define(node.name, Identity(), x.name)

    def finish(self, pruned: bool = True, outputs: Iterable[str] | None = None) -> Graph:
        graph = super().finish(pruned, outputs)
        if not self._clock or graph.use_count(self._clock):
            return graph
        return graph.subgraph({node.name for node in graph} - {self._clock}, graph.outputs)

    @property
    def clock(self) -> AnyNode:
        if not self._clock:
            self._clock = self.graph.add(self.names.take("clock"), Data(type=CLOCK)).name
        return self.graph[self._clock]

    def run(self, x: AnyNode, axis: int, first: int, count: int) -> AnyNode:
        if count == x.type.shape[axis]:
            return x
        return self.add(Slice(starts=(first,), ends=(first + count,), axes=(axis,)), x)

    def delayed(self, x: Frames, delay: int) -> AnyNode:
        """x's frames as they were so long ago that they are `delay` late."""
        (axis, lead), rate, type = x.spot, x.cadence.rate, x.node.type
        if delay == x.cadence.delay:
            return x.node
        if lead > 1:
            apart = self.reshape(x.node, (*type.shape[:axis], lead, rate, *type.shape[axis + 1 :]))
            x = replace(x, node=apart, spot=Spot(axis + 1))
        frames = self._frames(x, -delay, rate, Reach(border=""), 0)
        return self.reshape(frames, type.shape, type.format)

    def window(self, x: Frames, reach: Reach) -> FrameWindow:
        """What an operator of this reach reads of x, for results that come as early as they can.

        Take three taps, a stride of 2, pads of 1 and four frames a step. The first step brings
        frames 0 to 3, which finish results 0 and 1. Those read frames -1 to 3, so one is kept.
        """
        if x.padding and (joined := _through(x.padding.reach, reach)):
            found = self.window(x.padding.source, joined)
            return found._replace(node=x.padding.moves(found.node))
        span, stride, before, after, up = reach[:5]
        own, pads = x.cadence, max(before, after) >= up
        rate, lengths = rate_after(own.rate, up, stride), own.lengths_after(reach.results, stride)
        last_ready = ((own.rate - own.delay) * up + before - span) // stride
        delay = max(rate - 1 - last_ready, -lengths[0], 0)  # nor before it is known to exist
        if before >= up and reach.border != "constant":  # the first result waits for what it copies
            copied = before if reach.border == "reflect" else 0
            delay = max(delay, (copied + own.delay) // own.rate * rate)
        start, end = -delay * stride - before, (rate - 1 - delay) * stride - before + span - 1
        first, last = min(ceil_div(start, up), (start + span - 1) // up), end // up
        copies = {"edge": reach.spacing, "reflect": 2 * after}.get(reach.border, 0) * (after >= up)
        border = reach if pads else Reach(border="")
        node = self._frames(x, first, last - first + 1, border, copies)
        cut = reach._replace(before=first * up - start, after=end - last * up)
        return FrameWindow(node, last - first + 1, cut, Cadence(rate, delay, lengths))

    def _frames(self, x: Frames, first: int, count: int, border: Reach, least: int) -> AnyNode:
        """`count` frames, from the one that is numbered `first` in the first step."""
        axis, cadence = x.spot.axis, x.cadence
        keep = max(-cadence.delay - first, least, 0)
        first += cadence.delay + keep
        if not (keep or border.border):
            return self.run(x.node, axis, first, count)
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
            return self.run(self.add(ring, x.node, self.clock), axis, first, count)
        column = self.add(ring, self.reshape(x.node, (cadence.rate, 1)), self.clock)
        return self.reshape(self.run(column, axis, first, count), (count,))  # it needs channels


def _through(pad: Reach, reach: Reach) -> Reach | None:
    """The reach of an operator on a padded value, as one on the value itself."""
    alike = (pad.border, pad.value) == (reach.border, reach.value) and pad.border == "constant"
    if reach.upsampling > 1 or not (alike or max(reach.before, reach.after) <= 0):
        return None
    before, after = pad.before + reach.before, pad.after + reach.after
    return pad._replace(span=reach.span, stride=reach.stride, before=before, after=after)
