"""carry-states: each input in `states` leaves the interface, and is kept from step to step.

| The next value of h is | It becomes |
|---|---|
| the last frames of `Concat(h, x)` | `npu.Ring`, which copies no frame |
| h with a few elements replaced at a run-time position | `npu.Cache` (caches.py) |
| `h + x` | a pair of float16 values (sums.py), each carried as below |
| anything else | `npu.Recall` for the input, and `npu.Carry` for the output |
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from irc import ops
from irc.diagnostics import error, listing, suggestion
from irc.ir.facts import NO_FACTS, Facts, Float32
from irc.ir.graph import AnyNode, Graph
from irc.ir.record import Accuracy
from irc.ops import npu
from irc.options import Options
from irc.passes.precision.evaluator import HEADROOM, LEAST_PEAK, Evaluator
from irc.passes.precision.samples import sample_trials
from irc.passes.rewrite import Pass, PassContext
from irc.passes.step.caches import CacheWrite, cache_write
from irc.passes.step.frames import StepBuilder, as_step
from irc.passes.step.sums import UNIT, WIDE, Pair, Sums, additions
from irc.passes.step.time_axes import propagated_time, time_axes
from irc.program.measurement import RemedyKind
from irc.stepping.timing import Cadence, Stepping, Track
from irc.tensor import FLOAT16_MAX, DType

_MORE_SWEEPS = 4  # A pair is updated and read in this many more sweeps than one float16.


def _check(graph: Graph, states: Mapping[str, str]) -> None:
    """Raise unless each state names an input and an output of the same type."""
    for name, following in states.items():
        for given, kind, known in (
            (name, "input", graph.inputs),
            (following, "output", graph.outputs),
        ):
            if given not in known:
                hint = suggestion(given, known) or f"; its {kind}s are {listing(known, 'and')}"
                raise error("state-name", f"the graph has no {kind} {given}{hint}")
        x, y = graph[name].type, graph[following].type
        if (x.dtype, x.shape) != (y.dtype, y.shape):
            message = f"the state {name} is {x}, so it cannot take {following}, which is {y}"
            raise error("state-type", message, graph[following].location)


def _window_of(graph: Graph, name: str, following: AnyNode) -> AnyNode | None:
    """The `Concat(state, x)` whose last frames are the next state, if the state is such a buffer.

    That Concat must be the state's only reader.
    """
    while isinstance(following.op, ops.Identity):
        following = graph[following.operands[0]]
    if not (isinstance(following.op, ops.Slice) and graph.use_count(name) == 1):
        return None
    window, x = graph[following.operands[0]], graph[name].type
    last = [range(dim - kept, dim) for dim, kept in zip(window.type.shape, x.shape, strict=True)]
    grows = isinstance(window.op, ops.Concat) and window.operands[:-1] == [name]
    is_map = x.size and x.rank <= 5 and window.type.size > x.size
    return window if grows and is_map and following.op.places(window.type) == last else None


def _ring(b: StepBuilder, window: AnyNode) -> AnyNode:
    """Replace `Concat(state, x)` by a ring buffer.

    A ring has its channels on axis 1, so if the frames are on that axis, the last axis is moved
    there.
    """
    (name, new), rank = window.operands, window.type.rank
    x, axis = b.graph[new], window.op.axis % rank
    ring = npu.Ring(state=name, holds=name, axis=axis, keep=b.source[name].type.shape[axis])
    if axis == rank - 1 < 2:  # Audio samples get an axis for their one channel.
        samples = b.reshape(x, (math.prod(x.type.shape[:-1]), 1, x.type.shape[-1]))
        return b.reshape(b.add(replace(ring, axis=2), samples, b.clock), window.type.shape)
    order = (0, rank - 1, *range(1, rank - 1)) if axis == 1 else tuple(range(rank))
    ring = replace(ring, axis=order.index(axis), order=order)
    frames = b.add(ring, b.transpose(x, order), b.clock)
    return b.transpose(frames, tuple(map(order.index, range(rank))))


class _StateConverter:
    """Copies a graph, and replaces its state inputs and outputs by stateful operators."""

    def __init__(self, source: Graph, options: Options) -> None:
        self.source, self.states, self.b = source, options.states, StepBuilder(source)
        self.results = [name for name in source.outputs if name not in self.states.values()]
        self.sums, live = Sums(self.b, self.results), source.pruned(self.results)
        self.windows: set[str] = set()
        self.caches: dict[str, CacheWrite] = {}  # by the name of the node that writes
        self.carried: dict[str, DType] = {}
        self.wide: set[str] = set()
        for name, following in self.states.items():
            if (window := _window_of(source, name, source[following])) and window.name in live:
                self.windows.add(window.name)
            elif (write := cache_write(source, name, following)) and write.node.name in live:
                self.caches[write.node.name] = write
            else:
                self.carried[name] = self._stored_dtype(name, options)

    def _stored_dtype(self, name: str, options: Options) -> DType:
        """Choose the dtype that a state is kept in. A running sum becomes a pair here if it can."""
        dtype, following = self.source[name].type.dtype, self.states[name]
        if not options.computes_in_float16(DType.FLOAT32):
            return dtype
        way = additions(self.source, name, following)
        facts = [self.source[x].facts for x in (*way, following)]
        is_kept = any(x.float32 or x.kept_in is DType.FLOAT32 for x in facts)
        if not is_kept and (self.sums.admit(name, way) or (dtype is DType.FLOAT32 and not way)):
            return DType.FLOAT16
        self.wide.update([name, *way] if dtype is DType.FLOAT32 else [])
        return dtype

    def graph(self) -> Graph:
        b = self.b
        for node in b:
            if node.name in self.windows:
                b.name(_ring(b, node), node)
            elif node.name in self.caches:
                b.name(self.caches[node.name].replacement(b), node)
            elif node.name in self.carried:
                b.name(self._recall(node), node)
            elif value := self.sums.rewritten(node):
                b.name(value, node)
            elif node.name not in self.states and all(x in b.graph for x in node.operands):
                b.keep(node)
        graph = b.finish(outputs=[*self.results, *chain(*map(self._carry, self.carried))])
        return graph.with_facts({name: WIDE for name in self.wide if name in graph})

    def _terms(self, name: str) -> list[dict[str, Any]]:
        """The attributes of each tensor that stores a state: one, or two for a pair."""
        unit = self.sums.units.get(name, 1.0)
        high = {"state": f"{name} high", "holds": name, "scale": UNIT * unit}
        return [high] * (name in self.sums.least) + [{"state": name, "holds": name, "scale": unit}]

    def _recall(self, node: AnyNode) -> AnyNode:
        """The value of a state input, read from what the last step stored."""
        b, type = self.b, node.type.with_dtype(self.carried[node.name])
        *high, x = (
            b.add(
                npu.Recall(**term, dtype=type.dtype, shape=type.shape, format=type.format), b.clock
            )
            for term in self._terms(node.name)
        )
        if high:
            return self.sums.joined(
                node, Pair(high[0], x, self.sums.least[node.name], self.sums.units[node.name])
            )
        return b.cast(x, node.type.dtype)

    def _carry(self, name: str) -> list[str]:
        """Store a state's next value, and return the names of the `npu.Carry` nodes."""
        b, following = self.b, self.states[name]
        b.current, b.inherited = self.source[following], WIDE if name in self.wide else NO_FACTS
        whole = [b.cast(b.graph[following], self.carried[name])]
        parts = self.sums.pairs[following][:2] if name in self.sums.least else whole
        terms = zip(self._terms(name), parts, strict=True)
        return [b.add(npu.Carry(**term), x, b.clock).name for term, x in terms]


