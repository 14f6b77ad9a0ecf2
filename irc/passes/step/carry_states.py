"""carry-states: inputs that take an output's last value leave the interface, and become state.

| In the graph | Becomes |
|---|---|
| `c = Concat(h, x)`, with the last frames of c for the next h | `npu.Ring`, which copies no frame |
| `h + x` for the next h, in float32 | a pair of float16 values (sums.py), each carried as below |
| anything else | `npu.Recall` for the input, and `npu.Carry` for the output |
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from irc import ops
from irc.diagnostics import error, listing, suggestion
from irc.ir.facts import Facts
from irc.ir.graph import AnyNode, Graph
from irc.ir.record import Accuracy
from irc.ops import npu
from irc.ops.elementwise import Unary
from irc.ops.traits import Move, Product
from irc.options import Options
from irc.passes.precision.sizes import pole_operand
from irc.passes.rewrite import Pass, PassContext
from irc.passes.step.frames import StepBuilder, as_step
from irc.passes.step.sums import UNIT, Pair, additions, keeps_a_sum, least_addend
from irc.passes.step.time_axes import followed, time_axes
from irc.stepping import Cadence, Stepping, Track
from irc.tensor import DType

_WIDE = Facts(precision="a sum over all steps may outgrow float16")


def _check(graph: Graph, states: Mapping[str, str]) -> None:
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
    """The state's one reader, if that puts new frames after it, and the last of those are kept."""
    while isinstance(following.op, ops.Identity):
        following = graph[following.operands[0]]
    if not (isinstance(following.op, ops.Slice) and graph.use_count(name) == 1):
        return None
    window, x = graph[following.operands[0]], graph[name].type
    last = [range(dim - kept, dim) for dim, kept in zip(window.type.shape, x.shape, strict=True)]
    grows = isinstance(window.op, ops.Concat) and window.operands[:-1] == [name]
    is_map = x.size and x.rank <= 5 and window.type.size > x.size
    return window if grows and is_map and following.op.places(window.type) == last else None


class _Carrier:
    """Copies a graph, with operators that remember in place of its states."""

    def __init__(self, source: Graph, options: Options) -> None:
        self.source, self.options, self.b = source, options, StepBuilder(source)
        self.results = [name for name in source.outputs if name not in options.states.values()]
        live = source.pruned(self.results)
        self.windows: dict[str, str] = {}  # a Concat -> the state that it starts with
        self.carried: dict[str, DType] = {}
        self.least: dict[str, float] = {}  # of the states that are pairs
        self.added: dict[str, int] = {}  # a node on the way of such a state -> its operand that is
        self.pairs: dict[str, Pair] = {}
        self.bounded: set[str] = set()  # pairs that steer their own addends, as a running mean does
        self.wide: set[str] = set()
        for name, following in options.states.items():
            if (window := _window_of(source, name, source[following])) and window.name in live:
                self.windows[window.name] = name
            else:
                self._choose_form(name, following)

    def _choose_form(self, name: str, following: str) -> None:
        source, dtype = self.source, self.source[name].type.dtype
        way = additions(source, name, following) if dtype is DType.FLOAT32 else {}
        addends = [x for node, at in way.items() for x in source[node].operands[1 - at :][:1]]
        constants = (source.constant(x).values for x in addends if source.is_constant(x))
        would_drift = any((DType.FLOAT16.narrow(x) != x).any() for x in constants)
        is_kept = any(
            source[node].origin in self.options.keep_float32 for node in (*way, following)
        )
        if would_drift or is_kept:
            self.wide.update([name, *way])
        elif self.options.computes_in_float16(dtype):
            dtype = DType.FLOAT16
            if way and way.keys().isdisjoint(self.added):
                grows = all(least_addend(source, source[node], at) >= 0 for node, at in way.items())
                self.least[name] = 0 if grows else -math.inf
                self.added |= way
                self.bounded.update([name, *way] if name in source.ancestry(addends) else [])
        self.carried[name] = dtype

    def graph(self) -> Graph:
        b, states = self.b, self.options.states
        for node in b:
            if node.name in self.windows:
                b.name(self._ring(node), node)
            elif pair := self._pair(node):
                self.pairs[node.name] = pair
                b.width = _WIDE if self._may_overflow(node) else None
                b.name(pair.joined(b), node)
            elif node.name in self.carried:
                b.name(b.cast(self._recall(node)[0], node.type.dtype), node)
            elif isinstance(node.op, ops.Div) and (count := self._count(node.operands[1])):
                x = self.pairs.get(node.operands[0]) or b.graph[node.operands[0]]
                b.name(count.dividing(b, x), node)
            elif node.name not in states:
                b.keep(node)
        graph = b.finish(outputs=[*self.results, *chain(*map(self._carry, self.carried))])
        return graph.with_facts({name: _WIDE for name in self.wide if name in graph})

    def _ring(self, window: AnyNode) -> AnyNode:
        """With its channels on axis 1. If the frames are there, the channels are the last axis."""
        b, name, rank = self.b, self.windows[window.name], window.type.rank
        x, axis = b.graph[window.operands[1]], window.op.axis % rank
        ring = npu.Ring(state=name, holds=name, axis=axis, keep=self.source[name].type.shape[axis])
        if axis == rank - 1 < 2:  # samples, of one channel
            samples = b.reshape(x, (math.prod(x.type.shape[:-1]), 1, x.type.shape[-1]))
            return b.reshape(b.emit(replace(ring, axis=2), samples, b.clock), window.type.shape)
        order = (0, rank - 1, *range(1, rank - 1)) if axis == 1 else tuple(range(rank))
        ring = replace(ring, axis=order.index(axis), order=order)
        frames = b.emit(ring, b.transpose(x, order), b.clock)
        return b.transpose(frames, tuple(map(order.index, range(rank))))

    def _terms(self, name: str) -> list[dict[str, Any]]:
        """The attributes of what is carried for a state: itself, or the two parts of its pair."""
        high = [{"state": f"{name} high", "holds": name, "scale": UNIT}] * (name in self.least)
        return [*high, {"state": name, "holds": name}]

    def _recall(self, node: AnyNode) -> list[AnyNode]:
        dtype, shape, format = self.carried[node.name], node.type.shape, node.type.format
        terms = self._terms(node.name)
        recalls = (npu.Recall(**term, dtype=dtype, shape=shape, format=format) for term in terms)
        return [self.b.emit(recall, self.b.clock) for recall in recalls]

    def _carry(self, name: str) -> list[str]:
        b, following = self.b, self.options.states[name]
        b.current, b.width = self.source[following], _WIDE if name in self.wide else None
        whole = [b.cast(b.graph[following], self.carried[name])]
        parts = self.pairs[following][:2] if name in self.least else whole
        terms = zip(self._terms(name), parts, strict=True)
        return [b.emit(npu.Carry(**term), x, b.clock).name for term, x in terms]

    def _pair(self, node: AnyNode) -> Pair | None:
        """Pairs also pass through moves and the addition of constants, on the way to a division."""
        b, source, at = self.b, self.source, self.added.get(node.name, 0)
        if node.name in self.least:
            high, low = self._recall(node)
            return Pair(high, low, self.least[node.name])
        pair = self.pairs.get(node.operands[at]) if node.operands else None
        if not (pair and keeps_a_sum(source, node, at)):
            return None
        if len(node.operands) == 1:
            return pair.moved(b, node.op)
        if node.name in self.added or source.is_constant(node.operands[1]):
            return pair.plus(
                b, node.op, b.graph[node.operands[1 - at]], least_addend(source, node, at)
            )
        return None

    def _count(self, name: str) -> Pair | None:
        return pair if (pair := self.pairs.get(name)) and pair.can_divide else None

    def _may_overflow(self, node: AnyNode) -> bool:
        """Layers and activations take a sum in float16. Arithmetic may bring a large one back."""
        users = (user for user in self.source.users(node.name) if user.name not in self.added)
        fits = all(isinstance(u.op, Product | Move | Unary) and not pole_operand(u) for u in users)
        return node.name not in self.bounded and (node.name in self.results or not fits)


def _run(source: Graph, context: PassContext) -> Graph:
    options, states = context.options, context.options.states
    if not (states and source.is_static):
        return source
    _check(source, states)
    graph, tracks = _Carrier(source, options).graph(), dict[str, Track]()
    if options.step:
        graph, tracks = _with_tracks(graph, options)
    return as_step(graph, tracks, Stepping(states={name: source[name].type for name in states}))


def _with_tracks(graph: Graph, options: Options) -> tuple[Graph, dict[str, Track]]:
    """The graph is a step already. Its outputs are joined along time, or along a new first axis."""
    axes, step = time_axes(graph, options), options.step or 1
    for name, axis in axes.items():
        if (frames := graph[name].type.shape[axis]) != step:
            message = f"a graph with states is its own step, and {name} has {frames} frames"
            raise error("step-stride", f"{message}, not {step}", graph[name].location)
    spots, b = followed(graph, axes), StepBuilder(graph)
    tracks = {name: Track(axis, Cadence(step)) for name, axis in axes.items()}
    for node in b:
        if not graph.is_output(node.name) or isinstance(node.op, npu.Carry):
            b.keep(node)
            continue
        if (spot := spots.get(node.name)) and spot.lead == 1:
            axis, rate = spot.axis, b.keep(node).type.shape[spot.axis]
        else:
            inner = b.keep(replace(node, name=b.names.take(f"{node.name}_frame")))
            b.aliases[node.name], axis, rate = inner.name, 0, 1
            b.define(node.name, ops.Reshape(shape=(1, *node.type.shape)), inner.name)
        lengths = tuple(-(-total * rate // step) for total in range(step + 1))
        tracks[node.name] = Track(axis, Cadence(rate, 0, lengths))
    return b.finish(), tracks


carry_states = Pass(
    "carry-states",
    "Keep the inputs that take an output's last value from one step to the next.",
    _run,
    Accuracy.LOSSY,
)