def _run(source: Graph, context: PassContext) -> Graph:
    options, states = context.options, context.options.states
    if not states:
        return source
    _check(source, states)
    graph = _as_step(source, options)
    if unfit := _out_of_range(graph, options):
        facts = Facts(float32=Float32("a state leaves float16's range on the samples"))
        wide = (x.name for x in source if x.origin in unfit and x.type.dtype is DType.FLOAT32)
        graph = _as_step(source.with_facts(dict.fromkeys(wide, facts)), options)
    stores = Counter(node.op.holds for node in graph if isinstance(node.op, npu.Carry))
    for name in (name for name in states if stores[name] == 2):
        halves = source[name].type.with_dtype(DType.FLOAT16)
        sweep = min(
            context.target.estimate(ops.Add(), halves, halves), context.target.transfer_us(halves)
        )
        context.measurement.add(RemedyKind.PAIR, [name], _MORE_SWEEPS * sweep)
    return graph


def _as_step(source: Graph, options: Options) -> Graph:
    graph, tracks = _StateConverter(source, options).graph(), dict[str, Track]()
    if options.step:
        graph, tracks = _with_tracks(graph, options)
    types = {name: source[name].type for name in options.states}
    return as_step(graph, tracks, Stepping(states=types))


def _out_of_range(graph: Graph, options: Options) -> set[str]:
    """Return the origins of the float16 values that nearly overflow or underflow on the samples.

    `meet-budget` cannot remedy these, because it takes a state's dtype as it finds it.
    """
    peaks = {x.name: 0.0 for x in graph.computed_nodes() if x.type.dtype is DType.FLOAT16}
    with np.errstate(all="ignore"):
        for trial in sample_trials(graph, options) if peaks else ():
            for _, node, x in Evaluator(graph, trial).run(trial):
                if node.name in peaks:
                    peaks[node.name] = float(np.abs(x.array).max(initial=peaks[node.name]))
    return {
        graph[name].origin
        for name, peak in peaks.items()
        if not peak * HEADROOM < FLOAT16_MAX
        or (isinstance(graph[name].op, ops.Cast) and 0 < peak < LEAST_PEAK)
    }


def _with_tracks(graph: Graph, options: Options) -> tuple[Graph, dict[str, Track]]:
    """Give time axes to a graph with states, for the option `step`.

    The graph already is one step. A feed joins each output along its time axis, or along a new
    first axis if it has none.
    """
    axes, step = time_axes(graph, options), options.step or 1
    for name, axis in axes.items():
        if (frames := graph[name].type.shape[axis]) != step:
            message = f"a graph with states is its own step, and {name} has {frames} frames"
            raise error("step-stride", f"{message}, not {step}", graph[name].location)
    times, b = propagated_time(graph, axes), StepBuilder(graph)
    tracks = {name: Track(axis, Cadence(step)) for name, axis in axes.items()}
    for node in b:
        if not graph.is_output(node.name) or isinstance(node.op, npu.Carry):
            b.keep(node)
            continue
        if (time := times.get(node.name)) and time.sequences == 1:
            axis, rate = time.axis, b.keep(node).type.shape[time.axis]
        else:
            inner = b.keep(replace(node, name=b.names.take(f"{node.name}_frame")))
            b.aliases[node.name], axis, rate = inner.name, 0, 1
            b.define(node.name, ops.Reshape(shape=(1, *node.type.shape)), inner.name)
        lengths = tuple(-(-total * rate // step) for total in range(step + 1))
        tracks[node.name] = Track(axis, Cadence(rate, 0, lengths))
    return b.finish(), tracks


carry_states = Pass(
    "carry-states",
    "Keep each state in memory between steps, instead of passing it in and out.",
    _run,
    Accuracy.LOSSY,
)
